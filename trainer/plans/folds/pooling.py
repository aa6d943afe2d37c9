"""Scores the held-out outputs of all folds as one, and writes the cross-validation's own files."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from omegaconf import OmegaConf
from torch import Tensor

from trainer.config.registry import Target, within
from trainer.config.schema import to_plain
from trainer.config.train import TrainConfig
from trainer.config.trust import Trust
from trainer.data import identity
from trainer.data.sources import FileImages, Images
from trainer.data.split_record import SplitRecord
from trainer.engine.objective import loss_for
from trainer.evaluation import (
    assessment,
    calibration,
    pairing,
    report_page,
    results,
    scoring,
    thresholds,
    two_classes,
    units,
)
from trainer.evaluation.results import Evaluated
from trainer.evaluation.tally import Scores, describe_metrics, probabilities
from trainer.evaluation.thresholds import Thresholds
from trainer.plans.folds import ensemble
from trainer.plans.folds.planning import Plan
from trainer.runs import folders, methods
from trainer.runs.checkpoint import Checkpoint
from trainer.runs.opening import open_run
from trainer.runs.results import is_the_users
from trainer.runtime import literals
from trainer.runtime.errors import UserError
from trainer.runtime.files import replacing, write_json

log = logging.getLogger(__name__)

_SECTIONS = ("model", "loss", "split", "scores")
_OF_EACH_FOLD = ("output_dir", "val", "assessment", "steps", "best")


def pooled(plan: Plan, summaries: list[dict[str, Any]], folder: Path) -> dict[str, Any]:
    """Returns the summary."""
    places = [folders.of_fold(folder, number) for number in range(plan.count)]
    trust = Trust(frozenset(each._target_ for each in within(plan.config, Target)))
    runs = [open_run(place, "output_dir", trust, _SECTIONS) for place in places]
    saved = [run.saved for run in runs]
    images, numbers, outputs = _held_out(plan, saved)
    config = dataclasses.replace(plan.config, loss=saved[0].config.loss)  # with what the data has settled
    runs[0].require_trusted(config.loss)
    loss = loss_for(config.loss, len(plan.classes), images, saved[0])
    fitted = calibration.fitted(outputs, images.labels, config) if config.eval.calibrate else None
    if fitted:
        outputs = calibration.temperature(fitted["temperature"], config)(outputs)
    scores = scoring.of_outputs(outputs, images, loss, config, plan.classes)
    scores.pairing = pairing.record_of(scores, images, config)
    chosen = _thresholds(scores, images, numbers, config, plan.classes)
    evaluated = Evaluated(config, plan.classes, "val", images, scores, chosen)
    summary = {
        "status": "completed",
        "output_dir": str(folder),
        "classes": plan.classes,
        "monitor": config.monitor,
        **results.in_a_summary("val", scores.metrics, images, identity.fingerprint(images, plan.classes)),
        "assessment": assessment.assess(scores, config.monitor, plan.classes, config.multilabel),
        **(chosen.in_a_summary() if chosen else {}),
        **({"calibration": fitted} if fitted else {}),
        **evaluated.subgroups(),
        "folds": [
            {"fold": number, "model": saved[number].config.model.shown_name}
            | {key: own[key] for key in _OF_EACH_FOLD}
            for number, own in enumerate(summaries)
        ],
        "train_images_per_s": float(np.mean([own["train_images_per_s"] for own in summaries])),
        "peak_memory_bytes": max(own["peak_memory_bytes"] or 0 for own in summaries),
        "amp": summaries[0]["amp"],
        "heals": [heal for own in summaries for heal in own["heals"]],
        "no_effect": summaries[0]["no_effect"],
    }
    ensemble.joined(saved, evaluated, summary).save(folders.checkpoint_in(folder, "best"))
    _write_tables(evaluated, numbers, folder)
    _write_config(plan.config, places[0], folder)
    splits = {"all folds": plan.images}
    splits |= {f"fold {number}": plan.images.subset(plan.rows_of(number)) for number in range(plan.count)}
    trained = list(map(methods.Trained, (own.config for own in saved), summaries, places))
    methods.write(folder, config, summary, splits, trained, chosen)
    report_page.write(folder, evaluated, summary, [], {})
    write_json(folder / "summary.json", summary)
    log.info(f"Pooled over {plan.count} folds: {describe_metrics(scores.metrics)}. Results are in {folder}")
    assessment.announce(summary["assessment"])
    results.announce_further(summary, config, "held-out")
    return summary


def _write_tables(evaluated: Evaluated, numbers: np.ndarray, folder: Path) -> None:
    assert evaluated.scores.outputs is not None
    by_class = probabilities(evaluated.scores.outputs, evaluated.config).numpy()
    evaluated.write_table(folder / results.OUT_OF_FOLD_FILE, {"fold": numbers.tolist()}, by_class)
    evaluated.write_per_class(folder)
    evaluated.draw_confusion(folder)
    if is_the_users(folder / thresholds.FILE):
        log.info(f"{thresholds.FILE} has been edited, so it stays. Delete it for the run's own choice.")
    else:
        evaluated.write_thresholds(folder)


def _held_out(plan: Plan, saved: list[Checkpoint]) -> tuple[Images, np.ndarray, Tensor]:
    """The scored images in the data's order, each one's fold, and what that fold's model gave it."""
    rows = [_scored_rows(plan, number, own) for number, own in enumerate(saved)]
    every, order = torch.cat(rows).sort()
    images = plan.images.subset(every)
    if isinstance(images, FileImages):
        images.leaked = len(plan.images) - len(images)
    numbers = np.repeat(np.arange(plan.count), list(map(len, rows)))
    return (
        images,
        numbers[order],
        torch.cat([own.tensors["scores"]["further:outputs"] for own in saved])[order],
    )


def _scored_rows(plan: Plan, number: int, saved: Checkpoint) -> Tensor:
    """The fold's rows, without those that its pretrained run had trained on."""
    rows = plan.rows_of(number)
    if isinstance(part := plan.images.subset(rows), FileImages) and plan.config.data.leaks == "exclude":
        rows = rows[torch.from_numpy(~SplitRecord.load(saved.tensors["split"]).leaks(part))]
        part = plan.images.subset(rows)
    found = identity.fingerprint(part, plan.classes), identity.listing(part)
    if found != (saved.state["best"]["images"], saved.state["paths"]):
        raise UserError(
            f"data.fold=all: {saved.folder} was scored on other images than fold {number} of today's data, "
            "so it cannot be pooled. Delete that folder, and repeat the command with resume=auto."
        )
    return rows


def _thresholds(
    scores: Scores, images: Images, numbers: np.ndarray, config: TrainConfig, classes: list[str]
) -> Thresholds | None:
    """Chosen on the whole pool. For two classes, also what that way of choosing gives on unseen folds."""
    chosen = thresholds.chosen_on(scores.answers, config, classes, scores.groups)
    if not (chosen and chosen.at_threshold and scores.answers and scores.outputs is not None):
        return chosen
    label, merged = chosen.positive_index, units.of(images, config)
    assert label is not None
    own_folds = numbers[merged.firsts] if merged else numbers
    limits = np.zeros(len(own_folds))
    for number in np.unique(numbers):
        others = torch.from_numpy(np.flatnonzero(numbers != number))
        answers = scoring.of_outputs(
            scores.outputs[others], images.subset(others), None, config, classes
        ).answers
        assert answers
        limits[own_folds == number] = thresholds.choose(answers, config.eval, classes, False).values[label]
    is_positive, is_called = (
        scores.answers.truths[:, 1] == label,
        scores.answers.both_scores[:, label] >= limits,
    )
    crossed = {"chosen_on_other_folds": two_classes.shares(is_positive, is_called, scores.groups)}
    return dataclasses.replace(chosen, at_threshold=chosen.at_threshold | crossed)


def _write_config(config: TrainConfig, first_fold: Path, folder: Path) -> None:
    """What the first fold chose or timed is written for all, so that the file trains without a clock."""
    values: Any = OmegaConf.load(first_fold / "config.yaml")
    values.output_dir, values.data.fold = literals.without_references(str(folder)), "all"
    for key in ("target_recall", "target_specificity", "calibrate", "by"):
        values.eval[key] = to_plain(config.eval)[key]
    if to_plain(config.loss).get("class_weights") == "balanced":  # Each fold counts its own images.
        values.loss.class_weights = "balanced"
    with replacing(folder / "config.yaml") as scratch:
        scratch.write_text(OmegaConf.to_yaml(values), encoding="utf-8")
