"""Runs a 16-bit op as tensor cores do: widen the rounded operands, compute in fp32, round once.

The common ops have their own autograd functions, so that backward saves the 16-bit tensors.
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
from trainer.kernels.cpu import attention, convolution, depthwise, pointwise, single_position

aten = torch.ops.aten


def run(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], low: torch.dtype) -> Any:
    lean = None if tracing.is_exporting() else _LEAN.get(func)
    result = lean(*args, **kwargs) if lean else None
    if result is None:
        result = cast(func(*cast(args, torch.float32), **cast(kwargs, torch.float32)), low)
    return result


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


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, own_kernel: bool) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.own_kernel = own_kernel
        if not own_kernel:
            return F.linear(x.float(), weight.float(), _wide(bias)).to(x.dtype)
        rows = pointwise.matmul(x.reshape(-1, x.shape[-1]), weight.mT, bias)
        return rows.view(*x.shape[:-1], -1).detach()  # Autograd would forbid changing a view in place.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows, (for_x, for_weight, for_bias, _) = grad.reshape(-1, weight.shape[0]), ctx.needs_input_grad
        # Only torch's own product can be differentiated again.
        own_kernel = ctx.own_kernel and not torch.is_grad_enabled()
        rows = rows.contiguous() if own_kernel else rows.float()

        def product(a: Tensor, b: Tensor) -> Tensor:
            return pointwise.matmul(a, b, None) if own_kernel else (a @ b.float()).to(b.dtype)

        return (
            product(rows, weight).reshape(x.shape) if for_x else None,
            product(rows.mT, x.reshape(-1, weight.shape[1])) if for_weight else None,
            rows.sum(0).to(x.dtype) if for_bias else None,
            None,
        )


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
        # Only below float16's normal range can they be more, and then they are worth next to nothing.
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


# Each of these returns None for a rare form of its call, which then takes the general route.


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
        list(value) if isinstance(value, list | tuple) else [value] * (weight.dim() - 2)
        for value in (stride, padding, dilation, 0)
    )
    if groups == 1 and single_position.applies(input, weight, stride, padding, dilation):
        return single_position.Convolution.apply(input, weight, bias, padding)
    if groups == max(stride) == 1 and not any(padding) and pointwise.applies(input, weight):
        return pointwise.Convolution.apply(input, weight, bias)
    if depthwise.applies(input, weight, stride, padding, dilation, groups):
        return depthwise.Convolution.apply(input, weight, bias, stride, padding)
    if groups == 1 and convolution.applies(input, weight, stride, padding, dilation):
        return convolution.convolve(input, weight, bias, stride, padding, dilation)
    return _Convolution.apply(input, weight, bias, stride, padding, dilation, False, no_padding, groups)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    usual = weight.dim() == 2 and weight.numel() and (bias is None or bias.shape == weight.shape[:1])
    if not usual or input.dtype != weight.dtype:
        return None
    return _Linear.apply(input, weight, bias, pointwise.serves_linear(input, weight))


def _matmul(*operands: Tensor, **named: Any) -> Tensor | None:
    usual = len(operands) == 2 and not named and operands[0].dtype == operands[1].dtype
    return _MatMul.apply(*operands) if usual and all(operand.dim() >= 2 for operand in operands) else None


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
    trains = torch.is_grad_enabled() and query.dtype == key.dtype == value.dtype and query.numel() > 0
    if trains and not is_causal and (scale is None or scale > 0) and attention.applies(query, key, value):
        return attention.Attention.apply(scale or query.shape[-1] ** -0.5, query, key, value)
    if not trains or attention_backend(query, key, value) != SDPBackend.FLASH_ATTENTION.value:
        return None
    return _Attention.apply(is_causal, scale, query, key, value)


def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return _LayerNorm.apply(input, weight, bias, list(normalized_shape), eps)


_LEAN: dict[Any, Callable[..., Tensor | None]] = {
    **dict.fromkeys((F.conv1d, F.conv2d, F.conv3d), _convolution),
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, Tensor.bmm), _matmul),
    F.linear: _linear,
    F.scaled_dot_product_attention: _attention,
    F.layer_norm: _layer_norm,
}
