"""One optimizer step. Nothing here waits for the device."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from trainer import amp, optim
from trainer.data.batches import Batch, Request
from trainer.data.device_stage import Augment
from trainer.distributed.replica import Replica
from trainer.engine.classifier import Classifier
from trainer.engine.profiling import untimed
from trainer.engine.teacher import Teacher
from trainer.models.factory import logits_of


@dataclass
class TrainingStep:
    classifier: Classifier
    replica: Replica
    frozen_norms: list[nn.Module]
    augment: Augment
    policy: amp.Policy
    loss: nn.Module
    teacher: Teacher | None
    optimizer: optim.MultiPrecisionOptimizer
    schedule: optim.Schedule
    scaler: amp.LossScaler
    ema: optim.EMA | None

    def __post_init__(self) -> None:
        self._forward = self._compute_loss
        self.phase: Callable[[str], AbstractContextManager[None]] = untimed

    def compile(self) -> None:
        # Inductor would otherwise drop each cast down and back up, and with it any overflow.
        self._forward = torch.compile(self._compute_loss, options={"emulate_precision_casts": True})

    def enter_training_mode(self) -> None:
        self.replica.model.train()
        for norm in self.frozen_norms:
            norm.eval()

    def __call__(self, index: int, batches: Iterator[Batch]) -> tuple[Tensor, int]:
        """Take step `index` with as many batches as it needs. Returns its loss and its count of images."""
        losses, count = [], 0
        while True:
            with self.phase("data"), _outside_statistics():
                if (batch := next(batches, None)) is None:
                    break
                labels = batch.labels.to(self.classifier.device, non_blocking=True)
                images, labels = self.augment(
                    self.classifier.normalize(batch.pixels), labels, batch.request.seed
                )
            losses.append(self._backward(images, labels, batch.request))
            count += len(batch.labels)
            if batch.request.ends_step:
                break
        with self.phase("optimizer"):
            self.schedule.apply(self.optimizer, index)
            with _outside_statistics():
                loss = torch.stack(losses).sum()
            loss = self.replica.update(self.optimizer, self.scaler, loss)
            self.scaler.update()
            if self.ema:
                self.ema.update(self.scaler.skipped)
        return loss, count

    def _backward(self, images: Tensor, labels: Tensor, request: Request) -> Tensor:
        with self.replica.batch(request.ends_step):
            with self.phase("forward"):
                loss = self._forward(images, labels)
            with _outside_statistics():
                loss = loss * request.weight
            with self.phase("backward"):
                self.scaler.scale(loss).backward()
        return loss.detach()

    def _compute_loss(self, images: Tensor, labels: Tensor) -> Tensor:
        logits = logits_of(self.replica.forward(images))
        with amp.auto_cast(self.policy):
            loss = self.loss(logits, labels)
        return self.teacher.blend(loss, logits, images) if self.teacher else loss


# Operator statistics describe the model, its loss and its optimizer, not our bookkeeping.
_outside_statistics = torch._C.DisableTorchFunction
