"""Chooses thresholds, and scores with them, in the arithmetic in which they will be used.

The predictor and the exports compute in fp32. In 16 bits or TF32, an image near a threshold may cross it.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch

from trainer.config.train import TrainConfig
from trainer.data.sources import Images
from trainer.distributed.world import ALONE, World
from trainer.evaluation import thresholds
from trainer.evaluation.scoring import evaluate
from trainer.evaluation.tally import Scores
from trainer.evaluation.thresholds import Thresholds
from trainer.models.classifier import Classifier
from trainer.runtime import tf32

_MOST_TRAINING_IMAGES = 10_000


@dataclass
class OperatingPoint:
    """`classifier` is under no policy."""

    classifier: Classifier
    config: TrainConfig
    world: World = ALONE

    def chosen_on(self, images: Images) -> Thresholds | None:
        scores = self._scores(None, images)
        return thresholds.chosen_on(scores.answers, self.config, self.classifier.classes, scores.groups)

    def chosen_for_a_fold(self, train: Images) -> Thresholds | None:
        """A fold may not be scored on what was chosen on it, so the training images choose."""
        if len(train) > _MOST_TRAINING_IMAGES:
            train = train.subset(torch.linspace(0, len(train) - 1, _MOST_TRAINING_IMAGES).long())
        return self.chosen_on(train)

    def scores_at(self, chosen: Thresholds, images: Images) -> dict[str, Any] | None:
        return self._scores(chosen, images).at_thresholds

    def _scores(self, chosen: Thresholds | None, images: Images) -> Scores:
        with tf32.only_if(bool(self.config.train.tf32), self.classifier.device):
            return evaluate(self.classifier, images, None, self.config, self.world, thresholds=chosen)

    def measured_on(self, chosen: Thresholds, images: Images) -> Thresholds:
        """The same thresholds, with the figures that they give on these images."""
        scores = self._scores(chosen, images)
        assert scores.at_thresholds
        if point := scores.at_thresholds.get("operating_point"):
            return dataclasses.replace(chosen, operating_point=point)
        columns = scores.at_thresholds["per_class"] | {"samples": scores.per_class["samples"]}
        rows = [
            row | {name: values[place] for name, values in columns.items()}
            for place, row in enumerate(chosen.classes)
        ]
        return dataclasses.replace(
            chosen, classes=rows, at_threshold=scores.at_thresholds.get("at_threshold")
        )
