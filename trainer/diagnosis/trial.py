"""Runs a policy on the subject's batches and says what, if anything, is wrong with it."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn

from trainer import amp
from trainer.diagnosis.subject import Subject
from trainer.diagnosis.trace import Trace, trace
from trainer.optim.masters import release

FP32 = amp.Policy("O0")

# An error is a fault only if it is above its floor, and also this many times what rounding alone causes.
_NOISE_MARGIN = 8
_OUTPUT_FLOOR = 0.05
_GRADIENT_FLOOR = 0.25
_DEAD_SHARE = 0.9  # A weight learns nothing once this share of its gradient is flushed to zero.

Kind = Literal["forward_overflow", "backward_overflow", "imprecise", "underflow"]  # from worst to mildest


class Fault(NamedTuple):
    kind: Kind
    op: int  # the op's index in the trace
    sample: int

    @property
    def progress(self) -> tuple[int, ...]:
        """Higher is nearer to a healthy run. The backward pass meets the ops in reverse."""
        forward = self.kind in ("forward_overflow", "imprecise")
        return self.sample, get_args(Kind).index(self.kind), self.op if forward else -self.op


@dataclass
class Trial:
    """`trace` is that of the batch with the fault, or of the last batch if there is none."""

    policy: amp.Policy
    loss_scale: float
    trace: Trace
    reference: Trace
    fault: Fault | None


def relative_error(actual: Tensor, expected: Tensor) -> float:
    counted = expected.isfinite()  # A mask may hold -inf in fp32 too.
    if actual.shape != expected.shape:
        return math.inf
    return _ratio(_norm((actual - expected)[counted]), _norm(expected[counted]))


def gradient_error(actual: Trace, expected: Trace) -> float:
    if not actual.gradients:
        return math.inf
    errors = (_norm(actual.gradients.get(name, 0) - value) for name, value in expected.gradients.items())
    return _ratio(math.hypot(*errors), math.hypot(*map(_norm, expected.gradients.values())))


def flushed_share(actual: Tensor, expected: Tensor) -> float:
    wanted = expected != 0
    return int((wanted & (actual == 0)).sum()) / max(1, int(wanted.sum()))


def _norm(tensor: Tensor) -> float:
    # In fp32, the squares of the tiny gradients that matter here would underflow.
    return float(torch.linalg.vector_norm(tensor.cpu(), dtype=torch.float64))


def _ratio(error: float, size: float) -> float:
    if not math.isfinite(error):
        return math.inf
    return error / size if size else 0.0 if error == 0 else math.inf


class Bench:
    """Holds the fp32 passes that every trial is compared with."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        model = subject.under(FP32)
        self.references = [trace(subject, model, FP32, sample, 1.0) for sample in subject.samples]
        release(model)
        self._damped = _damped_blocks(subject.model)
        self._noise: dict[tuple[torch.dtype, int], tuple[dict[str, float], float]] = {}

    def safe_scale(self, dtype: torch.dtype) -> float:
        """The highest power of two that keeps the largest fp32 gradient within a quarter of the range."""
        largest = max(op.gradient_peak for reference in self.references for op in reference.ops)
        return 2.0 ** min(60, max(0, math.floor(math.log2(torch.finfo(dtype).max / 4 / (largest or 1)))))

    def run(self, policy: amp.Policy, settled: bool = True, headroom: float = 1.0) -> Trial:
        """Run the batches under a policy, up to the first fault.

        With `settled`, a dynamic loss scale starts where it would be after backing off. A 16-bit value
        counts as an overflow if `headroom` times that value would overflow.
        """
        scale = policy.loss_scale.init if policy.scales_loss else 1.0
        backs_off = settled and policy.scales_loss and policy.loss_scale.dynamic
        if backs_off:
            scale = min(scale, self.safe_scale(policy.low))
        model = self.subject.under(policy)
        for index, sample in enumerate(self.subject.samples):
            result = trace(self.subject, model, policy, sample, scale)
            while backs_off and scale > 1 and not result.gradients_are_finite:
                scale = max(1.0, scale / 32)
                result = trace(self.subject, model, policy, sample, scale)
            fault = self._find_fault(result, index, policy.low)
            limit = torch.finfo(policy.low).max / headroom
            tight = [
                i for i, op in enumerate(result.ops) if op.dtype is policy.low and limit < op.peak < math.inf
            ]
            if tight and not fault:
                fault = Fault("forward_overflow", tight[0], index)
            if fault:
                break
        release(model)
        return Trial(policy, scale, result, self.references[index], fault)

    def _find_fault(self, result: Trace, sample: int, dtype: torch.dtype) -> Fault | None:
        reference = self.references[sample]
        overflow = _first_overflow(result, reference)
        if not math.isfinite(result.loss):
            return Fault("forward_overflow", len(result.ops) - 1 if overflow is None else overflow, sample)
        if not result.gradients_are_finite:
            if overflow is not None:
                return Fault("forward_overflow", overflow, sample)
            return Fault("backward_overflow", result.backward_overflow or 0, sample)

        if self.subject.frugal and self.subject.samples[sample].backward:
            return None  # This sample has only a few images, so its batch norms magnify any rounding.
        wrong = self._first_wrong_output(result, sample, dtype)
        if wrong is not None and overflow is not None:
            # A later op can hide an inf, as in x / inf, but the overflow is still the cause.
            return Fault("forward_overflow", overflow, sample)
        if wrong is not None:
            return Fault("imprecise", wrong, sample)
        if not reference.gradients:
            return None
        dead = [
            result.last_op.get(name.rpartition(".")[0], len(result.ops) - 1)
            for name, gradient in reference.gradients.items()
            if gradient.dim() > 1
            and not name.startswith(self._damped)
            and flushed_share(result.gradients.get(name, gradient * 0), gradient) >= _DEAD_SHARE
        ]
        if dead:
            return Fault("underflow", max(dead), sample)
        error = gradient_error(result, reference)
        if error > _GRADIENT_FLOOR and error > _NOISE_MARGIN * self._rounding_noise(dtype, sample)[1]:
            return Fault("underflow", len(result.ops) - 1, sample)
        return None

    def _first_wrong_output(self, result: Trace, sample: int, dtype: torch.dtype) -> int | None:
        """The last op of the first module whose output is far from fp32's, if the model's output is too."""
        expected = self.references[sample].outputs

        def is_wrong(name: str) -> bool:
            error = relative_error(result.outputs[name], expected[name]) if name in expected else 0.0
            if not error > _OUTPUT_FLOOR:
                return False
            return error > _NOISE_MARGIN * self._rounding_noise(dtype, sample)[0][name]

        if not is_wrong(""):
            return None
        return next(result.last_op[name] for name in result.outputs if is_wrong(name))

    def _rounding_noise(self, dtype: torch.dtype, sample: int) -> tuple[dict[str, float], float]:
        """The errors of the outputs and the gradient in fp32, with weights and images at `dtype`'s precision.

        A deep network at its initial weights magnifies any rounding, and that is no fault of one op.
        """
        if (dtype, sample) not in self._noise:
            model = self.subject.under(FP32)
            batch, reference = self.subject.samples[sample], self.references[sample]
            for param in model.parameters():
                param.data = _rounded(param.data, dtype)
            batch = batch._replace(images=_rounded(batch.images, dtype))
            moved = trace(self.subject, model, FP32, batch, 1.0)
            release(model)
            errors = {
                name: relative_error(moved.outputs.get(name, value), value)
                for name, value in reference.outputs.items()
            }
            self._noise[dtype, sample] = errors, gradient_error(moved, reference)
        return self._noise[dtype, sample]


def _damped_blocks(model: nn.Module) -> tuple[str, ...]:
    """The name prefixes of blocks that start out behind a tiny trainable gain, such as a layer scale.

    Their gradients are tiny by design, until the first steps raise the gain.
    """
    prefixes = []
    for name, module in model.named_modules():
        for param in module.parameters(recurse=False):
            if param.requires_grad and param.numel() > 1 and 0 < param.min() == param.max() <= 1e-4:
                block = name if list(module.children()) else name.rpartition(".")[0]
                prefixes.append(f"{block}.")
    return tuple(prefixes)


def _rounded(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The tensor with its mantissas rounded to `dtype`'s digits. Unlike a cast, this never overflows."""
    if tensor.is_mps:  # MPS has no frexp.
        return _rounded(tensor.cpu(), dtype).to(tensor.device)
    mantissa, exponent = torch.frexp(tensor)
    return torch.ldexp(mantissa.to(dtype).to(tensor.dtype), exponent)


def _first_overflow(result: Trace, reference: Trace) -> int | None:
    """The first op with a non-finite result that is finite in fp32."""
    in_fp32 = defaultdict(list)
    for op in reversed(reference.ops):
        in_fp32[op.module, op.name].append(op.peak)
    for index, op in enumerate(result.ops):
        twins = in_fp32[op.module, op.name]
        if math.isfinite(twins.pop() if twins else 0.0) and math.isinf(op.peak):
            return index
    return None
