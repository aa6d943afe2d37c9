"""`ampclas eval`."""

import dataclasses
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer.commands import folders
from trainer.config import trust
from trainer.config.after_training import EvalConfig, idle_after_training, overridden
from trainer.config.schema import parse, to_plain
from trainer.config.train import TrainConfig
from trainer.reporting.logs import logging_to_console
from trainer.runtime import shell
from trainer.runtime.errors import UserError
from trainer.runtime.files import write_json

if TYPE_CHECKING:
    from trainer.evaluation.thresholds import Thresholds
    from trainer.models.classifier import Classifier
    from trainer.runs.checkpoint import Checkpoint

log = logging.getLogger(__name__)


def main(values: dict[str, Any]) -> dict[str, Any]:
    request = parse(EvalConfig, values)
    if request.output_dir is not None and folders.holds_a_run(Path(request.output_dir).expanduser()):
        raise UserError(f"output_dir: {request.output_dir} holds a run, whose summary this would replace.")

    import torch

    from trainer import amp
    from trainer.engine import build, classifier
    from trainer.evaluation import report_page, results, thresholds
    from trainer.evaluation.assessment import assess
    from trainer.evaluation.scoring import evaluate
    from trainer.reporting import plots
    from trainer.reporting.run_report import describe_metrics, thinned_records, write_per_class
    from trainer.runs import checkpoint, run_data
    from trainer.runtime import device as hardware

    with logging_to_console():
        device = hardware.resolve(request.device)
        run = checkpoint.load(request.checkpoint, "checkpoint", sections=("model", "loss", "split", "scores"))
        config = overridden(run.config, amp=request.amp, data=request.data, eval=request.eval)
        config = dataclasses.replace(config, data=config.data.with_absolute_paths())
        named = trust.named_in(values)
        reads = dataclasses.replace(config.data, train_transforms=())
        trust.require_named(reads, named, run.path)
        for note in idle_after_training(config, amp=request.amp, data=request.data, eval=request.eval):
            log.info(note)
        for note in thresholds.idle_keys(config.eval, run.classes, config.multilabel):
            log.info(note)
        hardware.tune(device, config.train.autotune, config.train.tf32, config.train.keep_freed_memory)
        if (names := request.data.get("class_names")) and not Path(
            getattr(config.data, "class_names", "")
        ).is_file():
            raise UserError(f"data.class_names: there is no file {names}.")
        images = run_data.for_evaluation(config.data, run, request.split)
        run.preprocessing = classifier.preprocessing_for(config.data, run.preprocessing)
        target = trust.model_target(run.config.model, request.model._target_, named)
        model = classifier.restore(run, device, target, "model._target_")
        policy = classifier.make_policy(config.amp, device)
        amp.decorate(model.model, policy)
        loss = None
        if missing := trust.unnamed(config.loss, named):
            log.warning(
                "The loss is left out, since a file may not choose what code runs. If you trust that code, "
                f"add {shell.quote(trust.override(missing))}"
            )
        else:
            loss = build.loss_for(config.loss, len(run.classes), images, run).to(device)
        chosen = _validation_thresholds(run, model, config) if request.split == "test" else None
        scores = evaluate(model, images, loss, config, thresholds=chosen)
        chosen = chosen if request.split == "test" else results.thresholds_of(scores, config, run.classes)

        folder, trained = folders.make(request.output_dir, "eval"), run.path.parent.parent
        summary = {
            "status": "completed",
            "checkpoint": str(run.path),
            "weights": run.state["weights"],
            "classes": run.classes,
            "monitor": config.monitor,
            request.split: scores.metrics,
            **({"test_at_thresholds": scores.at_thresholds} if scores.at_thresholds else {}),
            "assessment": assess(scores, config.monitor, run.classes, config.multilabel),
            "peak_memory_bytes": hardware.peak_memory_bytes(device),
            "amp": to_plain(policy),
            "heals": run.state.get("heals", []),
        }
        write_json(folder / "summary.json", summary)
        write_per_class(folder, run.classes, scores.per_class)
        results.write_thresholds(folder, chosen)
        if scores.answers:
            results.write_predictions(folder, scores.answers, images, run.classes, request.split)
        if scores.confusion is not None:
            plots.confusion_matrix(scores.confusion.numpy(), run.classes, folder / "confusion_matrix.png")
        with torch.no_grad(), amp.collect_operator_stats() as stats:
            model(torch.zeros(2, run.preprocessing.channels, *run.preprocessing.size, dtype=torch.uint8))
        records = thinned_records(trained) if run.path.parent.name == "checkpoints" else []
        evaluated = (config, run.classes, scores, images, request.split)
        report_page.write(folder, *evaluated, summary, records, stats.counts, chosen)
        log.info(f"{describe_metrics(scores.metrics)} on {len(images)} images. Results are in {folder}")
        results.announce(summary["assessment"], logging.INFO)  # Its warnings are for scores that mislead.
        if chosen and scores.at_thresholds:
            log.info(thresholds.describe(chosen, scores.at_thresholds))
        if scores.overflowed:
            log.warning(f"The output is not finite for {len(scores.overflowed)} image(s). Try amp.level=O0.")
        return summary


def _validation_thresholds(
    run: "Checkpoint", model: "Classifier", config: TrainConfig
) -> "Thresholds | None":
    """The best checkpoint holds its validation scores. Any other is scored on that split first."""
    from trainer.evaluation import results, thresholds
    from trainer.evaluation.scoring import Scores, evaluate
    from trainer.runs import run_data

    if not thresholds.applies(run.classes, config.multilabel):
        return None
    as_trained = config.data.eval_transforms == run.config.data.eval_transforms
    scores = Scores.load({}, run.tensors["scores"], config.multilabel)
    try:
        if not (scores and as_trained and config.data.image_size == run.config.data.image_size):
            scores = evaluate(model, run_data.for_evaluation(config.data, run, "val"), None, config)
    except UserError as error:
        log.warning(f"No thresholds are used, since the validation set cannot be scored: {error}")
        return None
    return results.thresholds_of(scores, config, run.classes)
