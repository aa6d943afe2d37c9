"""`eval.unit=group`: each group of images, such as a patient's, is scored once."""

import numpy as np
import torch
from torch import Tensor

from trainer.config.train import TrainConfig
from trainer.data import identity
from trainer.data.content import NO_MARK
from trainer.data.sources import FileImages, Images
from trainer.runtime.errors import UserError


class Units:
    """The groups of `data.columns.group`. An image without one is a unit of its own."""

    def __init__(self, images: FileImages) -> None:
        marks = identity.marks_of(images)
        keys = np.where(
            marks[:, identity.GROUP] == NO_MARK, marks[:, identity.BYTES], marks[:, identity.GROUP]
        )
        self.keys, self.firsts, self.members = np.unique(keys, return_index=True, return_inverse=True)

    def merged(self, outputs: Tensor, config: TrainConfig) -> Tensor:
        """For each unit, the outputs that stand for the mean of its images' scores."""
        members, outputs = torch.from_numpy(self.members), outputs.double()

        def mean(scores: Tensor) -> Tensor:
            sums = scores.new_zeros(len(self.keys), scores.shape[1]).index_add_(0, members, scores)
            return sums / members.bincount()[:, None]

        if config.outputs_probabilities:
            return mean(outputs).float()
        if config.scores_are_independent:
            return (_log(mean(outputs.sigmoid())) - _log(mean((-outputs).sigmoid()))).float()
        return _log(mean(outputs.softmax(1))).float()


def _log(scores: Tensor) -> Tensor:
    return scores.clamp(min=torch.finfo(scores.dtype).tiny).log()


def of(images: Images, config: TrainConfig) -> Units | None:
    """None if each image is scored by itself."""
    return Units(images) if config.eval.unit == "group" and isinstance(images, FileImages) else None


def require_possible(images: Images, config: TrainConfig) -> None:
    if config.eval.unit != "group" or not len(images):
        return
    if not (isinstance(images, FileImages) and identity.marks_of(images)[:, identity.GROUP].any()):
        raise UserError(
            "eval.unit=group: these images have no groups. Give a table with a column of them, and name it "
            "in data.columns.group."
        )
    units = Units(images)
    labels = images.labels.reshape(len(images), -1).numpy()
    if len(rows := np.flatnonzero((labels != labels[units.firsts[units.members]]).any(1))):
        first, count = units.firsts[units.members[rows[0]]], len(np.unique(units.members[rows]))
        raise UserError(
            f"eval.unit=group: a group needs one label, but the images of {count} group(s) have several, "
            f"such as {images.names[first]} and {images.names[rows[0]]}. Make data.columns.group a column "
            "such as the visit, or set eval.unit=image."
        )
