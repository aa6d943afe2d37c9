"""`distill.once`: the teacher scores each image before training, and the scores become soft labels.

A large teacher would take nearly all of a step's time if it ran beside a small student.
"""

import copy
import logging
import sys
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainer import amp
from trainer.config.train import TrainConfig
from trainer.data import unlabelled
from trainer.data.readers.folder import NoClassFoldersError
from trainer.data.sources import Dataset, FileImages, Images
from trainer.distributed.world import World
from trainer.engine import feature_match, teacher
from trainer.evaluation.tally import THRESHOLD, probabilities
from trainer.features.frozen import FrozenNetwork, sampling_order
from trainer.runs import folders
from trainer.runtime.errors import UserError

log = logging.getLogger(__name__)


class Taught(NamedTuple):
    images: Images  # the training images, and then the unlabelled ones with the teacher's answers as labels
    targets: Tensor  # [image, class]
    features: Tensor | None  # for `distill.features`


def taught(
    config: TrainConfig, data: Dataset, policy: amp.Policy, device: torch.device, world: World
) -> Taught:
    """Every rank must call it. Where not all images may be scored, the unlabelled ones come first."""
    settings, train = config.distill, data.train
    most = sys.maxsize if isinstance(settings.once, bool) else settings.once
    source = teacher.opened(config, data, device)
    folder = folders.existing(config.output_dir) if world.leads else None
    store = world.gather(folder / folders.TEACHER_FOLDER if folder else None)[0]
    network = FrozenNetwork(
        source.classifier, config, policy, world, store, "both" if config.matches_features else "outputs"
    )
    count, with_features, features = len(source.classifier.classes), list[Tensor](), list[Tensor]()

    def scores_of(images: Images, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """The rows that could be read, and the teacher's scores for them."""
        if source.ranges and isinstance(images, FileImages):
            images = copy.copy(images)
            images.reading = images.reading._replace(intensity_range=source.ranges[1])
        rows, outputs = network.features(images, rows, "The teacher scores")
        features.append(outputs[:, count:])
        outputs = outputs[:, :count] if source.columns is None else outputs[:, source.columns]
        scores = outputs if source.outputs_probabilities else probabilities(outputs, config).float()
        return torch.from_numpy(rows), scores

    labels = train.labels
    targets = (labels if labels.dim() > 1 else F.one_hot(labels, len(data.classes))).to(
        torch.float32, copy=True
    )
    further = _unlabelled(config, data, most)
    added = len(further) if further else 0
    labelled = sampling_order(train, config.seed)[
        : most - added if settings.weight or config.matches_features else 0
    ]
    if len(labelled):
        rows, scores = scores_of(train, labelled)
        targets[rows] = targets[rows].lerp(scores, settings.weight)
        with_features.append(rows)
    if further:
        assert isinstance(train, FileImages)
        rows, scores = scores_of(further, np.arange(added))
        with_features.append(len(train) + torch.arange(len(rows)))
        answers = scores >= THRESHOLD if labels.dim() > 1 else scores.argmax(1)
        train = unlabelled.joined(train, further.subset(rows), answers.to(labels.dtype))
        targets = torch.cat([targets, scores])
    log.info(f"The teacher scored {len(labelled)} of {len(labels)} labelled images, and {added} unlabelled.")
    if not config.matches_features:
        return Taught(train, targets, None)
    return Taught(
        train, targets, feature_match.standardised(torch.cat(with_features), torch.cat(features), len(train))
    )


def _unlabelled(config: TrainConfig, data: Dataset, most: int) -> FileImages | None:
    if config.distill.unlabelled is None:
        return None
    assert isinstance(data.train, FileImages) and isinstance(data.val, FileImages)
    paths, scored = unlabelled.paths_in(config.distill.unlabelled, "distill.unlabelled"), {"val": data.val}
    try:
        test = config.data.build_split(data.classes, "test")
    except NoClassFoldersError:  # Such images cannot be scored, so they are no test set.
        test = None
    except UserError as error:
        raise UserError(
            f"{error}\nThe test images are needed, to keep them out of the unlabelled ones."
        ) from None
    if isinstance(test, FileImages):
        test.reading, scored["test"] = data.train.reading, test
    return unlabelled.usable(paths, min(most, len(paths)), config.seed, data.train, scored)
