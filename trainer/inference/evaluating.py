"""Scores a saved run on one split, at any precision, and writes the results."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer import amp
from trainer.config import trust
from trainer.config.after_training import EvalConfig, idle_after_training, overridden
from trainer.config.data import ListData
from trainer.config.schema import to_plain
from trainer.data import identity
from trainer.data.decoding.pixels import Reading
from trainer.data.sources import Images
from trainer.engine import build
from trainer.engine.objective import loss_for
from trainer.evaluation import assessment, calibration, pairing, report_page, results, thresholds, two_classes
from trainer.evaluation.operating_point import OperatingPoint
from trainer.evaluation.scoring import evaluate
from trainer.evaluation.tally import describe_metrics
from trainer.reporting.metrics_file import thinned_records
from trainer.runs import run_thresholds
from trainer.runs.opening import SavedRun, open_run
from trainer.runs.results import Results
from trainer.runtime import device as hardware
from trainer.runtime import shell
from trainer.runtime.errors import UserError
from trainer.runtime.files import write_json

log = logging.getLogger(__name__)

_FILES = (
    "summary.json",
    results.PER_CLASS_FILE,
    results.PREDICTIONS_FILE,
    results.CONFUSION_FILE,
    pairing.FILE,
    thresholds.FILE,
    report_page.FILE,
)


def evaluate_run(request: EvalConfig, trusted: trust.Trust) -> dict[str, Any]:
    """Returns what summary.json holds."""
    device, run = hardware.resolve(request.device), _open(request, trusted)
    config, split = run.config, request.split
    output = Results("eval", request.output_dir, _FILES, run.saved.identity)
    output.require_room()
    build.tune_device(config, device)
    images = run.images(split)
    results.require_scorable(images, config)
    if config.eval.calibrate and not run.calibration:
        _calibrate(run, device)
    model = run.classifier(device)
    chosen, at_thresholds = _operating_point(run, OperatingPoint(model, config), images, split)
    if (own := run.validation_scores({})) and own.answers:
        config = two_classes.with_a_positive_class(config, run.classes, own.answers.samples)
    policy = build.make_policy(config.amp, device)
    amp.decorate(model.model, policy)
    scores = evaluate(model, images, _loss(run, images, device), config)
    scores.at_thresholds, scores.pairing = at_thresholds, pairing.record_of(scores, images, config)
    evaluated = results.Evaluated(config, run.classes, split, images, scores, chosen)
    summary = {
        "status": "completed",
        "checkpoint": str(run.path),
        "weights": run.saved.state["weights"],
        "classes": run.classes,
        "monitor": config.monitor,
        **results.in_a_summary(split, scores.metrics, images, identity.fingerprint(images, run.classes)),
        **({"test_at_thresholds": scores.at_thresholds} if scores.at_thresholds else {}),
        **(chosen.in_a_summary(at_thresholds) if chosen else {}),
        **({"calibration": run.calibration} if run.calibration else {}),
        **evaluated.subgroups(),
        "assessment": assessment.assess(scores, config.monitor, run.classes, config.multilabel),
        "peak_memory_bytes": hardware.peak_memory_bytes(device),
        "amp": to_plain(policy),
        "heals": run.saved.state["heals"],
    }
    with torch.no_grad(), amp.collect_operator_stats() as stats:
        model(model.blank_pixels())
    records = thinned_records(run.saved.folder) if run.path.parent.name == "checkpoints" else []
    if report_page.shows_mistakes(evaluated):
        del model  # The heat maps need one under no policy.
        evaluated.classifier = run.classifier(device)
    with output.writing() as folder:
        summary["output_dir"] = str(folder)
        write_json(folder / "summary.json", summary)
        evaluated.write_per_class(folder)
        evaluated.write_thresholds(folder)
        evaluated.write_predictions(folder)
        evaluated.draw_confusion(folder)
        report_page.write(folder, evaluated, summary, records, stats.counts)

    log.info(f"{describe_metrics(scores.metrics)} on {len(images)} images. Results are in {folder}")
    # eval warns only of scores that mislead.
    assessment.announce(summary["assessment"], logging.INFO, records)
    if chosen and scores.at_thresholds:
        log.info(thresholds.describe(chosen, scores.at_thresholds))
    results.announce_further(summary, config, None if scores.at_thresholds else "validation")
    if scores.overflowed:
        log.warning(f"The output is not finite for {len(scores.overflowed)} image(s). Try amp.level=O0.")
    return summary


def _open(request: EvalConfig, trusted: trust.Trust) -> SavedRun:
    """The run under the request's overrides, of which those without an effect are named."""
    run = open_run(request.checkpoint, "checkpoint", trusted, ("model", "loss", "split", "scores"))
    sections = {"amp": request.amp, "data": request.data, "eval": request.eval}
    config = overridden(run.config, **sections).on_the_unit_scale(run.config)
    data = config.data.with_absolute_paths()
    run.require_trusted(dataclasses.replace(data, train_transforms=()))
    for idle in idle_after_training(config, **sections):
        log.info(idle)
    for idle in thresholds.idle_keys(config.eval, run.classes, config.multilabel):
        log.info(idle)
    names = request.data.get("class_names")
    if names and isinstance(data, ListData) and not Path(str(data.class_names)).is_file():
        raise UserError(f"data.class_names: there is no file {names}.")
    return run.under(dataclasses.replace(config, data=data))


def _calibrate(run: SavedRun, device: torch.device) -> None:
    """For weights that have no temperature of their own. It is fitted in fp32, and is not saved."""
    if run.config.data.folds:
        log.info("eval.calibrate has no effect: a fold may not fit its own. Train with data.fold=all.")
        return
    images = run.images("val")
    outputs = evaluate(run.classifier(device), images, None, run.config).outputs
    assert outputs is not None
    run.saved.state["calibration"] = calibration.fitted(outputs, images.labels, run.config)
    log.info(
        "The temperature serves this evaluation alone. To keep one, resume the run with eval.calibrate=true."
    )


def _loss(run: SavedRun, images: Images, device: torch.device) -> nn.Module | None:
    if missing := run.trust.unnamed(run.config.loss):
        log.warning(
            "The loss is left out, since a file may not choose what code runs. If you trust that code, "
            f"add {shell.quote(trust.override(missing))}"
        )
        return None
    return loss_for(run.config.loss, len(run.classes), images, run.saved).to(device)


def _operating_point(
    run: SavedRun, point: OperatingPoint, images: Images, split: str
) -> tuple[thresholds.Thresholds | None, dict[str, Any] | None]:
    """The thresholds, and for the test split its scores at them."""
    if not thresholds.applies(run.classes, run.config):
        return None, None
    if split == "val" and not run.config.data.folds:
        return point.chosen_on(images), None
    if (chosen := _thresholds_from_elsewhere(run, point)) is None:
        return None, None
    return (
        (point.measured_on(chosen, images), None)
        if split == "val"
        else (chosen, point.scores_at(chosen, images))
    )


def _thresholds_from_elsewhere(run: SavedRun, point: OperatingPoint) -> thresholds.Thresholds | None:
    """The run's own, unless overrides have changed the scores or the aim for which they were chosen."""
    config, trained = run.config, run.saved.config
    if config.normal_class == trained.normal_class and (edited := run_thresholds.edited(run.saved)):
        log.info(f"The run's {thresholds.FILE} has been edited, and is used as it is.")
        return edited
    same_scores = run.preprocessing == run.saved.preprocessing and all(
        getattr(config.data, key) == getattr(trained.data, key)
        for key in ("eval_transforms", *Reading._fields)
    )
    same_scores &= all(
        getattr(config.eval, key) == getattr(trained.eval, key) for key in ("unit", "calibrate")
    )
    same_aim = all(
        getattr(config.eval, key) == getattr(trained.eval, key)
        for key in ("target_recall", "target_specificity", "positive_class", "normal_class")
    )
    if same_scores and same_aim and (recorded := run_thresholds.recorded(run.saved)):
        return recorded
    try:
        if config.data.folds:
            return point.chosen_for_a_fold(run.dataset().train)
        return point.chosen_on(run.images("val"))
    except UserError as error:
        same_scores &= config.normal_class in (None, trained.normal_class)
        if same_scores and not config.data.folds and (saved := run.validation_scores({})):
            return thresholds.chosen_on(saved.answers, config, run.classes, saved.groups)
        if config.eval.has_a_target or not config.data.holds_nothing_out:
            log.warning(
                f"No thresholds are used, since the images that choose them cannot be scored: {error}"
            )
        return None
