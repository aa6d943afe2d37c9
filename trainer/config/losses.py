"""The `loss` section."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from trainer.config.registry import Part, Target
from trainer.config.schema import BelowOne, Fraction, NonNegative, Positive, to_plain
from trainer.runtime.errors import UserError, suggest

if TYPE_CHECKING:
    from torch import Tensor, nn

# What turns a model's output into scores. With none, the model gives probabilities itself.
Activation = Literal["softmax", "sigmoid", "none"]


@dataclass(frozen=True, kw_only=True)
class LossConfig(Part):
    name: str

    def activation_for(self, multilabel: bool) -> Activation:
        return "sigmoid" if multilabel else "softmax"

    @property
    def needs_labels(self) -> bool:
        """Whether `build` needs the labels of the whole split."""
        return False

    def for_classes(self, classes: list[str], counts: Callable[[], list[int]]) -> LossConfig:
        """This config with `class_weights` as a number for each class. `counts` gives the classes' sizes."""
        return self

    def settled(self, built: list[Any], multilabel: bool) -> LossConfig:
        """This config with the activation of its `built` terms, so that inference need not build them."""
        return self


@dataclass(frozen=True, kw_only=True)
class LossTerm(LossConfig):
    weight: Positive = 1.0

    @property
    def balances_classes(self) -> bool:
        return False

    def build(self, classes: int, labels: Tensor | None) -> nn.Module:
        """A module of (outputs, targets) that gives the batch's mean."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class _BuiltIn(LossTerm):
    label_smoothing: Fraction = 0.0
    class_weights: Literal["balanced"] | dict[str, NonNegative] | tuple[NonNegative, ...] | None = None

    @property
    def balances_classes(self) -> bool:
        return self.class_weights == "balanced"

    def for_classes(self, classes: list[str], counts: Callable[[], list[int]]) -> LossConfig:
        weights = self.class_weights
        if weights == "balanced":  # the formula of scikit-learn
            numbers = counts()
            mean = sum(numbers) / max(1, sum(map(bool, numbers)))
            weights = tuple(mean / number if number else 1.0 for number in numbers)
        elif isinstance(weights, dict):
            if unknown := [name for name in weights if name not in classes]:
                way_out = suggest(unknown[0], classes) or f" The classes begin with {classes[:10]}."
                raise UserError(f"loss.class_weights: there is no class {unknown[0]!r}.{way_out}")
            weights = tuple(weights.get(name, 1.0) for name in classes)
        return dataclasses.replace(self, class_weights=weights)

    def activation_for(self, multilabel: bool) -> Activation:
        return "sigmoid"

    def _settings(self, classes: int) -> dict[str, Any]:
        settings = {key: value for key, value in to_plain(self).items() if key not in ("name", "weight")}
        for key in ("class_weights", "pos_weight"):
            if settings.get(key) is not None and len(settings[key]) != classes:
                raise UserError(f"loss.{key}: got {len(settings[key])} values for {classes} classes.")
        return settings


@dataclass(frozen=True, kw_only=True)
class CrossEntropyLoss(_BuiltIn):
    name: Literal["cross_entropy"] = "cross_entropy"

    def activation_for(self, multilabel: bool) -> Activation:
        return "softmax"

    def build(self, classes: int, labels: Tensor | None) -> nn.Module:
        from trainer.losses import CrossEntropy

        return CrossEntropy(**self._settings(classes))


@dataclass(frozen=True, kw_only=True)
class BceLoss(_BuiltIn):
    name: Literal["bce"] = "bce"
    sum_classes: bool = False
    pos_weight: tuple[NonNegative, ...] | None = None
    weight_by_rarity: bool = False

    @property
    def needs_labels(self) -> bool:
        return self.weight_by_rarity

    def build(self, classes: int, labels: Tensor | None) -> nn.Module:
        from trainer.losses import BinaryCrossEntropy

        settings = self._settings(classes)
        if settings.pop("weight_by_rarity"):
            settings["positive_shares"] = _positive_shares(labels, classes)
        return BinaryCrossEntropy(**settings)


def _positive_shares(labels: Tensor | None, classes: int) -> list[float]:
    if labels is None:
        return [0.5] * classes
    counts = labels.bincount(minlength=classes) if labels.dim() == 1 else labels.sum(0)
    return (counts / len(labels)).tolist()


@dataclass(frozen=True, kw_only=True)
class BceProbabilityLoss(_BuiltIn):
    name: Literal["bce_probability"] = "bce_probability"
    sum_classes: bool = False

    def activation_for(self, multilabel: bool) -> Activation:
        return "none"

    def build(self, classes: int, labels: Tensor | None) -> nn.Module:
        from trainer.losses import BinaryCrossEntropy

        return BinaryCrossEntropy(logits=False, **self._settings(classes))


@dataclass(frozen=True, kw_only=True)
class AsymmetricLoss(_BuiltIn):
    name: Literal["asymmetric"] = "asymmetric"
    sum_classes: bool = False
    gamma_pos: NonNegative = 1.0
    gamma_neg: NonNegative = 4.0
    margin: BelowOne = 0.05

    def build(self, classes: int, labels: Tensor | None) -> nn.Module:
        from trainer.losses import Asymmetric

        return Asymmetric(**self._settings(classes))


@dataclass(frozen=True, kw_only=True)
class CustomLoss(Target, LossTerm):
    name: Literal["custom"] = "custom"
    activation: Activation | None = None
    section = "loss"

    def activation_for(self, multilabel: bool) -> Activation:
        return self.activation or super().activation_for(multilabel)

    def check_target(self) -> None:
        self.code.require_arguments(0, self.arguments(num_classes=2))

    def build(self, classes: int, labels: Tensor | None) -> nn.Module:
        from trainer.losses.custom import UserLoss

        return UserLoss(self.code(**self.arguments(num_classes=classes)), self.code)

    def settled(self, built: list[Any], multilabel: bool) -> LossConfig:
        activation = self.activation or built[0].activation or self.activation_for(multilabel)
        return dataclasses.replace(self, activation=activation)


@dataclass(frozen=True, kw_only=True)
class LossSum(LossConfig):
    name: Literal["sum"] = "sum"
    terms: tuple[LossTerm, ...]

    def __post_init__(self) -> None:
        if not self.terms:
            raise UserError("loss.terms: give at least one loss, such as [{name: cross_entropy}].")
        if len({term.activation_for(False) == "none" for term in self.terms}) > 1:
            raise UserError("loss.terms: bce_probability reads probabilities, and the other losses logits.")

    def activation_for(self, multilabel: bool) -> Activation:
        activations = [term.activation_for(multilabel) for term in self.terms]
        return "softmax" if "softmax" in activations else activations[0]

    @property
    def needs_labels(self) -> bool:
        return any(term.needs_labels for term in self.terms)

    def for_classes(self, classes: list[str], counts: Callable[[], list[int]]) -> LossConfig:
        terms: Any = tuple(term.for_classes(classes, counts) for term in self.terms)
        return LossSum(terms=terms)

    def settled(self, built: list[Any], multilabel: bool) -> LossConfig:
        pairs = zip(self.terms, built, strict=True)
        terms: Any = tuple(term.settled([module], multilabel) for term, module in pairs)
        return LossSum(terms=terms)


def loss_terms(loss: Any) -> tuple[LossTerm, ...]:
    return loss.terms if isinstance(loss, LossSum) else (loss,)
