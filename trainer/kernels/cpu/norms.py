"""Batch, group and layer norms of a 16-bit input with fp32 weights, by `norms.c`.

Each function takes the arguments of torch's, and returns None for a call that it does not serve.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.kernels import first_use
from trainer.kernels.cpu.geometry import LAYOUT, suggests_channels_last
from trainer.kernels.cpu.gradients import by_torch, needs_torch
from trainer.kernels.native import call

_SMALLEST = 2**14  # Below this many values, torch's own kernel is as fast.


class _Norm(NamedTuple):
    """The fields of `Norm` in norms.c that a call fixes."""

    kernel: str
    sets: int
    channels: int
    members: int
    eps: float
    running: tuple[Tensor | None, Tensor | None] = (None, None)
    measures: bool = True
    momentum: float = 0.0

    def forward(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """The result, and the means and inverse deviations as two rows."""
        by_row = self.kernel == "normalize_layer"
        count = x.numel() // self.channels if by_row else self.sets * self.channels // self.members
        out, statistics = torch.empty_like(x), x.new_empty((2, count), dtype=torch.float32)
        self._call(self.kernel, out, x, None, weight, bias, *_both_rows(statistics), None, None)
        return out, statistics

    def backward(
        self, grad: Tensor, x: Tensor, weight: Tensor | None, statistics: Tensor
    ) -> tuple[Tensor, ...]:
        out, grads = torch.empty_like(x), x.new_empty((2, self.channels), dtype=torch.float32)
        grad = grad if grad.stride() == x.stride() else out.copy_(grad)
        rows = (*_both_rows(statistics), *_both_rows(grads))
        self._call(f"{self.kernel}_backward", out, x, grad, weight, None, *rows)
        return out, *grads.unbind()

    def _call(self, kernel: str, out: Tensor, *tensors: Tensor | int | None) -> None:
        shape = (self.sets, out.numel() // self.sets // self.channels, self.channels, self.members)
        settings = (self.measures, float(self.momentum), float(self.eps))
        call("cpu/norms", kernel, out, *tensors, *self.running, *shape, *settings, dtype=out.dtype)


def _both_rows(pair: Tensor) -> tuple[int, int]:
    return pair.data_ptr(), pair.data_ptr() + pair.nbytes // 2


class Normalize(torch.autograd.Function):
    """`in_torch` is the same function of the input, weight and bias, and changes no running statistics."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        norm: _Norm,
        in_torch: Callable[..., Tensor],
    ) -> Tensor:
        out, statistics = norm.forward(x, weight, bias)
        ctx.save_for_backward(x, weight, bias, statistics)
        ctx.norm, ctx.in_torch = norm, in_torch
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, statistics = ctx.saved_tensors
        if needs_torch(grad):
            return *by_torch(ctx.in_torch, (x, weight, bias), grad), None, None
        for_x, for_weight, for_bias = ctx.norm.backward(grad, x, weight, statistics)
        return for_x, None if weight is None else for_weight, None if bias is None else for_bias, None, None


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor | None:
    running = (running_mean, running_var)
    if not (_has_channels_last(input) and _serves(input, input.shape[1], weight, bias, *running)):
        return None
    known = running_mean is not None and running_var is not None
    sound = known or (training and running_mean is running_var)
    if not (sound and eps > 0 and input.numel() > input.shape[1]):
        return None
    norm = _Norm("normalize", 1, input.shape[1], 1, eps, running, bool(training), momentum)
    used = (None, None) if training else running
    return Normalize.apply(
        input, weight, bias, norm, lambda x, w, b: F.batch_norm(x, *used, w, b, training, 0, eps)
    )


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor | None:
    if not (_has_channels_last(input) and _serves(input, input.shape[1], weight, bias)):
        return None
    if num_groups < 1 or input.shape[1] % num_groups:
        return None
    norm = _Norm("normalize", input.shape[0], input.shape[1], input.shape[1] // num_groups, eps)
    return Normalize.apply(input, weight, bias, norm, lambda x, w, b: F.group_norm(x, num_groups, w, b, eps))


def layer_norm(
    input: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor | None:
    if not (len(shape) == 1 and input.shape[-1:] == tuple(shape) and _serves(input, shape[0], weight, bias)):
        return None
    norm = _Norm("normalize_layer", 1, shape[0], 1, eps)
    return Normalize.apply(
        input.contiguous(), weight, bias, norm, lambda x, w, b: F.layer_norm(x, shape, w, b, eps)
    )


def _has_channels_last(x: Tensor) -> bool:
    if x.dim() == 4:
        return x.is_contiguous(memory_format=LAYOUT) and suggests_channels_last(x) and not x.is_contiguous()
    return x.dim() == 2 and x.is_contiguous()


def _serves(x: Tensor, channels: int, *parameters: Tensor | None) -> bool:
    if not (first_use.is_concrete(x) and x.is_cpu and x.itemsize == 2 and x.numel() >= _SMALLEST):
        return False
    for each in parameters:
        if each is not None:
            plain = first_use.is_concrete(each) and each.is_cpu and each.dtype is torch.float32
            if not (plain and each.shape == (channels,) and each.is_contiguous()):
                return False
    return first_use.passes_rehearsal("norm", x.dtype, _rehearse)


def _rehearse(dtype: torch.dtype) -> first_use.Results:
    x, grad = first_use.made_up(dtype, (13, 21), (13, 21))
    weight, bias = first_use.made_up(torch.float32, (21,), (21,))
    actual, expected = [], []
    for kernel, dim in (("normalize", 0), ("normalize_layer", 1)):
        norm = _Norm(kernel, 1, 21, 1, 1e-5)
        out, statistics = norm.forward(x, weight, bias)
        actual += [out, *norm.backward(grad, x, weight, statistics)]
        variance, mean = torch.var_mean(x.float(), dim, correction=0, keepdim=True)
        inverse, slope = (variance + norm.eps).rsqrt(), grad * weight
        scaled = (x - mean) * inverse
        for_x = (slope - slope.mean(dim, True) - scaled * (slope * scaled).mean(dim, True)) * inverse
        expected += [(scaled * weight + bias).to(dtype), for_x.to(dtype)]
        expected += [(grad * scaled).sum(0), grad.float().sum(0)]  # the weight's and the bias's gradients
    return actual, expected
