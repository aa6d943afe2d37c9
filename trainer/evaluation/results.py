"""One evaluation, and the tables that describe it."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config.train import TrainConfig
from trainer.data.sources import FileImages, Images
from trainer.evaluation import thresholds
from trainer.evaluation.tally import Scores
from trainer.models.classifier import Classifier
from trainer.reporting import plots
from trainer.reporting.spreadsheets import as_text, write_csv
from trainer.runtime.files import write_json

PREDICTIONS_FILE = "predictions.csv"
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
        answers, images = self.scores.answers, self.images
        if answers is None:
            return
        paths = (path_of(images, index, self.split) for index in range(len(images)))
        labels = map(as_text, names_by_image(answers.truths, len(images), self.classes))
        predicted = map(as_text, names_by_image(answers.calls, len(images), self.classes))
        rows = zip(paths, labels, predicted, answers.score.tolist(), answers.loss.tolist(), strict=True)
        write_csv(folder / PREDICTIONS_FILE, ["path", "label", "predicted", "score", "loss"], rows)

    def draw_confusion(self, folder: Path) -> None:
        if self.scores.confusion is not None:
            plots.confusion_matrix(self.scores.confusion.numpy(), self.classes, folder / CONFUSION_FILE)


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
