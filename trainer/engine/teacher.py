"""A frozen teacher whose scores the model in training learns from."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2.functional import rgb_to_grayscale

from trainer import amp, losses
from trainer.config.data import DataConfig
from trainer.config.model import Distill
from trainer.config.patterns import matching, select
from trainer.config.registry import Target, within
from trainer.config.train import TrainConfig
from trainer.config.transforms import Transform
from trainer.config.trust import Trust
from trainer.data.decoding.pixels import Range
from trainer.data.images import reading_of
from trainer.data.reading import require_seen_alike
from trainer.data.sources import Dataset
from trainer.engine import inheriting, starting
from trainer.models.cards import Card
from trainer.models.classifier import Classifier, match_classes
from trainer.models.factory import logits_of
from trainer.runs.opening import SavedRun, open_run
from trainer.runtime.errors import UserError, first_few


class Source(NamedTuple):
    """A teacher in fp32, and how it differs from its student."""

    classifier: Classifier
    columns: list[int | None] | None  # where it has each of the student's classes, if in another order
    ranges: tuple[Range, Range] | None  # of intensities: the student's, and its own
    outputs_probabilities: bool


def opened(config: TrainConfig, data: Dataset, device: torch.device) -> Source:
    settings = config.distill
    config.check_for_training()  # A user's own loss has only now said whether it reads probabilities.
    card, run = _source(settings)
    outputs_probabilities = bool(run and run.config.outputs_probabilities)
    if outputs_probabilities and not settings.scores_once:
        raise UserError(f"distill: {card.origin} outputs probabilities, but a teacher needs logits.")
    _require_own_steps(card, config.data)
    require_seen_alike(data.train, reading_of(config.data), card.reading, card.origin)
    if settings.model:
        classifier = starting.teacher(config, settings.model, card, data, device)
    else:
        assert run
        _require_classes(run, data.classes)
        classifier = run.classifier(device)
    classifier.model.eval().requires_grad_(False)
    columns = None if classifier.classes == data.classes else match_classes(classifier.classes, data.classes)
    ranges = _both_ranges(config.data.intensity_range, card.reading.intensity_range)
    return Source(classifier, columns, ranges, outputs_probabilities)


class Teacher:
    """It runs in each step, on the student's images."""

    def __init__(self, config: TrainConfig, data: Dataset, student: Classifier, policy: amp.Policy) -> None:
        settings = config.distill
        self.classifier, columns, self._ranges, _ = opened(config, data, student.device)
        self._columns = None if columns is None else torch.tensor(columns, device=student.device)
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
        own, wanted = self.classifier.normalize, self.classifier.preprocessing
        pixels, size = images * self.student.std + self.student.mean, wanted.size
        if self._ranges:
            (black, white), (own_black, own_white) = self._ranges
            values = black + pixels * (white - black)
            pixels = ((values - own_black) / (own_white - own_black)).clamp(0, 1)
        if pixels.shape[1] > wanted.channels:
            pixels = rgb_to_grayscale(pixels)
        images = (pixels - own.mean) / own.std  # A grey image becomes three channels here, if need be.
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


def _source(settings: Distill) -> tuple[Card, SavedRun | None]:
    """The card of the teacher's weights, and their run if they have one."""
    if settings.model:
        path = inheriting.run_named_by(settings.model)
        run = open_run(path, "distill.model.pretrained", sections=()) if path else None
        return inheriting.card_of(settings.model, "distill.model"), run
    trust = Trust(factory=settings.target, factory_key="distill.target")
    run = open_run(str(settings.checkpoint), "distill.checkpoint", trust)
    return inheriting.card_of_run(run), run


def _require_classes(run: SavedRun, classes: list[str]) -> None:
    if None in match_classes(run.classes, classes):
        theirs, ours = (first_few(list(map(repr, names))) for names in (run.classes, classes))
        raise UserError(
            f"distill.checkpoint: {run.path} was trained on other classes. It knows {theirs}, and the data "
            f"has {ours}."
        )


def _require_own_steps(card: Card, data: DataConfig) -> None:
    """A step of the user's own that all the teacher's images passed must also be one of the student's."""

    def targets(steps: Sequence[Transform] | None) -> set[str]:
        return {step._target_ for step in within(steps, Target)}

    always = targets(card.train_transforms) & targets(card.eval_transforms)
    if lacking := sorted(always - targets(data.train_transforms)):
        raise UserError(
            f"data.train_transforms: the teacher {card.origin} has only seen images that passed through "
            f"{lacking[0]}, and it is shown the student's. Add that step here and to data.eval_transforms."
        )


def _both_ranges(student: Range | None, teacher: Range | None) -> tuple[Range, Range] | None:
    """The two ranges of intensities, if the models read deep images differently."""
    return (student, teacher) if student and teacher and student != teacher else None
