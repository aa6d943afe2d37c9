"""The `loss`, `optimizer` and `schedule` sections."""

from dataclasses import dataclass
from typing import Literal

from trainer.config.schema import BelowOne, Fraction, Natural, NonNegative, Positive
from trainer.runtime.errors import UserError


@dataclass(frozen=True, kw_only=True)
class _LossTerm:
    name: str
    weight: Positive = 1.0
    label_smoothing: Fraction = 0.0
    class_weights: tuple[NonNegative, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class CrossEntropyLoss(_LossTerm):
    name: Literal["cross_entropy"] = "cross_entropy"


@dataclass(frozen=True, kw_only=True)
class BceLoss(_LossTerm):
    name: Literal["bce"] = "bce"
    sum_classes: bool = False
    pos_weight: tuple[NonNegative, ...] | None = None
    weight_by_rarity: bool = False


@dataclass(frozen=True, kw_only=True)
class BceProbabilityLoss(_LossTerm):
    name: Literal["bce_probability"] = "bce_probability"
    sum_classes: bool = False


@dataclass(frozen=True, kw_only=True)
class AsymmetricLoss(_LossTerm):
    name: Literal["asymmetric"] = "asymmetric"
    sum_classes: bool = False
    gamma_pos: NonNegative = 1.0
    gamma_neg: NonNegative = 4.0
    margin: BelowOne = 0.05


LossTerm = CrossEntropyLoss | BceLoss | BceProbabilityLoss | AsymmetricLoss


@dataclass(frozen=True, kw_only=True)
class LossSum:
    name: Literal["sum"] = "sum"
    terms: tuple[LossTerm, ...]

    def __post_init__(self) -> None:
        if not self.terms:
            raise UserError("loss.terms: give at least one loss, such as [{name: cross_entropy}].")
        if len({isinstance(term, BceProbabilityLoss) for term in self.terms}) > 1:
            raise UserError("loss.terms: bce_probability reads probabilities, and the other losses logits.")


LossConfig = LossTerm | LossSum


def loss_terms(loss: LossConfig) -> tuple[LossTerm, ...]:
    return loss.terms if isinstance(loss, LossSum) else (loss,)


@dataclass(frozen=True, kw_only=True)
class _Optimizer:
    name: str
    lr: NonNegative
    weight_decay: NonNegative = 0.0
    decay_norms_and_biases: bool = False
    no_decay: tuple[str, ...] = ()
    no_decay_if_present: tuple[str, ...] = ()
    lr_multipliers: tuple[tuple[str, NonNegative], ...] = ()
    clip_norm: Positive | None = None
    clip_tensor_norm: Positive | None = None


@dataclass(frozen=True, kw_only=True)
class AdamW(_Optimizer):
    name: Literal["adamw"] = "adamw"
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    eps: Positive = 1e-8


@dataclass(frozen=True, kw_only=True)
class Momentum(_Optimizer):
    name: Literal["momentum"] = "momentum"
    momentum: BelowOne = 0.9
    nesterov: bool = False


@dataclass(frozen=True, kw_only=True)
class RMSProp(_Optimizer):
    name: Literal["rmsprop"] = "rmsprop"
    rho: BelowOne = 0.9
    eps: Positive = 1e-3
    momentum: BelowOne = 0.9


OptimizerConfig = AdamW | Momentum | RMSProp


@dataclass(frozen=True, kw_only=True)
class _Schedule:
    name: str
    warmup_epochs: NonNegative = 0.0
    warmup_steps: Natural | None = None
    warmup_start_lr: NonNegative = 0.0
    by_epoch: bool = False


@dataclass(frozen=True, kw_only=True)
class Constant(_Schedule):
    name: Literal["constant"] = "constant"


@dataclass(frozen=True, kw_only=True)
class Cosine(_Schedule):
    name: Literal["cosine"] = "cosine"
    min_lr: NonNegative = 0.0


@dataclass(frozen=True, kw_only=True)
class Linear(_Schedule):
    name: Literal["linear"] = "linear"
    min_lr: NonNegative = 0.0
    power: Positive = 1.0


@dataclass(frozen=True, kw_only=True)
class Step(_Schedule):
    name: Literal["step"] = "step"
    step_epochs: Positive = 30.0
    gamma: Positive = 0.1


@dataclass(frozen=True, kw_only=True)
class Piecewise(_Schedule):
    name: Literal["piecewise"] = "piecewise"
    milestones: tuple[Positive, ...] = (30.0, 60.0, 90.0)
    gamma: Positive = 0.1
    factors: tuple[NonNegative, ...] | None = None

    def __post_init__(self) -> None:
        if list(self.milestones) != sorted(self.milestones):
            raise UserError(f"schedule.milestones: must rise, got {list(self.milestones)}.")
        if self.factors is not None and len(self.factors) != len(self.milestones):
            raise UserError(f"schedule.factors: give one for each of the {len(self.milestones)} milestones.")


ScheduleConfig = Constant | Cosine | Linear | Step | Piecewise
