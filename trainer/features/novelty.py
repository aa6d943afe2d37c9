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

    known: Tensor  # [image, feature]: the directions of the training images' features
    blanks: Tensor  # the same for pictures of one colour, which may lie near a plain surface
    threshold: Tensor

    @classmethod
    def of(cls, training: Tensor, blanks: Tensor, held_out: Tensor) -> "Reference":
        """From the features of training images, of blank ones, and of other images of the user's."""
        reference = cls(F.normalize(training), F.normalize(blanks.nan_to_num(0, 0, 0)), torch.zeros(()))
        return reference.for_novelties(reference.novelty(held_out))

    @property
    def neighbours(self) -> int:
        return min(NEIGHBOURS, len(self.known))

    def novelty(self, features: Tensor) -> Tensor:
        """1 minus each image's mean cosine to the nearest training images, plus a blank's lead over that."""
        directions = F.normalize(features)
        nearest = (directions @ self.known.T).topk(self.neighbours).values.mean(1)
        return 1 - nearest + ((directions @ self.blanks.T).amax(1) - nearest).relu()

    def for_novelties(self, held_out: Tensor) -> "Reference":
        """With the threshold that a new image like these passes no more often than FALSE_ALARMS allows."""
        ordered = held_out[held_out.isfinite()].sort().values
        place = min(len(ordered), math.ceil((1 - FALSE_ALARMS) * (len(ordered) + 1))) - 1
        # A little above, so that another runtime's rounding does not move that very image across.
        return self._replace(threshold=ordered[place] + 1e-4)
