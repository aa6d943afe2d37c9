"""`check_data labels=true`: takes every split through a pretrained network, and finds doubtful labels."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from trainer.config.train import TrainConfig
from trainer.data import identity
from trainer.data.checking.inspection import Inspection, Place
from trainer.data.sources import Dataset, FileImages, Images
from trainer.distributed.world import ALONE
from trainer.engine import build, starting
from trainer.features import suspects
from trainer.features.frozen import FrozenNetwork
from trainer.models.classifier import Classifier
from trainer.models.pretrained import NotFetchedError
from trainer.plans.candidates import Candidate
from trainer.plans.shapes import USUAL_SIDE, Shapes
from trainer.reporting.label_doubts import LabelDoubts
from trainer.reporting.logs import silenced
from trainer.runtime import device as hardware
from trainer.runtime import storage
from trainer.runtime.errors import UserError

log = logging.getLogger(__name__)


def checked(
    config: TrainConfig, models: Sequence[str], data: Dataset, splits: Mapping[str, Images], seen: Inspection
) -> LabelDoubts:
    """`models` are timm's names, of which the first that can be had is used."""
    files = [images for images in splits.values() if isinstance(images, FileImages)]
    identity.identify(files, data.classes, join_copies=True)
    with hardware.borrowed(hardware.find(config.device)) as device:
        build.tune_device(config, device)
        classifier, config = _network(config, models, data, device)
        log.info(f"Checking the labels with {config.model.title} at {classifier.preprocessing.size}.")
        # Features are kept by the files' contents, so that a check of corrected labels finds them.
        store = storage.private_cache("features") if files else None
        network = FrozenNetwork(classifier, config, build.make_policy(config.amp, device), ALONE, store)
        found = {
            split: network.features(images, _by_content(images), f"Looking at {split}")
            for split, images in splits.items()
        }
    places = [Place(split, row) for split, (rows, _) in found.items() for row in rows.tolist()]
    labels = torch.cat([splits[split].labels[rows] for split, (rows, _) in found.items()])
    groups = _groups(splits, places, seen)
    if len(np.unique(groups)) < 2:
        raise UserError("labels: all the images are in one group, so no others are left to judge them by.")
    features = torch.cat([each for _, each in found.values()])
    scores = suspects.out_of_fold(features, labels, groups, len(data.classes), config.seed)
    return LabelDoubts(config.model.title, places, groups, *suspects.doubts(scores, labels))


def _network(
    config: TrainConfig, models: Sequence[str], data: Dataset, device: torch.device
) -> tuple[Classifier, TrainConfig]:
    shapes = Shapes.of(data.train)
    side = USUAL_SIDE if shapes.side >= USUAL_SIDE else shapes.first_side
    for name in models:
        chosen = Candidate(name, side).config(config, shapes).with_train(fit_head=True)
        try:
            with silenced():
                return starting.student(chosen, data, device), chosen
        except NotFetchedError as error:
            log.warning(f"{name} is passed over: its weights cannot be had ({error.cause}).")
    example = f"\n  hf download timm/{models[0]}" if models else ""
    raise UserError(
        "label_models: labels=true needs the pretrained weights of one of these. On a machine with a "
        f"network, download them, and copy the cache of Hugging Face here.{example}"
    )


def _by_content(images: Images) -> np.ndarray:
    """An order that stays when files are renamed or relabelled."""
    if not isinstance(images, FileImages):
        return np.arange(len(images))
    return identity.marks_of(images)[:, identity.BYTES].argsort(kind="stable")


def _groups(splits: Mapping[str, Images], places: list[Place], seen: Inspection) -> np.ndarray:
    """An image's copies, and the rest of its group, would vouch for its label whatever that is."""
    marks, row_of = np.zeros((len(places), identity.GROUP + 2), np.uint64), {}
    for row, place in enumerate(places):
        row_of[place] = row
        if isinstance(images := splits[place.split], FileImages):
            marks[row, :-1] = identity.marks_of(images)[place.row]
    for number, copies in enumerate(seen.copies, 1):
        marks[[row_of[place] for place in copies if place in row_of], -1] = number
    return identity.linked(marks)
