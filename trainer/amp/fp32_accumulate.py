"""Runs a 16-bit op as tensor cores do: widen the rounded operands, compute in fp32, round once.

The common ops have a lean form: an autograd function that saves the 16-bit tensors for the backward pass,
rather than their fp32 copies.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from trainer.amp import tracing
from trainer.amp.operands import cast
from trainer.compat.torch_private import attention_backend, cpu_attention, cpu_attention_backward
from trainer.kernels.cpu import attention, convolution, linear, norms
from trainer.kernels.cpu.geometry import Geometry
from trainer.kernels.first_use import is_transformed
from trainer.runtime import device as hardware

aten = torch.ops.aten


def run(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], low: torch.dtype) -> Any:
    result = _run_lean(func, args, kwargs)
    return _run_widened(func, args, kwargs, low) if result is None else result


def multiply(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], low: torch.dtype) -> Any:
    """`run` for a matrix product. Without a lean form, torch's 16-bit kernel runs if it is fast."""
    if (result := _run_lean(func, args, kwargs)) is not None:
        return result
    if hardware.cpu_has_low_matmul(low):
        return func(*args, **kwargs)
    return _run_widened(func, args, kwargs, low)


def _run_lean(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    lean = None if tracing.is_exporting() or is_transformed() else _LEAN.get(func)
    return lean(*args, **kwargs) if lean else None


def _run_widened(
    func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], low: torch.dtype
) -> Any:
    return cast(func(*cast(args, torch.float32), **cast(kwargs, torch.float32)), low)


def _wide(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.float()


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry, ctx.bias_shape = geometry, None if bias is None else list(bias.shape)
        return torch.convolution(x.float(), weight.float(), _wide(bias), *geometry).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needed = list(ctx.needs_input_grad[:3])
        grads = aten.convolution_backward(
            grad.float(), x.float(), weight.float(), ctx.bias_shape, *ctx.geometry, needed
        )
        rounded = [wide.to(x.dtype) if wanted else None for wide, wanted in zip(grads, needed, strict=True)]
        return *rounded, *[None] * len(ctx.geometry)


class _MatMul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        return (a.float() @ b.float()).to(a.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        grad = grad.float()
        for_a, for_b = ctx.needs_input_grad
        return (
            (grad @ b.float().mT).sum_to_size(a.shape).to(a.dtype) if for_a else None,
            (a.float().mT @ grad).sum_to_size(b.shape).to(a.dtype) if for_b else None,
        )


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: list[int], eps: float
    ) -> Tensor:
        result, mean, rstd = torch.native_layer_norm(x.float(), shape, weight, bias, eps)
        ctx.save_for_backward(x, mean, rstd, weight, bias)
        ctx.shape = shape
        return result.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        needed = list(ctx.needs_input_grad[:3])
        for_x, *others = aten.native_layer_norm_backward(grad.float(), x.float(), ctx.shape, *saved, needed)
        return for_x.to(x.dtype) if needed[0] else None, *others, None, None


class _Attention(torch.autograd.Function):
    """Backward needs the result as it was before rounding, so the bits that rounding took are saved too."""

    @staticmethod
    def forward(ctx: Any, causal: bool, scale: float | None, *operands: Tensor) -> Tensor:
        wide, log_sums = cpu_attention(*map(_wide, operands), 0.0, causal, scale=scale)
        result = wide.to(operands[0].dtype)
        # The lost bits exceed an int16 only below float16's normal range, where they hardly matter.
        taken = wide.view(torch.int32).sub_(result.float().view(torch.int32)).clamp_(-(2**15), 2**15 - 1)
        ctx.save_for_backward(*operands, result, taken.to(torch.int16), log_sums)
        ctx.causal, ctx.scale = causal, scale
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *operands, result, taken, log_sums = ctx.saved_tensors
        wide = result.float().view(torch.int32).add_(taken).view(torch.float32)
        grads = cpu_attention_backward(
            grad.float(), *map(_wide, operands), wide, log_sums, 0.0, ctx.causal, scale=ctx.scale
        )
        return None, None, *[each.to(grad.dtype) for each in grads]


# The lean forms. Each returns None for arguments that it does not handle, and `_run_widened` takes over.


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    if isinstance(padding, str) or input.dim() != weight.dim() or input.dtype != weight.dtype:
        return None
    stride, padding, dilation, no_padding = (
        tuple(value) if isinstance(value, list | tuple) else (value,) * (weight.dim() - 2)
        for value in (stride, padding, dilation, 0)
    )
    if convolution.applies(input, weight, bias, geometry := Geometry(stride, padding, dilation, groups)):
        return convolution.Convolution.apply(input, weight, bias, *geometry)
    return _Convolution.apply(input, weight, bias, stride, padding, dilation, False, no_padding, groups)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    return linear.Linear.apply(input, weight, bias) if linear.applies(input, weight, bias) else None


def _matmul(*operands: Tensor, **named: Any) -> Tensor | None:
    if len(operands) != 2 or named or min(operand.dim() for operand in operands) < 2:
        return None
    a, b = operands
    if b.dim() == 2:
        return _linear(a, b.mT)
    if linear.applies_to_batches(a, b):
        return linear.Batches.apply(a, b)
    return _MatMul.apply(a, b) if a.dtype == b.dtype else None


def _bmm(*operands: Tensor, **named: Any) -> Tensor | None:
    return _matmul(*operands, **named) if all(operand.dim() == 3 for operand in operands) else None


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    # A compiler chooses for itself what to save.
    if attn_mask is not None or dropout_p or enable_gqa or torch.compiler.is_compiling():
        return None
    if not (query.dtype == key.dtype == value.dtype and query.numel() > 0):
        return None
    if hardware.processor.amx and query.dtype is torch.bfloat16:
        return None
    if not is_causal and (scale is None or scale > 0) and attention.applies(query, key, value):
        return attention.Attention.apply(scale or query.shape[-1] ** -0.5, query, key, value)
    if (
        not torch.is_grad_enabled()
        or attention_backend(query, key, value) != SDPBackend.FLASH_ATTENTION.value
    ):
        return None
    return _Attention.apply(is_causal, scale, query, key, value)


def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    if (fast := norms.layer_norm(input, normalized_shape, weight, bias, eps)) is not None:
        return fast
    return _LayerNorm.apply(input, weight, bias, list(normalized_shape), eps)


_LEAN: dict[Any, Callable[..., Tensor | None]] = {
    **dict.fromkeys((F.conv1d, F.conv2d, F.conv3d), _convolution),
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _matmul),
    **dict.fromkeys((torch.bmm, Tensor.bmm), _bmm),
    F.linear: _linear,
    F.scaled_dot_product_attention: _attention,
    F.layer_norm: _layer_norm,
    F.group_norm: norms.group_norm,
}
