"""Searches for a small change of policy that cures a fault and keeps the most work in 16 bits."""

import dataclasses
import re
from collections.abc import Iterator
from typing import NamedTuple

from trainer import amp
from trainer.config import op_names
from trainer.diagnosis.trace import LOSS, Op
from trainer.diagnosis.trial import Bench, Fault, Trial

_WHOLE_MODEL = "*"
HEADROOM = 2  # A cure must leave activations room to grow in training.
# The cause of a fault may lie this many ops before it, such as an epsilon that vanished before a division.
_OPS_BEFORE = 4


class Change(NamedTuple):
    key: str  # fp32_modules, custom_black_list or loss_scale
    value: str | float


def apply(policy: amp.Policy, changes: list[Change]) -> amp.Policy:
    for key, value in changes:
        if isinstance(value, float):
            enabled = policy.loss_scale.enabled if policy.scales_loss else True
            scale = dataclasses.replace(policy.loss_scale, init=value, enabled=enabled)
            policy = dataclasses.replace(policy, loss_scale=scale)
        elif key == "fp32_modules":
            policy = dataclasses.replace(policy, fp32_modules=(*policy.fp32_modules, value))
        else:
            listed = policy.custom_white_list
            white = tuple(name for name in listed if value not in op_names.resolve(name, key))
            black = (*policy.custom_black_list, value)
            policy = dataclasses.replace(policy, custom_white_list=white, custom_black_list=black)
    return policy


def as_overrides(before: amp.Policy, after: amp.Policy) -> list[str]:
    overrides = []
    for key in ("fp32_modules", "custom_black_list", "custom_white_list", "teacher_fp32_modules"):
        if (names := getattr(after, key)) != getattr(before, key):
            overrides.append(f"amp.{key}=[{','.join(map(_quoted, names))}]")
    if after.loss_scale.enabled != before.loss_scale.enabled:
        overrides.append("amp.loss_scale.enabled=true")
    if after.loss_scale.init != before.loss_scale.init:
        overrides.append(f"amp.loss_scale.init={after.loss_scale.init:.0f}")
    return overrides


def _quoted(name: str) -> str:
    """Without quotes, Hydra would read the module 1.10 as a number."""
    return name if re.fullmatch(r"[A-Za-z_][\w.]*", name, re.ASCII) else f'"{name}"'


def cure(bench: Bench, first: Trial, budget: int) -> amp.Policy | None:
    """A policy without a fault, or None. After `budget` trials, single ops and modules are no longer tried.

    Each round takes the cheapest change that makes progress. At the end, needless changes are dropped.
    """
    changes: list[Change] = []
    trial = first
    while trial.fault:
        for step in _steps(bench, trial, trial.fault, changes, last_resort=budget <= 0):
            attempt = bench.run(apply(first.policy, changes + step), headroom=HEADROOM)
            budget -= 1
            if not attempt.fault or attempt.fault.progress > trial.fault.progress:
                changes, trial = changes + step, attempt
                break
        else:
            return None
    # The costliest changes are dropped first, so that the cheaper one stays where either would do.
    for change in sorted(changes, key=lambda change: -_cost([change], first.trace.ops)):
        fewer = [other for other in changes if other != change]
        if fewer and (
            _is_covered(change, fewer) or not bench.run(apply(first.policy, fewer), headroom=HEADROOM).fault
        ):
            changes = fewer
    return apply(first.policy, changes)


def _steps(
    bench: Bench, trial: Trial, fault: Fault, taken: list[Change], last_resort: bool
) -> Iterator[list[Change]]:
    """The sets of changes that may cure a fault, cheapest first."""
    ops, policy = trial.trace.ops, trial.policy
    safe = bench.safe_scale(policy.low)
    too_high = fault.kind == "backward_overflow" and trial.loss_scale > 1
    if too_high or (fault.kind == "underflow" and policy.dtype == "float16" and safe > trial.loss_scale):
        # A static scale cannot back off when gradients grow, so it gets more room.
        room = 1 if policy.loss_scale.dynamic else 16
        scale = min(safe / room, 65536.0, trial.loss_scale / 2) if too_high else safe / room
        yield [Change("loss_scale", max(1.0, scale))]

    options = [] if last_resort else list(_fp32_options(ops, fault))
    of_the_loss = [Change("custom_black_list", op.name) for op in ops if op.module == LOSS]
    options.append([Change("fp32_modules", _WHOLE_MODEL), *of_the_loss])
    fresh = dict.fromkeys(tuple(dict.fromkeys(c for c in option if c not in taken)) for option in options)
    steps = [list(step) for step in fresh if step]
    # Each entry costs a thousandth of the total work, so that a short list wins over a slightly cheaper one.
    total = sum(op.work for op in ops)
    yield from sorted(steps, key=lambda step: _cost(step, ops) + len(step) * total / 1000)


def _fp32_options(ops: list[Op], fault: Fault) -> Iterator[list[Change]]:
    """Ways to move the ops around a fault to fp32: by their names, or by ever larger modules."""
    if fault.kind == "underflow":
        # A gradient that is too small must stay fp32 all the way back to the input.
        reaches = [ops[: fault.op + 1 + more] for more in (0, _OPS_BEFORE)]
    else:
        reaches = [ops[max(0, fault.op - back) : fault.op + 1] for back in range(_OPS_BEFORE + 1)]
    if fault.kind == "backward_overflow":
        # A gradient overflows where it is rounded to its operand's dtype, or in the op after.
        reaches.append(ops[max(0, fault.op - 1) : fault.op + 2])
    for reach in reaches:
        low = [op for op in reach if op.is_16_bit]
        yield [Change("custom_black_list", op.name) for op in low]
        deepest = max(op.module.count(".") + 1 for op in reach)
        for depth in range(deepest, 0, -1):
            # An op in the model's own forward belongs to no submodule, so only the black list can name it.
            yield [
                Change("custom_black_list", op.name)
                if op.module in ("", LOSS)
                else Change("fp32_modules", ".".join(op.module.split(".")[:depth]))
                for op in (reach if reach is reaches[0] else low)
            ]


def _is_inside(module: str, parent: str) -> bool:
    return module != LOSS and (parent in (module, _WHOLE_MODEL) or module.startswith(f"{parent}."))


def _is_covered(change: Change, others: list[Change]) -> bool:
    parents = [str(value) for key, value in others if key == "fp32_modules"]
    return change.key == "fp32_modules" and any(_is_inside(str(change.value), parent) for parent in parents)


def _cost(changes: list[Change], ops: list[Op]) -> int:
    """The 16-bit work that the changes move to fp32."""
    names = {value for key, value in changes if key == "custom_black_list"}
    modules = [str(value) for key, value in changes if key == "fp32_modules"]
    moved = (op for op in ops if op.name in names or any(_is_inside(op.module, parent) for parent in modules))
    return sum(op.work for op in moved if op.is_16_bit)
