"""The model, loss and batches that a diagnosis works on."""

import copy
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from trainer import amp
from trainer.compat.torch_private import unseen_by_modes
from trainer.models.factory import logits_of
from trainer.optim.masters import LOW_DTYPES, copy_with
from trainer.runtime import device as hardware


class Sample(NamedTuple):
    """A batch as the model receives it, and the seed of its dropout."""

    images: Tensor
    labels: Tensor
    seed: int
    backward: bool = True  # Without it, a batch takes a fraction of the memory.


@dataclass
class Subject:
    """`model` is plain fp32 in training mode, and is only ever copied."""

    model: nn.Module
    loss: nn.Module
    samples: Sequence[Sample]
    load_seconds: float | None  # for one batch, in one process
    checkpoint: Path | None = None  # where its weights are from, unless they are fresh
    frugal: bool = False  # It keeps no gradients and no spare weights, so underflow is not seen.
    as_trained: bool = False  # with its own random numbers, dropout included

    @property
    def device(self) -> torch.device:
        return self.samples[0].images.device

    def under(self, policy: amp.Policy) -> nn.Module:
        if not self.frugal:
            return amp.decorate(copy.deepcopy(self.model), policy)
        model = amp.decorate(copy_with(self.model, self.model.state_dict()), policy)
        for param in model.parameters():
            if param.dtype not in LOW_DTYPES:  # It is still shared, and a forward pass may write to it.
                param.data = param.data.clone()
        return model

    def forward(self, model: nn.Module, policy: amp.Policy, sample: Sample) -> Tensor:
        random.seed(sample.seed)
        np.random.seed(sample.seed % 2**32)
        hardware.seed(sample.seed, self.device)
        logits = logits_of(model(sample.images))
        # A loss may keep running figures, and every trial must start from the same ones.
        with unseen_by_modes():
            loss = copy.deepcopy(self.loss) if self.loss.state_dict() else self.loss
        with amp.auto_cast(policy):
            return loss(logits, sample.labels)
