"""One forward and backward pass, watched op by op."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainer import amp
from trainer.amp.mode import listening
from trainer.amp.operands import first_tensor
from trainer.amp.stats import Call
from trainer.compat.torch_private import unseen_by_modes
from trainer.config import op_names
from trainer.diagnosis.randomness import SameInEveryDtype
from trainer.diagnosis.subject import Sample, Subject
from trainer.runtime import tf32

LOSS = "(loss)"  # The module name of the ops that run after the model.
_KEPT_VALUES = 16384  # A trace keeps a sample of about this many values from each layer's output.


@dataclass
class Op:
    """One call. A peak is the largest magnitude, and is inf if any value is not finite."""

    module: str
    name: str
    dtype: torch.dtype | None
    work: int  # in multiply-adds
    peak: float
    gradient_peak: float = 0.0

    @property
    def is_16_bit(self) -> bool:
        return self.dtype is not None and self.dtype.itemsize == 2


@dataclass
class Trace:
    ops: list[Op] = field(default_factory=list)
    outputs: dict[str, Tensor] = field(default_factory=dict)  # by module, in the order that they finish
    last_op: dict[str, int] = field(default_factory=dict)  # by module: the op after which it finished
    gradients: dict[str, Tensor] = field(default_factory=dict)  # by parameter, unscaled
    loss: float = math.nan
    backward_overflow: int | None = None  # the op whose gradient was the first to be non-finite

    @property
    def gradients_are_finite(self) -> bool:
        return all(math.isfinite(peak(gradient)) for gradient in self.gradients.values())

    @property
    def low_share(self) -> float:
        """The share of the arithmetic that ran in 16 bits."""
        low = sum(op.work for op in self.ops if op.is_16_bit)
        return low / max(1, sum(op.work for op in self.ops))


def peak(tensor: Tensor | None) -> float:
    if tensor is None or not tensor.is_floating_point() or not tensor.numel():
        return 0.0
    bounds = [abs(float(bound)) for bound in tensor.detach().to_dense().aminmax()]
    return max(bounds) if math.isfinite(sum(bounds)) else math.inf


def trace(subject: Subject, model: nn.Module, policy: amp.Policy, sample: Sample, loss_scale: float) -> Trace:
    """What runs in fp32 here is true fp32. TF32 has float16's few digits, and is no reference for it."""
    with tf32.only_if(False, subject.device):
        return _trace(subject, model, policy, sample, loss_scale)


def _trace(
    subject: Subject, model: nn.Module, policy: amp.Policy, sample: Sample, loss_scale: float
) -> Trace:
    watcher = _Watcher(_KEPT_VALUES // 16 if subject.frugal else _KEPT_VALUES)
    result = watcher.trace
    draws = contextlib.nullcontext() if subject.as_trained else SameInEveryDtype(sample.seed, subject.device)
    with watcher.watching(model), torch.set_grad_enabled(sample.backward), draws, listening(watcher.on_call):
        loss = subject.forward(model, policy, sample)
    result.loss = loss.item()

    def keep(name: str, param: Any) -> None:
        gradient, param.grad = param.grad, None
        kept = torch.tensor(peak(gradient)) if subject.frugal else gradient.to_dense().float()
        result.gradients[name] = result.gradients.get(name, 0) + kept / loss_scale

    if sample.backward and math.isfinite(result.loss):
        with contextlib.ExitStack() as hooks:
            for name, param in model.named_parameters():
                if param.requires_grad:
                    hooks.enter_context(param.register_post_accumulate_grad_hook(partial(keep, name)))
            (loss * loss_scale).backward()
    return result


class _Watcher:
    def __init__(self, kept_values: int) -> None:
        self.trace, self._kept_values = Trace(), kept_values
        self._modules = [LOSS]
        self._nodes: set[Any] = set()

    @contextlib.contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            hooks.callback(self._nodes.clear)  # The nodes would keep the backward graph alive.
            for name, module in model.named_modules():
                hooks.enter_context(module.register_forward_pre_hook(partial(self._on_input, name)))
                hooks.enter_context(module.register_forward_hook(self._on_output))
            yield

    def _on_input(self, name: str, *_: Any) -> None:
        self._modules.append(name)

    def _on_output(self, _module: nn.Module, _inputs: Any, output: Any) -> None:
        name = self._modules.pop()
        tensor = first_tensor(output.values() if isinstance(output, dict) else [output])
        if tensor is not None and tensor.is_floating_point() and name not in self.trace.outputs:
            with unseen_by_modes():
                # An even stride could sample just one column of an image whose sides are powers of two.
                stride = tensor.numel() // self._kept_values | 1
                self.trace.outputs[name] = tensor.detach().flatten()[::stride].to(torch.float32, copy=True)
            self.trace.last_op[name] = len(self.trace.ops) - 1

    def on_call(self, call: Call, operands: tuple[Any, ...], result: Any) -> None:
        output = first_tensor([result, operands])
        # Casts are left out: their number depends on the policy, and the ops of two traces must line up.
        if call.op == "cast" or output is None:
            return
        work = output.numel() * _multiply_adds(call.op, operands)
        self.trace.ops.append(Op(self._modules[-1], call.op, call.dtype, work, peak(output)))
        # The op owns every part of the backward graph that is new since the op before it.
        nodes = [output.grad_fn]
        while nodes:
            if (node := nodes.pop()) is not None and node not in self._nodes:
                self._nodes.add(node)
                node.register_hook(partial(_on_gradient, self.trace, len(self.trace.ops) - 1))
                nodes += [parent for parent, _ in node.next_functions]


def _on_gradient(trace: Trace, index: int, gradients: tuple[Tensor | None, ...], _upstream: Any) -> None:
    op = trace.ops[index]
    op.gradient_peak = max(op.gradient_peak, 0.0, *map(peak, gradients))
    if math.isinf(op.gradient_peak) and trace.backward_overflow is None:
        trace.backward_overflow = index


def _multiply_adds(op: str, operands: tuple[Any, ...]) -> int:
    """The multiply-adds that an op needs for each element of its result."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor) and operand.dim()]
    if op in op_names.CONVOLUTIONS:
        return math.prod(tensors[1].shape[1:])
    if op in op_names.PRODUCTS and tensors:
        return tensors[1 if "add" in op else 0].shape[-1]
    return 1
