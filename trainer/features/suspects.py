"""Ranks images by how strongly a head that never saw them disagrees with their labels."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.evaluation.tally import THRESHOLD
from trainer.features import ridge

_FOLDS = 10


class Doubts(NamedTuple):
    doubt: Tensor  # from 0 to 1. Above 0.5, the head prefers the suggestion to the label.
    suggested: Tensor  # in the form of the labels
    is_suspect: Tensor


def out_of_fold(
    features: Tensor, labels: Tensor, groups: np.ndarray | None, classes: int, seed: int
) -> Tensor:
    """Each image's scores from a head that was fitted without its group. There must be two groups or more."""
    generator = np.random.RandomState(seed)
    members = np.unique(np.arange(len(labels)) if groups is None else groups, return_inverse=True)[1]
    folds = generator.permutation(members.max() + 1)[members] % _FOLDS
    order, logits = generator.permutation(len(labels)), torch.zeros(len(labels), classes)
    for fold in np.unique(folds):
        rows, own = order[folds[order] != fold], torch.from_numpy(folds == fold)
        head = ridge.fit_head(features[rows], labels[rows], members[rows], classes, "top1")
        logits[own] = F.linear(features[own], head.weight, head.bias)
    return logits.sigmoid() if labels.dim() > 1 else logits.softmax(1)


def doubts(scores: Tensor, labels: Tensor) -> Doubts:
    if labels.dim() > 1:
        doubt = (scores - (labels >= THRESHOLD).float()).abs().amax(1)
        return Doubts(doubt, (scores >= THRESHOLD).to(labels.dtype), doubt > 0.5)
    given = scores.gather(1, labels[:, None])[:, 0]
    rival, suggested = scores.scatter(1, labels[:, None], -1).max(1)
    return Doubts((1 + rival - given) / 2, suggested, given < 0.5)
