"""Fits a linear head to features by ridge regression, which has a closed form.

So has its answer for an image that it was not fitted to. That makes cross-validation nearly free.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.evaluation.tally import THRESHOLD

_PENALTIES = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0)  # for features whose squares add up to about 1
_BOOSTS = (0.0, 0.125, 0.25, 0.375)  # A class's output is divided by this power of its share.
_PRICE_OF_A_BOOST = 0.015  # the most score that is given up to find the rare classes
_SCALES = torch.logspace(0, 2, 25, dtype=torch.float64)  # that turn outputs near 0 and 1 into logits
# 16 bits round a value by up to 1/256 of its size, so a feature that barely varies is mostly rounding.
_LEAST_SPREAD = 1 / 32
_VALIDATED = 1500  # images, or more if there are many classes
_MOST_VALIDATED = 4000
_BLOCK = 4096  # images that are summed at a time


class Head(NamedTuple):
    weight: Tensor  # [class, feature]
    bias: Tensor
    # These two come from cross-validation. The score is top-1, or for multi-label data the mean AP.
    score: float
    loss: float


class _Calibrated(NamedTuple):
    """The logits are `factors * outputs + offsets`."""

    loss: float
    penalty: float
    factors: Tensor
    offsets: Tensor
    logits: Tensor  # of each image, by the head that did not see it


def fit_head(features: Tensor, labels: Tensor, groups: np.ndarray | None, classes: int, monitor: str) -> Head:
    """The first images are used to choose the settings, so they must be a fair sample. All are fitted."""
    targets = labels.double() if labels.dim() > 1 else F.one_hot(labels, classes).double()
    spread, centre = (each.double() for each in torch.std_mean(features, 0, correction=0))
    spread = (spread + _LEAST_SPREAD * centre.abs() + 1e-6) * features.shape[1] ** 0.5
    shares, count = targets.mean(0), min(_MOST_VALIDATED, max(_VALIDATED, 5 * classes))
    sample = (features[:count] - centre) / spread
    held_out = dict(_held_out_outputs(sample, targets[:count], None if groups is None else groups[:count]))
    if labels.dim() > 1:
        plain = chosen = min(_for_tags(held_out, targets[:count], shares), key=lambda each: each.loss)
        score = _mean_average_precision(plain.logits, labels[:count] >= THRESHOLD)
    else:
        plain, chosen = _for_classes(held_out, labels[:count], shares, monitor)
        score = float((plain.logits.argmax(1) == labels[:count]).double().mean())

    if len(features) <= count:  # A system with a row for each image is then the smaller one, as a rule.
        weight = sample.T @ _solved(sample @ sample.T, targets - shares, chosen.penalty)
    else:
        gram, moments = torch.zeros(2 * [len(centre)]).double(), torch.zeros(len(centre), classes).double()
        for block, wanted in zip(features.split(_BLOCK), targets.split(_BLOCK), strict=True):
            scaled = ((block - centre) / spread).float()
            gram += scaled.T @ scaled
            moments += scaled.T @ (wanted - shares).float()
        weight = _solved(gram, moments, chosen.penalty)
    weight = weight / spread[:, None]
    bias = (shares - centre @ weight) * chosen.factors + chosen.offsets
    weight = (weight * chosen.factors).T
    if labels.dim() == 1:  # A softmax ignores what all logits share, but 16 bits would spend precision on it.
        weight, bias = weight - weight.mean(0), bias - bias.mean()
    return Head(weight.float(), bias.float(), score, plain.loss)


def _solved(gram: Tensor, right: Tensor, penalty: float) -> Tensor:
    gram.diagonal().add_(penalty)
    return torch.cholesky_solve(right, torch.linalg.cholesky(gram))


def _held_out_outputs(
    features: Tensor, targets: Tensor, groups: np.ndarray | None
) -> Iterator[tuple[float, Tensor]]:
    """For each penalty, every image's outputs from the head that was fitted without the image's group."""
    if len(features) < 2:
        yield _PENALTIES[0], targets
        return
    features = features - features.mean(0)
    values, vectors = torch.linalg.eigh(features @ features.T)
    projected, count = vectors.T @ (targets - targets.mean(0)), len(features)
    together = _larger_groups(groups)
    for penalty in _PENALTIES:
        kept = values / (values + penalty)
        errors = targets - targets.mean(0) - vectors @ (kept[:, None] * projected)
        # The hat matrix says how far each target pulls each output to itself. Its 1/count is the bias's pull.
        held_out = errors / (1 - 1 / count - vectors.square() @ kept)[:, None]
        for rows in together:
            hat = (vectors[rows] * kept) @ vectors[rows].T + 1 / count
            held_out[rows] = torch.linalg.solve(torch.eye(len(rows)) - hat, errors[rows])
        yield penalty, targets - held_out


def _larger_groups(groups: np.ndarray | None) -> list[Tensor]:
    """The rows of each group of several images. A group of all the images cannot be left out."""
    if groups is None:
        return []
    sizes = np.unique(groups, return_counts=True)[1]
    members = torch.from_numpy(groups.argsort(kind="stable")).split(sizes.tolist())
    return [rows for rows in members if 1 < len(rows) < len(groups)]


def _for_classes(
    held_out: dict[float, Tensor], labels: Tensor, shares: Tensor, monitor: str
) -> tuple[_Calibrated, _Calibrated]:
    """The best head as it comes, and the one that favours rare classes most while it scores about as well.

    Least squares pulls the outputs of a rare class towards 0, until the class is never predicted.
    """

    def boosted(power: float) -> _Calibrated:
        boosts, found = boosts_for(shares, power) * (shares > 0), []
        for penalty, outputs in held_out.items():
            losses = torch.stack([F.cross_entropy(outputs * (boosts * scale), labels) for scale in _SCALES])
            factors = boosts * _SCALES[losses.argmin()]
            found.append(_Calibrated(float(losses.min()), penalty, factors, 0 * shares, outputs * factors))
        return min(found, key=lambda each: each.loss)

    heads = [boosted(power) for power in (_BOOSTS[:1] if are_balanced(shares) else _BOOSTS)]
    scores = [_score(head.logits.argmax(1), labels, len(shares), monitor) for head in heads]
    affordable = [place for place, score in enumerate(scores) if score >= max(scores) - _PRICE_OF_A_BOOST]
    return heads[0], heads[affordable[-1]]


def are_balanced(shares: Tensor) -> bool:
    return bool(shares.max() < 2 * shares[shares > 0].min())


def boosts_for(shares: Tensor, power: float = _BOOSTS[-1]) -> Tensor:
    """A factor for each class, which is larger for a class with a smaller share of the images."""
    return torch.where(shares > 0, (shares * len(shares)) ** -power, 1)


def _score(answers: Tensor, labels: Tensor, classes: int, monitor: str) -> float:
    """Macro F1 if the run is judged class by class, and otherwise top-1."""
    if monitor not in ("f1", "recall", "mean_per_class"):
        return float((answers == labels).double().mean())
    hits, true, called = (
        each.bincount(minlength=classes) for each in (labels[answers == labels], labels, answers)
    )
    return float((2 * hits / (true + called)).nanmean())


def _for_tags(held_out: dict[float, Tensor], targets: Tensor, shares: Tensor) -> Iterator[_Calibrated]:
    """Each tag gets the offset at which its scores add up to the number of images that have it."""
    wanted = shares.clamp(1e-4, 1 - 1e-4)
    for penalty, outputs in held_out.items():
        for scale in _SCALES[::2]:
            offsets = wanted.logit() - scale * shares
            for _ in range(10):
                offsets += wanted.logit() - (scale * outputs + offsets).sigmoid().mean(0).logit(1e-9)
            logits = scale * outputs + offsets
            loss = float(F.binary_cross_entropy_with_logits(logits, targets))
            yield _Calibrated(loss, penalty, scale.expand_as(shares), offsets, logits)


def _mean_average_precision(logits: Tensor, true: Tensor) -> float:
    hits = true.gather(0, logits.argsort(0, descending=True)).double()
    precision = hits.cumsum(0) / torch.arange(1, len(hits) + 1)[:, None]
    return float(((precision * hits).sum(0) / hits.sum(0)).nanmean())
