"""The model, loss and batches that a diagnosis works on."""

import copy
import itertools
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from trainer import amp
from trainer.compat.torch_private import unseen_by_modes
from trainer.config.train import TrainConfig
from trainer.data.loading.batches import TrainingOrder, load_batches, sampling_shares, without_unreadable
from trainer.engine import build, classifier
from trainer.models.factory import frozen_norms, logits_of
from trainer.optim.masters import LOW_DTYPES, copy_with
from trainer.runs import run_data
from trainer.runs.checkpoint import Checkpoint
from trainer.runtime import device as hardware
from trainer.runtime.errors import UserError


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


def prepare(
    config: TrainConfig, run: Checkpoint | None, target: str | None, count: int, device: torch.device
) -> Subject:
    """Fresh weights or a checkpoint's, with training's first batches or those that the checkpoint holds."""
    hardware.seed(config.seed, device)
    replayed = run.tensors.get("batch") if run else None
    data = None if replayed else run_data.for_training(config.data, run)[0]
    if run:
        if data and (len(data.classes), data.channels) != (len(run.classes), run.preprocessing.channels):
            raise UserError(f"data: it has other classes or channels than {run.path}.")
        run.preprocessing = classifier.preprocessing_for(config.data, run.preprocessing)
    parts = build.build_parts(config, data, device, run, target)
    student = parts.student

    seconds = None
    if data:
        loop, shares = config.train, sampling_shares(config.data, data.train)
        order = TrainingOrder(len(data.train), loop.batch_size, 1, loop.drop_last, config.seed, shares=shares)
        pipeline = parts.pipeline()
        started = time.perf_counter()
        loaded = load_batches(data.train, pipeline, order.requests(0, count), 0, device, strict=False)
        batches = [
            (batch.pixels, batch.labels, batch.request.seed) for batch in map(without_unreadable, loaded)
        ]
        seconds = (time.perf_counter() - started) / count
    elif replayed:
        indices = itertools.takewhile(lambda index: f"{index}/seed" in replayed, itertools.count())
        batches = [
            (replayed[f"{i}/pixels"], replayed[f"{i}/labels"], int(replayed[f"{i}/seed"])) for i in indices
        ]

    samples = []
    for pixels, labels, seed in batches:
        samples.append(Sample(*parts.augment(student.normalize(pixels), labels.to(device), seed), seed))
    student.model.train()
    for module in frozen_norms(student.model) if config.model.freeze else []:
        module.eval()
    return Subject(
        student.model, parts.loss, samples, seconds, run.path if run and not run.state.get("fresh") else None
    )
