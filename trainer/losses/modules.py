"""The losses as modules that take a classifier's output and its labels."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trainer.compat.torch_private import unseen_by_modes
from trainer.losses import functional


def _per_class(values: Sequence[float] | None) -> Tensor | None:
    return None if values is None else torch.tensor(values, dtype=torch.float32)


def _binary_targets(output: Tensor, target: Tensor, smoothing: float) -> Tensor:
    classes = output.shape[-1]
    if target.dim() < output.dim():
        target = target[..., None] == torch.arange(classes, device=target.device)
    return target.float() * (1 - smoothing) + smoothing / classes if smoothing else target


class CrossEntropy(nn.Module):
    """Softmax cross-entropy on class indices or class probabilities."""

    class_weights: Tensor | None
    # In training, if a batch is only a part of a step: the mean class weight of the whole step's labels.
    mean_weight: Tensor | None = None

    def __init__(
        self,
        label_smoothing: float = 0.0,
        class_weights: Sequence[float] | None = None,
        ignore_index: int = -100,
    ) -> None:
        super().__init__()
        self.label_smoothing = label_smoothing
        self.ignore_index = ignore_index
        self.register_buffer("class_weights", _per_class(class_weights), persistent=False)

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        shared = self.mean_weight if self.training and not target.is_floating_point() else None
        loss = functional.cross_entropy(
            logits,
            target,
            self.class_weights,
            ignore_index=self.ignore_index,
            reduction="mean" if shared is None else "sum",
            label_smoothing=self.label_smoothing,
        )
        if shared is None:
            return loss
        with unseen_by_modes():
            return loss / (shared * len(target))


class BinaryCrossEntropy(nn.Module):
    """One binary decision per class, on logits or on probabilities. Class indices become one-hot rows.

    Smoothing moves a target y to (1 - e) y + e / classes. `sum_classes` adds the classes' losses
    instead of averaging them. With `positive_shares`, the share r of images that have each class,
    a positive label weighs exp(1 - r) and a negative one exp(r).
    """

    class_weights: Tensor | None
    pos_weight: Tensor | None
    positive_shares: Tensor | None

    def __init__(
        self,
        logits: bool = True,
        label_smoothing: float = 0.0,
        class_weights: Sequence[float] | None = None,
        pos_weight: Sequence[float] | None = None,
        sum_classes: bool = False,
        positive_shares: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        if pos_weight is not None and not logits:
            raise ValueError("pos_weight needs logits=True.")
        self.logits = logits
        self.label_smoothing = label_smoothing
        self.sum_classes = sum_classes
        self.register_buffer("class_weights", _per_class(class_weights), persistent=False)
        self.register_buffer("pos_weight", _per_class(pos_weight), persistent=False)
        self.register_buffer("positive_shares", _per_class(positive_shares), persistent=False)

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        classes, weight = output.shape[-1], self.class_weights
        # Preparing targets and scaling the result are part of the loss, so no policy may round them.
        with unseen_by_modes():
            target = _binary_targets(output, target, self.label_smoothing)
            if (shares := self.positive_shares) is not None:
                rarity = torch.where(target > 0.5, 1 - shares, shares).exp()
                weight = rarity if weight is None else rarity * weight
        if self.logits:
            loss = functional.binary_cross_entropy_with_logits(
                output, target, weight, pos_weight=self.pos_weight
            )
        else:
            loss = functional.binary_cross_entropy(output, target, weight)
        with unseen_by_modes():
            return loss * classes if self.sum_classes else loss


class Asymmetric(nn.Module):
    """BCE on logits that discounts easy negatives more than easy positives (arXiv:2009.14119).

    A negative's score is first lowered by `margin`. The discount is a constant to the gradient.
    """

    class_weights: Tensor | None

    def __init__(
        self,
        gamma_pos: float = 1.0,
        gamma_neg: float = 4.0,
        margin: float = 0.05,
        label_smoothing: float = 0.0,
        class_weights: Sequence[float] | None = None,
        sum_classes: bool = False,
    ) -> None:
        super().__init__()
        self.gamma_pos, self.gamma_neg, self.margin = gamma_pos, gamma_neg, margin
        self.label_smoothing, self.sum_classes = label_smoothing, sum_classes
        self.register_buffer("class_weights", _per_class(class_weights), persistent=False)

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        with unseen_by_modes():
            x, y = logits.float(), _binary_targets(logits, target, self.label_smoothing).float()
            log_positive, log_negative = nn.functional.logsigmoid(x), nn.functional.logsigmoid(-x)
            if self.margin:
                log_negative = (log_negative.exp() + self.margin).clamp(max=1).log()
            positive, negative = (
                -log_score * (-log_score.detach().expm1()) ** gamma
                for log_score, gamma in ((log_positive, self.gamma_pos), (log_negative, self.gamma_neg))
            )
            each = y * positive + (1 - y) * negative
            loss = (each if self.class_weights is None else each * self.class_weights).mean()
            return loss * x.shape[-1] if self.sum_classes else loss


class WeightedSum(nn.Module):
    """Several losses of the same output and labels, added in fp32."""

    def __init__(self, terms: Sequence[tuple[float, nn.Module]]) -> None:
        super().__init__()
        self.weights = [weight for weight, _ in terms]
        self.terms = nn.ModuleList(term for _, term in terms)

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        values = [term(output, target) for term in self.terms]
        with unseen_by_modes():
            weighted = [value * weight for value, weight in zip(values, self.weights, strict=True)]
            return sum(weighted[1:], weighted[0])


class Distillation(nn.Module):
    """The cross-entropy against a teacher's softened scores, times the temperature squared.

    It differs from their KL divergence by a constant, so it has the same gradient. With `independent`,
    each class is a binary decision of its own.
    """

    def __init__(self, temperature: float = 1.0, independent: bool = False) -> None:
        super().__init__()
        self.temperature, self.independent = temperature, independent

    def forward(self, logits: Tensor, teacher_logits: Tensor) -> Tensor:
        with unseen_by_modes():
            student = logits.float() / self.temperature
            teacher = teacher_logits.detach().float() / self.temperature
            if self.independent:
                loss = functional.binary_cross_entropy_with_logits(student, teacher.sigmoid())
            else:
                loss = functional.cross_entropy(student, teacher.softmax(1))
            return loss * self.temperature**2
