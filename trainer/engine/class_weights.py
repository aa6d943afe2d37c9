"""Makes a step's class-weighted cross-entropy the same however its images are divided into batches.

A weighted mean divides by the weights of its own images. Each batch must divide by those of the whole step.
"""

from collections.abc import Callable

import torch
from torch import nn

from trainer import losses
from trainer.data.loading.order import TrainingOrder
from trainer.data.sources import Images
from trainer.engine.build import terms_of
from trainer.runtime import device as hardware


def share_normalisers(loss: nn.Module, order: TrainingOrder, images: Images) -> Callable[[int], None] | None:
    """What to call with each step's index, if that is needed."""
    terms = [
        (term, term.class_weights)
        for term in terms_of(loss)
        if isinstance(term, losses.CrossEntropy) and term.class_weights is not None
    ]
    if not terms or order.accumulate == order.ranks == 1:
        return None
    on_host = [weights.cpu() for _, weights in terms]

    def before_step(index: int) -> None:
        labels = images.labels[torch.from_numpy(order.images_of(index))]
        for (term, weights), known in zip(terms, on_host, strict=True):
            term.mean_weight = hardware.upload(known[labels].mean(), weights.device)

    return before_step
