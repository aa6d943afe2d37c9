"""The files that describe one evaluation, and what is said of it at the end."""

import dataclasses
import logging
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config.train import TrainConfig
from trainer.data.sources import FileImages, Images
from trainer.evaluation import assessment, thresholds
from trainer.evaluation.answers import Answers
from trainer.evaluation.tally import Scores
from trainer.reporting.spreadsheets import as_text, write_csv
from trainer.runtime.files import write_json

log = logging.getLogger(__name__)

PREDICTIONS = "predictions.csv"


def path_of(images: Images, index: int, split: str) -> str:
    """An image that is in no file of its own goes by its place in its split."""
    return images.path(index) if isinstance(images, FileImages) else f"{split}/{index}"


def fingerprint(images: Images) -> list[int]:
    """It tells whether saved answers are still those of these images, in this order."""
    names = "\n".join(images.names) if isinstance(images, FileImages) else ""
    return [len(images), zlib.crc32(names.encode(errors="surrogateescape"))]


def names_by_image(pairs: np.ndarray, images: int, classes: list[str]) -> list[str]:
    edges, labels = np.searchsorted(pairs[:, 0], np.arange(images + 1)).tolist(), pairs[:, 1].tolist()
    return [
        "|".join(classes[label] for label in labels[edges[row] : edges[row + 1]]) for row in range(images)
    ]


def write_predictions(folder: Path, answers: Answers, images: Images, classes: list[str], split: str) -> None:
    names = (
        map(as_text, names_by_image(pairs, len(images), classes)) for pairs in (answers.truths, answers.calls)
    )
    paths = (path_of(images, index, split) for index in range(len(images)))
    rows = zip(paths, *names, answers.score.tolist(), answers.loss.tolist(), strict=True)
    write_csv(folder / PREDICTIONS, ["path", "label", "predicted", "score", "loss"], rows)


def thresholds_of(
    scores: Scores | None, config: TrainConfig, classes: list[str]
) -> thresholds.Thresholds | None:
    """From the scores of the validation set."""
    if scores and scores.answers and thresholds.applies(classes, config.multilabel):
        return thresholds.choose(scores.answers, config.eval, classes, config.multilabel)
    return None


def write_thresholds(folder: Path, chosen: thresholds.Thresholds | None) -> None:
    if chosen:
        write_json(folder / thresholds.FILE, dataclasses.asdict(chosen))


def announce(verdict: dict[str, Any] | None, level: int = logging.WARNING) -> None:
    if verdict:
        log.info(assessment.describe(verdict))
        if warning := assessment.warning(verdict):
            log.log(level, warning)
