"""Finds the thresholds that turn a run's scores into its answers, for predictions and for exports."""

import dataclasses
import logging
import os
from pathlib import Path
from typing import Any

from trainer.evaluation import thresholds
from trainer.evaluation.operating_point import OperatingPoint
from trainer.evaluation.tally import Scores
from trainer.evaluation.thresholds import Thresholds
from trainer.models.classifier import Classifier
from trainer.runs import run_thresholds
from trainer.runs.opening import SavedRun
from trainer.runtime.errors import UserError

log = logging.getLogger(__name__)

SECTIONS = ("model", "scores", "split")  # what must be read of a checkpoint

# A file, True for the run's own, False for none, or None for the run's own if it has a target.
Given = bool | str | os.PathLike[str] | None


def thresholds_for(run: SavedRun, classifier: Classifier, given: Given) -> Thresholds | None:
    """`classifier` is the run's, in fp32."""
    applies = thresholds.applies(run.classes, run.config)
    if given is False or (given is None and not applies):
        return None
    found = None if given is None or given is True else thresholds.read(Path(given).expanduser(), run.classes)
    if not (applies or (found and found.positive is not None)):
        raise UserError("thresholds: they are for two classes or multi-label data, or for eval.normal_class.")
    if found:
        return found
    recorded = run_thresholds.recorded(run.saved)
    if given is None and not (recorded or run.config.eval).has_a_target:
        return None
    return run_thresholds.of_run(run.saved) or _chosen_now(run, classifier)


def _chosen_now(run: SavedRun, classifier: Classifier) -> Thresholds | None:
    """Training chooses thresholds for the best weights only, and they would not suit others."""
    log.info(f"{run.path} has no thresholds of its own, so they are chosen on the validation images.")
    try:
        run.require_trusted(run.config.data.eval_transforms)
        return OperatingPoint(classifier, run.config).chosen_on(run.images("val"))
    except UserError as error:
        raise UserError(
            f"{error}\nthresholds: none were chosen for {run.path}, and that needs the validation images. "
            f"Use the best checkpoint, give a {thresholds.FILE}, or set thresholds to false."
        ) from None


def for_int8(chosen: Thresholds, run: SavedRun, scores: Scores, given: Given) -> Thresholds:
    """The same choice, made on the int8 model's validation `scores`. A user's own numbers stay."""
    is_the_runs = given is None or given is True
    if not is_the_runs or run_thresholds.edited(run.saved) or scores.answers is None:
        log.info("Your thresholds are kept as they are, though the int8 model's scores differ a little.")
        return chosen
    aim: dict[str, Any] = {"target_recall": chosen.target_recall, "positive_class": chosen.positive}
    aim["target_specificity"] = chosen.target_specificity
    config = dataclasses.replace(run.config, eval=dataclasses.replace(run.config.eval, **aim))
    return thresholds.chosen_on(scores.answers, config, run.classes, scores.groups) or chosen
