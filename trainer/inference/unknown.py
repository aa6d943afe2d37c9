"""`unknown=true`: finds what a run's own images look like to its model, and keeps that beside the run."""

import contextlib
import itertools
import logging

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from trainer import amp
from trainer.data.sources import ArrayImages, Images, sample_of
from trainer.distributed.world import ALONE
from trainer.features.frozen import FrozenNetwork, sampling_order
from trainer.features.novelty import FALSE_ALARMS, Reference
from trainer.models.classifier import Classifier
from trainer.runs.opening import SavedRun
from trainer.runtime import tf32
from trainer.runtime.errors import UserError
from trainer.runtime.files import replacing

log = logging.getLogger(__name__)

_KNOWN = 2000  # training images that are compared with, or more if there are many classes
_KNOWN_PER_CLASS = 10
HELD_OUT = 500  # validation images that set the threshold


def reference_of(run: SavedRun, classifier: Classifier) -> Reference:
    """`classifier` is the run's, in fp32. The images are needed only the first time."""
    file = run.saved.folder / f"known-{run.saved.identity}.safetensors"
    with contextlib.suppress(OSError, safetensors.SafetensorError):
        return Reference(**safetensors.torch.load(file.read_bytes()))
    classifier.features(classifier.blank_pixels())  # A model without features is refused before any work.
    run.require_trusted(run.config.data.eval_transforms)
    try:
        data = run.dataset()
    except UserError as error:
        raise UserError(
            f"{error}\nunknown: the first time, this needs the run's training and validation images. If they "
            "have moved, run export with unknown=true data.root=FOLDER."
        ) from None
    network = FrozenNetwork(classifier, run.config, amp.Policy(level="O0"), ALONE, None)

    def features(images: Images, rows: np.ndarray, title: str) -> Tensor:
        with tf32.only_if(bool(run.config.train.tf32), classifier.device):
            return network.features(images, rows, title)[1]

    rows = sampling_order(data.train, run.config.seed)[: max(_KNOWN, _KNOWN_PER_CLASS * len(run.classes))]
    held_out = features(data.val, np.array(sample_of(len(data.val), HELD_OUT)), "Setting the threshold")
    known, blanks = features(data.train, rows, "Learning what is known"), _blank_pictures(classifier)
    reference = Reference.of(known, features(blanks, np.arange(len(blanks)), "Learning blanks"), held_out)
    if (share := 1 / (len(held_out) + 1)) > FALSE_ALARMS:
        log.warning(
            f"unknown: {len(held_out)} validation images are too few for {FALSE_ALARMS:.0%} false alarms. "
            f"Expect about {share:.0%}."
        )
    with contextlib.suppress(UserError), replacing(file, cached=True) as scratch:  # The run may be read-only.
        scratch.write_bytes(safetensors.torch.save(reference._asdict()))
    return reference


def _blank_pictures(classifier: Classifier) -> ArrayImages:
    """Many greys, and a few colours."""
    wanted = classifier.preprocessing
    fills: list[tuple[int, ...]] = [(level,) * 3 for level in range(0, 256, 17)]
    fills += itertools.product((0, 128, 255), repeat=3) if wanted.channels == 3 else ()
    pixels = torch.tensor(fills, dtype=torch.uint8)[:, : wanted.channels, None, None]
    return ArrayImages(pixels.repeat(1, 1, *wanted.size), torch.zeros(len(fills), dtype=torch.long))


def verdicts(reference: Reference, features: Tensor) -> list[tuple[float, bool]]:
    """Each image's novelty, and whether it is unknown."""
    novelty = reference.novelty(features)
    return list(zip(novelty.tolist(), torch.gt(novelty, reference.threshold).tolist(), strict=True))
