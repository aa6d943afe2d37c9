"""One optimizer step. Nothing here waits for the device."""

import random
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from trainer import amp, optim
from trainer import device as hardware
from trainer.data.batches import Batch
from trainer.data.device_stage import Augment
from trainer.engine.classifier import Classifier
from trainer.engine.teacher import Teacher
from trainer.models.factory import logits_of


@dataclass
class TrainingStep:
    classifier: Classifier
    frozen_norms: list[nn.Module]
    augment: Augment
    policy: amp.Policy
    loss: nn.Module
    teacher: Teacher | None
    optimizer: optim.MultiPrecisionOptimizer
    schedule: optim.Schedule
    scaler: amp.LossScaler
    ema: optim.EMA | None

    def enter_training_mode(self) -> None:
        self.classifier.model.train()
        for norm in self.frozen_norms:
            norm.eval()

    def __call__(self, index: int, batches: Iterator[Batch]) -> tuple[Tensor, int]:
        """Take step `index` with as many batches as it needs. Returns its loss and its count of images."""
        losses, images = [], 0
        for batch in batches:
            losses.append(self._backward(batch))
            images += len(batch.labels)
            if batch.request.ends_step:
                break
        self.schedule.apply(self.optimizer, index)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        if self.ema:
            self.ema.update(self.scaler.skipped)
        with _outside_statistics():
            return torch.stack(losses).sum(), images

    def _backward(self, batch: Batch) -> Tensor:
        with _outside_statistics():
            # Seeded by the batch, dropout and mixing repeat after a resume with no generator state to save.
            seed = batch.request.seeds[0] + 1
            random.seed(seed)
            hardware.seed(seed, self.classifier.device)
            labels = batch.labels.to(self.classifier.device, non_blocking=True)
            images, labels = self.augment(self.classifier.normalize(batch.pixels), labels)
        logits = logits_of(self.classifier.model(images))
        with amp.auto_cast(self.policy):
            loss = self.loss(logits, labels)
        if self.teacher:
            loss = self.teacher.blend(loss, logits, images)
        with _outside_statistics():
            loss = loss * batch.request.weight
        self.scaler.scale(loss).backward()
        return loss.detach()


# Operator statistics describe the model, its loss and its optimizer, not our bookkeeping.
_outside_statistics = torch._C.DisableTorchFunction
