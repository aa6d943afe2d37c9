"""Puts the trials together into the contents of diagnosis.json."""

import contextlib
import copy
import dataclasses
import math
from pathlib import Path
from typing import Any

import torch

from trainer import amp
from trainer.diagnosis import search
from trainer.diagnosis.layers import layer_rows
from trainer.diagnosis.trace import Op, Trace, peak
from trainer.diagnosis.trial import FP32, Bench, Trial
from trainer.evaluation import divergence
from trainer.models.factory import logits_of
from trainer.optim.masters import release
from trainer.runs.opening import open_run
from trainer.runtime import shell
from trainer.runtime.errors import UserError
from trainer.runtime.literals import for_override


def examine(bench: Bench, policy: amp.Policy, budget: int) -> tuple[dict[str, Any], amp.Policy | None]:
    """The findings, and the policy under which the model trains, if there is one."""
    findings: dict[str, Any] = {"first_nonfinite": None, "overrides": [], "verified": False, "layers": []}
    findings |= {"bfloat16_works": None, "low_share": None}
    if beyond_amp := beyond_precision(bench, policy):
        return findings | beyond_amp, None
    if policy.level == "O0":
        explanation = "amp.level is O0, and fp32 is finite on these batches. Choose another level to test it."
        return findings | {"cause": "healthy", "explanation": explanation, "verified": True}, policy

    trial = bench.run(policy)
    findings["layers"] = layer_rows(trial)
    cured: amp.Policy | None = policy
    if trial.fault:
        cured = search.cure(bench, trial, budget)
        if cured and cured.scales_loss and 128 * bench.safe_scale(cured.low) <= cured.loss_scale.init:
            # A dynamic scale would come down by itself, but only after a row of skipped steps.
            cured = search.apply(cured, [search.Change("loss_scale", bench.safe_scale(cured.low))])
    elif policy.loss_scale.init > max(amp.LossScale.init, 16 * trial.loss_scale) and policy.scales_loss:
        # Only the initial scale may be too high. Backing off from it would skip many steps.
        settled, trial = trial.loss_scale, bench.run(policy, settled=False)
        if trial.fault:
            cured = search.apply(policy, [search.Change("loss_scale", min(settled, amp.LossScale.init))])

    # The cure is verified by a new run of exactly the policy that the overrides give.
    proof = bench.run(cured) if cured and trial.fault else trial
    findings |= describe(trial, cured)
    if cured and not proof.fault:
        findings |= {"overrides": search.as_overrides(policy, cured), "verified": True}
        findings["low_share"] = proof.trace.low_share
    if trial.fault and policy.dtype == "float16":
        wider = dataclasses.replace(policy, dtype="bfloat16")
        findings["bfloat16_works"] = not bench.run(wider).fault
    return findings, cured


def beyond_precision(bench: Bench, policy: amp.Policy) -> dict[str, Any] | None:
    """The findings for a cause that no change of precision can cure, or None if there is no such cause."""
    return _bad_input(bench, policy) or _fails_in_fp32(bench) or _diverged(bench)


def _place(op: Op, direction: str) -> dict[str, Any]:
    return {"module": op.module, "op": op.name, "pass": direction}


def _name(op: Op) -> str:
    return f"{op.name} in {op.module or 'the forward of the model itself'}"


def _bad_input(bench: Bench, policy: amp.Policy) -> dict[str, Any] | None:
    limit = torch.finfo(torch.float32 if policy.level == "O0" else policy.low).max
    for index, sample in enumerate(bench.subject.samples, start=1):
        largest = peak(sample.images)
        if largest > limit or math.isinf(peak(sample.labels)):
            what = f"values up to {largest:.3g}" if limit < largest < math.inf else "NaN or inf"
            problem = f"Batch {index} holds {what} before the model sees it."
            return {"cause": "bad_input", "explanation": f"{problem} Check data.mean and data.std."}
    return None


def _fails_in_fp32(bench: Bench) -> dict[str, Any] | None:
    for reference in bench.references:
        if math.isfinite(reference.loss) and reference.gradients_are_finite:
            continue
        direction = "backward" if math.isfinite(reference.loss) else "forward"
        op = reference.ops[_origin(reference, direction)]
        broken = [name for name, value in bench.subject.model.named_parameters() if math.isinf(peak(value))]
        advice = f"The weights {broken[0]} are not finite." if broken else "Check the model and optimizer.lr."
        explanation = f"This fails in fp32 too, first in the {direction} pass of {_name(op)}. {advice}"
        place = _place(op, direction)
        return {"cause": "fails_in_fp32", "explanation": explanation, "first_nonfinite": place}
    return None


def _diverged(bench: Bench) -> dict[str, Any] | None:
    """The findings for weights that have diverged. These overflow too, but more precision is no cure."""
    subject, reference = bench.subject, max(bench.references, key=lambda each: each.loss)
    if subject.checkpoint is None:
        return None
    sample = subject.samples[bench.references.index(reference)]
    with torch.no_grad():
        logits = logits_of((model := subject.under(FP32))(sample.images))
        release(model)
        guessing = float(copy.deepcopy(subject.loss)(torch.zeros_like(logits), sample.labels))
    if not reference.loss > divergence.BLOWN_UP * guessing > 0:
        return None
    best = subject.checkpoint.with_stem("best")
    earlier = best != subject.checkpoint and _scored_soundly(best)
    start = shell.quote(f"model.pretrained={for_override(str(best))}")
    explanation = (
        f"Training has diverged, which no precision cures: in fp32 the loss is {reference.loss:,.5g}, where "
        f"guessing would give {guessing:.2g}. {divergence.REMEDY} "
        + (f"Then start from the last good weights, with {start}" if earlier else "Then start again.")
    )
    return {"cause": "diverged", "explanation": explanation, "fp32_loss": reference.loss}


def _scored_soundly(best: Path) -> bool:
    """Whether a best checkpoint is from before the blow-up. In a run that diverged at once, it is not."""
    with contextlib.suppress(UserError):
        run = open_run(best, "best", sections=("scores",))
        if (scores := run.validation_scores({})) and scores.answers:
            return not divergence.is_worse_than_guessing(scores.answers, run.config.multilabel)
    return False


def _origin(result: Trace, direction: str) -> int:
    """The index of the first op that is not finite in the forward or the backward pass."""
    if direction == "backward":
        return result.backward_overflow or 0
    return next((index for index, op in enumerate(result.ops) if math.isinf(op.peak)), -1)


def describe(trial: Trial, cured: amp.Policy | None) -> dict[str, Any]:
    """The cause of a trial's fault, a sentence about it, and its place in the model."""
    policy = trial.policy
    if trial.fault is None:
        explanation = f"At {policy.level} in {policy.dtype}, these batches are finite and close to fp32."
        if policy.scales_loss and trial.loss_scale < policy.loss_scale.init / 4:
            explanation += " The loss scale may back off in the first steps, which is normal."
        return {"cause": "healthy", "explanation": explanation}
    op, cause = trial.trace.ops[trial.fault.op], str(trial.fault.kind)
    only_the_scale = cured is not None and dataclasses.replace(cured, loss_scale=policy.loss_scale) == policy
    if cause == "backward_overflow" and only_the_scale:
        cause = "loss_scale_too_high"
    explanation = {
        "forward_overflow": f"The forward pass is first non-finite at {_name(op)}, where fp32 is finite.",
        "loss_scale_too_high": f"The loss scale {trial.loss_scale:g} is too high, first for {_name(op)}.",
        "backward_overflow": f"The gradient overflows at {_name(op)}, and a lower loss scale is no cure.",
        "imprecise": f"All values are finite, but the output leaves that of fp32 at {_name(op)}.",
        "underflow": f"Gradients are lost in {policy.dtype}, from {_name(op)} back towards the input.",
    }[cause]
    place = _place(op, "forward" if cause in ("forward_overflow", "imprecise") else "backward")
    first = place if "overflow" in trial.fault.kind else None
    return {"cause": cause, "explanation": explanation, "first_nonfinite": first, "fault": place}
