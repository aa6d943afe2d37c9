"""`ampclas eval`."""

import dataclasses
import logging
import shlex
from pathlib import Path
from typing import Any

from trainer.commands import folders
from trainer.config import trust
from trainer.config.after_training import EvalConfig, idle_after_training, overridden
from trainer.config.schema import parse, to_plain
from trainer.reporting.logs import logging_to_console
from trainer.runtime.errors import UserError
from trainer.runtime.files import write_json

log = logging.getLogger(__name__)


def main(values: dict[str, Any]) -> dict[str, Any]:
    request = parse(EvalConfig, values)
    if request.output_dir is not None and folders.holds_a_run(Path(request.output_dir).expanduser()):
        raise UserError(f"output_dir: {request.output_dir} holds a run, whose summary this would replace.")

    from trainer import amp
    from trainer.checkpoints import checkpoint, run_data
    from trainer.data import datasets
    from trainer.engine import build, classifier
    from trainer.evaluation.scoring import evaluate
    from trainer.reporting import plots
    from trainer.reporting.run_report import describe_metrics, write_per_class
    from trainer.runtime import device as hardware

    with logging_to_console():
        device = hardware.resolve(request.device)
        run = checkpoint.load(request.checkpoint, "checkpoint", sections=("model", "loss", "split"))
        config = overridden(run.config, amp=request.amp, data=request.data, eval=request.eval)
        config = dataclasses.replace(config, data=datasets.with_absolute_paths(config.data))
        named = trust.named_in(values)
        reads = dataclasses.replace(config.data, train_transforms=())
        trust.require_named(reads, named, run.path)
        for note in idle_after_training(config, amp=request.amp, data=request.data, eval=request.eval):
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
                f"add {shlex.quote(trust.override(missing))}"
            )
        else:
            loss = build.loss_for(config.loss, len(run.classes), images, run).to(device)
        scores = evaluate(model, images, loss, config)

        folder = folders.make(request.output_dir, "eval")
        summary = {
            "status": "completed",
            "checkpoint": str(run.path),
            "weights": run.state["weights"],
            "classes": run.classes,
            "monitor": config.monitor,
            request.split: scores.metrics,
            "peak_memory_bytes": hardware.peak_memory_bytes(device),
            "amp": to_plain(policy),
        }
        write_json(folder / "summary.json", summary)
        write_per_class(folder, run.classes, scores.per_class)
        if scores.confusion is not None:
            plots.confusion_matrix(scores.confusion.numpy(), run.classes, folder / "confusion_matrix.png")
        log.info(f"{describe_metrics(scores.metrics)} on {len(images)} images. Results are in {folder}")
        return summary
