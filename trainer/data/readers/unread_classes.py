"""Refuses a class of which training would see no image, because none of its files can be read."""

import numpy as np

from trainer.config.data import FileData, ListData
from trainer.data.readers.label_map import LabelMap
from trainer.data.sources import FileImages
from trainer.runtime.errors import UserError, listing

_LEAST_SIZE = 8  # A JPEG may be decoded at an eighth of its size, since only success matters.


def require_an_image_of_each(train: FileImages, classes: list[str], config: FileData) -> None:
    """It reads each class's images only until one succeeds."""
    labels = train.labels.numpy()
    rows, owners = np.nonzero(labels) if labels.ndim > 1 else (np.arange(len(labels)), labels)
    order = owners.argsort(kind="stable")
    present, starts = np.unique(owners[order], return_index=True)
    reasons: dict[int, str] = {}  # empty for an image that can be read
    problems = {}
    for label, own in zip(present.tolist(), np.split(rows[order], starts[1:]), strict=False):
        for row in map(int, own):
            if row not in reasons:
                reasons[row] = _why_unreadable(train, row)
            if not reasons[row]:
                break
        else:
            problems[classes[label]] = (
                f"None of the {len(own)} training image(s) of the class {classes[label]!r} can be read. "
                + reasons[int(own[0])]
            )
    if problems:
        override = LabelMap(config.label_map).override_with(dict.fromkeys(problems))
        has_fixed_classes = isinstance(config, ListData) and config.class_names
        can_drop = len(problems) < len(present) - 1 and not has_fixed_classes
        way_out = f"\nTo train without these images, add: {override}" if can_drop else ""
        raise UserError(listing(list(problems.values())) + way_out)


def _why_unreadable(images: FileImages, row: int) -> str:
    try:
        images.image(row, lambda width, height: _LEAST_SIZE)
    except UserError as error:
        return str(error)
    return ""
