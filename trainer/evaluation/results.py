"""One evaluation, and the tables that describe it."""

import dataclasses
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config.train import TrainConfig
from trainer.data.sources import FileImages, Images
from trainer.evaluation import calibration, pairing, subgroups, thresholds, two_classes, units
from trainer.evaluation.tally import Scores
from trainer.models.classifier import Classifier
from trainer.reporting import plots
from trainer.reporting.spreadsheets import as_text, write_csv
from trainer.runtime.files import write_json

log = logging.getLogger(__name__)

PREDICTIONS_FILE = "predictions.csv"
OUT_OF_FOLD_FILE = "oof.csv"
PER_CLASS_FILE = "per_class.csv"
CONFUSION_FILE = "confusion_matrix.png"


@dataclass
class Evaluated:
    """The scores of one split."""

    config: TrainConfig
    classes: list[str]
    split: str
    images: Images
    scores: Scores
    thresholds: thresholds.Thresholds | None
    classifier: Classifier | None = None  # under no policy, for heat maps

    def write_per_class(self, folder: Path) -> None:
        columns = self.scores.per_class
        rows = zip(map(as_text, self.classes), *columns.values(), strict=True)
        write_csv(folder / PER_CLASS_FILE, ["class", *columns], rows)

    def write_thresholds(self, folder: Path) -> None:
        if self.thresholds:
            write_json(folder / thresholds.FILE, dataclasses.asdict(self.thresholds))

    def write_predictions(self, folder: Path) -> None:
        if (answers := self.scores.image_answers) is None:
            return
        predicted = map(as_text, names_by_image(answers.calls, len(self.images), self.classes))
        own = {"predicted": predicted, "score": answers.score.tolist(), "loss": answers.loss.tolist()}
        self.write_table(folder / PREDICTIONS_FILE, own, answers.both_scores)

    def write_table(self, path: Path, own: dict[str, Iterable[Any]], by_class: np.ndarray) -> None:
        """A row for each image: its path and label, the `own` columns, its scores, and its table's cells."""
        answers, images = self.scores.image_answers, self.images
        assert answers
        labels = map(as_text, names_by_image(answers.truths, len(images), self.classes))
        paths = (path_of(images, index, self.split) for index in range(len(images)))
        columns: dict[str, Iterable[Any]] = {"path": paths, "label": labels, **own}

        def add(name: str, kind: str, cells: Iterable[Any]) -> None:
            while name in columns:
                name = f"{name} ({kind})"
            columns[name] = cells

        for name, scores in zip(self.classes, by_class.T, strict=True) if by_class.size else ():
            add(as_text(name), "class", map(float, scores))
        for name, cells in images.columns.items() if isinstance(images, FileImages) else ():
            add(name, "table", cells)
        write_csv(path, list(columns), zip(*columns.values(), strict=True))
        if self.scores.pairing:
            pairing.write(self.scores.pairing, path.parent)

    def subgroups(self) -> dict[str, Any]:
        """The part of a summary that `eval.by` asks for."""
        answers, outputs = self.scores.answers, self.scores.outputs
        if not (self.config.eval.by and answers and outputs is not None):
            return {}
        config = two_classes.with_a_positive_class(self.config, self.classes, answers.samples)
        return {"by": subgroups.scores_by(outputs, self.images, config, self.classes)}

    def draw_confusion(self, folder: Path) -> None:
        if self.scores.confusion is not None:
            plots.confusion_matrix(self.scores.confusion.numpy(), self.classes, folder / CONFUSION_FILE)


def require_scorable(images: Images, config: TrainConfig) -> None:
    """Before any work, refuses images that lack what the `eval` keys need."""
    units.require_possible(images, config)
    subgroups.require_columns(images, config)


def announce_further(summary: dict[str, Any], config: TrainConfig, split: str | None) -> None:
    """Logs what the `eval` keys have added to a summary. Without a `split`, it leaves the threshold out."""
    asked = config.eval.has_a_target or config.normal_class is not None
    if split and asked and (text := thresholds.sentence(summary, split)):
        log.info(text)
    if "calibration" in summary:
        log.info(calibration.describe(summary["calibration"]))
    for line in subgroups.describe(summary.get("by", {}), config.assessed_metric):
        log.info(line)


def path_of(images: Images, index: int, split: str) -> str:
    """An image that is in no file of its own goes by its place in its split."""
    return images.path(index) if isinstance(images, FileImages) else f"{split}/{index}"


def in_a_summary(
    split: str, metrics: dict[str, Any] | None, images: Images, fingerprint: str | None
) -> dict[str, Any]:
    """The scores, which images they are of, and how many of the split's images the model trained on."""
    leaked = images.leaked if isinstance(images, FileImages) else 0
    scores = metrics | {"leaked": leaked} if metrics and leaked else metrics
    return {split: scores, f"{split}_images": fingerprint, "leaked": leaked}


def names_by_image(pairs: np.ndarray, images: int, classes: list[str]) -> list[str]:
    """Each image's class names joined by |, from [image, class] pairs that are sorted by image."""
    edges, labels = np.searchsorted(pairs[:, 0], np.arange(images + 1)).tolist(), pairs[:, 1].tolist()
    return [
        "|".join(classes[label] for label in labels[edges[row] : edges[row + 1]]) for row in range(images)
    ]
