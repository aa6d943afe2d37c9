"""Tells pictures that are unlike the training images, by how far their features are from the nearest."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

NEIGHBOURS = 3
FALSE_ALARMS = 0.05  # the share of the user's own images that may be called unknown


class Reference(NamedTuple):
    """An image is unknown if its novelty is above the `threshold`."""

    centre: Tensor  # the mean of the training images' features
    known: Tensor  # [image, feature]: their directions from the centre
    threshold: Tensor

    @classmethod
    def of(cls, training: Tensor, held_out: Tensor) -> "Reference":
        """From the features of training images, and of other images of the same kind."""
        centre = training.mean(0)
        reference = cls(centre, F.normalize(training - centre), torch.zeros(()))
        return reference.for_novelties(reference.novelty(held_out))

    @property
    def neighbours(self) -> int:
        return min(NEIGHBOURS, len(self.known))

    def novelty(self, features: Tensor) -> Tensor:
        """For each image, 1 minus its mean cosine to the nearest training images."""
        return 1 - (F.normalize(features - self.centre) @ self.known.T).topk(self.neighbours).values.mean(1)

    def for_novelties(self, held_out: Tensor) -> "Reference":
        """With the threshold that a new image like these passes no more often than FALSE_ALARMS allows."""
        ordered = held_out[held_out.isfinite()].sort().values
        place = min(len(ordered), math.ceil((1 - FALSE_ALARMS) * (len(ordered) + 1))) - 1
        # A little above, so that another runtime's rounding does not move that very image across.
        return self._replace(threshold=ordered[place] + 1e-4)
