"""`train.fit_head`: a new run's head starts as the best linear one for its frozen network."""

import logging
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from trainer import amp
from trainer.config.train import TrainConfig
from trainer.data.loading.unreadable import SkippedImages
from trainer.data.sources import FileImages, Images
from trainer.distributed.world import World
from trainer.features import ridge
from trainer.features.frozen import Chunk, FrozenNetwork, sampling_order
from trainer.models.classifier import Classifier
from trainer.runs import folders
from trainer.runtime.errors import UserError
from trainer.runtime.progress import progress_bar

log = logging.getLogger(__name__)


def fit(
    student: Classifier, skipped: SkippedImages, config: TrainConfig, policy: amp.Policy, world: World
) -> None:
    """Replaces the weights of the student's head. `skipped` has the training images."""
    require_a_linear_head(student, config)
    images, most = skipped.images, config.train.fit_head
    rows = sampling_order(images, config.seed)[: None if most is True else most]
    store = folders.search_in(config.output_dir)
    network, chunks = FrozenNetwork(student, config, policy, world, store), []
    with progress_bar(None, "Fitting the head", len(rows), shown=world.leads, unit="img") as bar:
        for chunk in network.chunks(images, rows):
            chunks.append(chunk)
            skipped.add(chunk.unreadable)
            skipped.check()
            bar.update(len(chunk.rows))
    head = on(chunks, images, len(student.classes), config, world)
    for tensor in student.head().values():
        tensor.copy_((head.bias if tensor.dim() == 1 else head.weight).reshape(tensor.shape))
    log.info(f"The head starts from a fit to the features of {len(rows)} training images.")


def on(
    chunks: Sequence[Chunk], images: Images, classes: int, config: TrainConfig, world: World
) -> ridge.Head:
    """The leader fits it, so that ranks on other processors get the same bits."""
    head = None
    if world.leads:
        rows, features = (
            np.concatenate([each.rows for each in chunks]),
            torch.cat([each.features for each in chunks]),
        )
        groups = images.groups[rows] if isinstance(images, FileImages) and images.groups is not None else None
        head = ridge.fit_head(
            features, images.labels[torch.from_numpy(rows)], groups, classes, config.monitor
        )
    return world.gather(head)[0]


@torch.no_grad()
def require_a_linear_head(student: Classifier, config: TrainConfig) -> None:
    student.model.eval()
    pixels = student.blank_pixels()
    pixels[0] = 255
    logits, features = student.features(pixels)
    tensors = sorted(student.head().values(), key=torch.Tensor.dim)
    if _shapes(tensors) == [1, features.shape[1]] and not config.outputs_probabilities:
        bias, weight = tensors
        # A GPU may compute either product in TF32.
        if torch.allclose(
            features @ weight.flatten(1).T + bias, logits, atol=0.01 * float(logits.abs().max())
        ):
            return
    raise UserError(
        f"train.fit_head: the scores of {config.model.title} do not come from one linear layer with a bias. "
        "Choose another model, or use experiment=finetune with train.fit_head=false."
    )


def _shapes(tensors: Iterable[torch.Tensor]) -> list[int]:
    """How many values each tensor has for one class."""
    return [tensor[0].numel() for tensor in tensors]
