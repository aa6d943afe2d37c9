"""Counts the images of each class, and warns of a strong imbalance."""

import logging

from torch import Tensor

log = logging.getLogger(__name__)

STRONG_IMBALANCE = 10  # times as many images in one class as in another
_LISTED = 20


def counted(labels: Tensor, classes: list[str]) -> dict[str, int]:
    if labels.dim() == 1:
        numbers = labels.bincount(minlength=len(classes)).numpy()
    else:  # torch's sum would first make a copy with 8 bytes for each class of each image.
        numbers = (labels.numpy() >= 0.5).sum(0)
    # A name that two classes share would otherwise hide one of them.
    names = (
        [f"{name} ({place})" if classes.index(name) != place else name for place, name in enumerate(classes)]
        if len(set(classes)) < len(classes)
        else classes
    )
    return dict(zip(names, numbers.tolist(), strict=True))


def imbalance(counts: dict[str, int]) -> str | None:
    present = {name: count for name, count in counts.items() if count}
    most, least = (pick(present, key=present.__getitem__, default="") for pick in (max, min))
    if not present or present[most] < STRONG_IMBALANCE * present[least]:
        return None
    return (
        f"The classes are strongly imbalanced: {most!r} has {present[most]:,} training images and "
        f"{least!r} has {present[least]:,}."
    )


def announce(train: Tensor, val: Tensor, classes: list[str]) -> None:
    counts, scored = counted(train, classes), counted(val, classes)
    names = list(counts)
    if len(names) > _LISTED:
        names.sort(key=lambda name: -counts[name])
        names = [*names[: _LISTED // 4], *names[-_LISTED // 4 :]]
    which = " (the largest and the smallest)" if len(names) < len(counts) else ""
    listed = ", ".join(f"{name}: {counts[name]} + {scored[name]}" for name in names)
    log.info(f"Images of each class{which}, training + validation: {listed}")
    if warning := imbalance(counts):
        advice = " Accuracy can hide the rare ones: see eval.monitor=f1 and data.sampler=balanced."
        log.warning(warning + advice if train.dim() == 1 else warning)
