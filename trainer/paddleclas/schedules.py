"""Converts Optimizer.lr."""

import math
from itertools import pairwise

from trainer.config.schema import NonNegative, Positive
from trainer.paddleclas.draft import Draft
from trainer.paddleclas.ledger import Section
from trainer.paddleclas.source import literal

_EPOCHS_BETWEEN_DROPS = 30


def convert_schedule(section: Section, draft: Draft) -> None:
    name = section.get("name", str, "Constant")
    if name == "Piecewise":
        lr = _piecewise(section, draft)
    else:
        lr = section.need("learning_rate", NonNegative, 1.0)
    match name:
        case "Piecewise":
            pass
        case "Cosine":
            draft.set("schedule", min_lr=_floor(section, "eta_min", lr))
        case "Linear":
            draft.choose("schedule", "linear")
            draft.set("schedule", min_lr=_floor(section, "end_lr", lr))
            draft.set("schedule", power=section.get("power", Positive, 1))
            section.no_effect("cycle", "the decay ends with the run")
        case "Step":
            draft.choose("schedule", "step")
            draft.set("schedule", step_epochs=section.need("step_size", Positive, 1))
            draft.set("schedule", gamma=section.get("gamma", Positive, 0.1))
        case "MultiStepDecay":
            draft.choose("schedule", "piecewise")
            draft.set("schedule", milestones=section.need("milestones", tuple[Positive, ...], ()))
            draft.set("schedule", gamma=section.get("gamma", Positive, 0.1))
        case "Constant" | "ConstLR":
            draft.choose("schedule", "constant")
        case _:
            section.refuse(None, f"the schedule {name} has no counterpart", cause=f"the schedule {name}")
            return
    draft.set("optimizer", lr=lr)
    _warm_up(section, name, draft)
    if section.get("last_epoch", int, -1) != -1:
        section.refuse("last_epoch", "a schedule starts at its beginning; resume=RUN continues a run")
    section.no_effect("verbose", "the log always shows the rate")
    for key in ("epochs", "step_each_epoch"):
        section.no_effect(key, "PaddleClas too takes it from the run")


def _floor(section: Section, key: str, lr: float) -> float:
    floor = section.get(key, NonNegative, 0.0)
    if floor > lr:
        section.refuse_value(key, f"{floor:g} is above the learning rate, {lr:g}. Lower it")
    return floor


def _warm_up(section: Section, name: str, draft: Draft) -> None:
    if name == "Constant":  # This is also the name of a schedule that gives none.
        note = "PaddleClas too ignores it for a constant rate, unless the name is ConstLR"
        for key in ("warmup_epoch", "warmup_start_lr", "by_epoch"):
            section.no_effect(key, note)
        return
    epochs, by_epoch = section.get("warmup_epoch", NonNegative, 0), section.get("by_epoch", bool, False)
    draft.set("schedule", warmup_epochs=literal(epochs), by_epoch=by_epoch)
    if not epochs:
        section.no_effect("warmup_start_lr", "there is no warm-up")
        return
    draft.set("schedule", warmup_start_lr=section.get("warmup_start_lr", NonNegative, 0))
    if epochs >= draft.get("train", "epochs"):
        section.approximate("warmup_epoch", "a warm-up that would fill the run is cut to a tenth of it")
    elif name == "Linear" and by_epoch:
        note = "the warm-up lasts warmup_epoch epochs; PaddleClas multiplies that by the steps in an epoch"
        section.approximate("by_epoch", note)


def _piecewise(section: Section, draft: Draft) -> float:
    """Write a piecewise schedule, and return its first learning rate."""
    draft.choose("schedule", "piecewise")
    milestones = section.need("decay_epochs", tuple[Positive, ...], None)
    values = section.need("values", tuple[NonNegative, ...], None)
    lr = section.get("learning_rate", NonNegative)
    if milestones is None or values is None:
        return 1.0
    if len(values) != len(milestones) + 1 or not values[0]:
        note = f"expected {len(milestones) + 1} rates, one more than decay_epochs, with the first above 0"
        section.refuse_value("values", note)
        return 1.0
    factors = [float(f"{value / values[0]:.15g}") for value in values[1:]]
    if lr:
        epochs = draft.get("train", "epochs")
        drops = range(_EPOCHS_BETWEEN_DROPS, epochs, _EPOCHS_BETWEEN_DROPS)
        rule = f"PaddleClas 2.6 then divides it by 10 every {_EPOCHS_BETWEEN_DROPS} epochs"
        if not math.isclose(lr, values[0]):
            note = f"{rule} and ignores decay_epochs and values. So does this config"
            section.notice("learning_rate", note)
            draft.set("schedule", milestones=list(drops[:1000]) or [_EPOCHS_BETWEEN_DROPS])
            return lr
        reached = [milestone for milestone in milestones if milestone < epochs]
        if reached != list(drops[: len(reached) + 1]) or not _is_geometric(factors[: len(reached)], 0.1):
            section.approximate("learning_rate", f"{rule}. This config follows decay_epochs and values")
    draft.set("schedule", milestones=literal(milestones))
    if factors and factors[0] and _is_geometric(factors, factors[0]):
        draft.set("schedule", gamma=factors[0])
    elif factors:
        draft.set("schedule", factors=factors)
    return values[0]


def _is_geometric(factors: list[float], gamma: float) -> bool:
    return all(math.isclose(now, gamma * then, rel_tol=1e-13) for then, now in pairwise([1.0, *factors]))
