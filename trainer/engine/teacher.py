"""A frozen teacher whose scores the model in training learns from."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer import amp, losses
from trainer.config.model import Distill
from trainer.config.patterns import matching, select
from trainer.config.train import TrainConfig
from trainer.config.trust import Trust
from trainer.data.sources import Dataset
from trainer.engine import starting
from trainer.models.classifier import Classifier, match_classes
from trainer.models.factory import logits_of
from trainer.runs.opening import open_run
from trainer.runtime.errors import UserError


class Teacher:
    def __init__(self, config: TrainConfig, data: Dataset, student: Classifier, policy: amp.Policy) -> None:
        settings = config.distill
        config.check_for_training()  # A user's own loss has only now said whether it reads probabilities.
        if settings.model:
            self.classifier = starting.teacher(config, settings.model, data, student.device)
        else:
            self.classifier = _from_checkpoint(settings, data, student.device)
        self._columns = None  # where the teacher has each of the student's classes, if in another order
        if self.classifier.classes != data.classes:
            columns = match_classes(self.classifier.classes, data.classes)
            self._columns = torch.tensor(columns, device=student.device)
        self.classifier.model.eval().requires_grad_(False)
        self.follow(policy)
        self.student, self.weight = student.normalize, settings.weight
        self.loss = losses.Distillation(settings.temperature, independent=config.scores_are_independent)

    def own_policy(self, policy: amp.Policy) -> amp.Policy:
        """The student's policy, for the teacher's modules. `fp32_modules` apply where their names match."""
        names = [name for name, _ in self.classifier.model.named_modules()]
        select(names, policy.teacher_fp32_modules, "amp.teacher_fp32_modules")
        shared = matching(names, policy.fp32_modules)
        return dataclasses.replace(policy, fp32_modules=(*shared, *policy.teacher_fp32_modules))

    def follow(self, policy: amp.Policy) -> None:
        amp.decorate(self.classifier.model, self.own_policy(policy))

    def view(self, images: Tensor) -> Tensor:
        """The student's input, as the teacher was trained to see it."""
        own, size = self.classifier.normalize, self.classifier.preprocessing.size
        images = (images * self.student.std + self.student.mean - own.mean) / own.std
        if images.shape[2:] != size:
            images = F.interpolate(images, size, mode="bilinear", antialias=True)
        # `contiguous` would leave a one-channel batch the student's strides, which convolutions follow.
        return torch.empty(images.shape, device=images.device, memory_format=own.layout).copy_(images)

    def blend(self, label_loss: Tensor, logits: Tensor, images: Tensor) -> Tensor:
        """The loss on the labels, mixed with the loss on the teacher's scores for the same images."""
        with torch.no_grad():
            teacher_logits = logits_of(self.classifier.model(self.view(images)))
            if self._columns is not None:
                teacher_logits = teacher_logits[:, self._columns]
        return label_loss.lerp(self.loss(logits, teacher_logits), self.weight)


def _from_checkpoint(settings: Distill, data: Dataset, device: torch.device) -> Classifier:
    trust = Trust(factory=settings.target, factory_key="distill.target")
    run = open_run(str(settings.checkpoint), "distill.checkpoint", trust)
    if sorted(run.classes) != sorted(data.classes) or run.preprocessing.channels != data.channels:
        raise UserError(f"distill.checkpoint: {run.path} was trained on other classes or channels.")
    if run.config.outputs_probabilities:
        raise UserError(f"distill.checkpoint: {run.path} outputs probabilities, but a teacher needs logits.")
    return run.classifier(device)
