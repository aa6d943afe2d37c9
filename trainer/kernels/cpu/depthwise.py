"""A 16-bit depthwise convolution in channels_last: `depthwise_cpu.c`, which makes no fp32 copies."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.kernels import first_use, native

_SMALLEST = 2**14  # values of the input, below which the copies cost next to nothing
_ROWS_IN_A_SLICE, _MOST_SLICES, _MOST_SUMS = 32, 128, 2**21
_LAYOUT = torch.channels_last


def applies(
    x: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> bool:
    if not (x.dim() == len(stride) + 2 == len(padding) + 2 == 4 and weight.shape[:2] == (x.shape[1], 1)):
        return False
    fits = groups == x.shape[1] and groups % 8 == 0
    plain = all(step in (1, 2) for step in stride) and all(gap == 1 for gap in dilation) and min(padding) >= 0
    covers = min(_out_size(x, weight, stride, padding)) > 0 if plain else False
    return fits and covers and x.numel() >= _SMALLEST and native.serves_convolution(x, weight)


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: list[int], padding: list[int]
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry = stride, padding
        return forward(x, weight, bias, stride, padding)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Only torch's own kernels can be differentiated again.
        gradients = _portable_backward if torch.is_grad_enabled() else backward
        grad_bias = grad.permute(0, 2, 3, 1).flatten(0, 2).sum(0) if ctx.needs_input_grad[2] else None
        return *gradients(grad, *ctx.saved_tensors, *ctx.geometry), grad_bias, None, None


@torch.library.custom_op("ampclas::depthwise", mutates_args=())
def forward(x: Tensor, weight: Tensor, bias: Tensor | None, stride: list[int], padding: list[int]) -> Tensor:
    usable = _is_trusted(x.dtype) and (bias is None or (bias.shape == weight.shape[:1] and bias.is_cpu))
    return (_native_forward if usable else _portable_forward)(x, weight, bias, stride, padding)


@torch.library.custom_op("ampclas::depthwise_backward", mutates_args=())
def backward(
    grad: Tensor, x: Tensor, weight: Tensor, stride: list[int], padding: list[int]
) -> tuple[Tensor, Tensor]:
    return (_native_backward if _is_trusted(x.dtype) else _portable_backward)(
        grad, x, weight, stride, padding
    )


@forward.register_fake
def _empty_result(x: Tensor, weight: Tensor, _bias: Any, stride: list[int], padding: list[int]) -> Tensor:
    shape = (*x.shape[:2], *_out_size(x, weight, stride, padding))
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=_LAYOUT)


@backward.register_fake
def _empty_gradients(_grad: Tensor, x: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x, memory_format=_LAYOUT), torch.empty_like(weight)


def _out_size(x: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int]) -> list[int]:
    sides = zip(x.shape[2:], weight.shape[2:], stride, padding, strict=True)
    return [(side + 2 * pad - taps) // step + 1 for side, taps, step, pad in sides]


def _portable_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: list[int], padding: list[int]
) -> Tensor:
    wide = F.conv2d(
        x.float(), weight.float(), None if bias is None else bias.float(), stride, padding, 1, len(weight)
    )
    return wide.to(x.dtype, memory_format=_LAYOUT)


def _portable_backward(
    grad: Tensor, x: Tensor, weight: Tensor, stride: list[int], padding: list[int]
) -> tuple[Tensor, Tensor]:
    geometry = (stride, padding, [1, 1], False, [0, 0], len(weight))
    wide = torch.ops.aten.convolution_backward(
        grad.float(), x.float(), weight.float(), None, *geometry, [True, True, False]
    )
    return wide[0].to(x.dtype, memory_format=_LAYOUT), torch.empty_like(weight).copy_(wide[1])


def _is_trusted(dtype: torch.dtype) -> bool:
    def rehearse(ahead: Callable[..., Tensor], back: Callable[..., tuple[Tensor, Tensor]]) -> list[Tensor]:
        x, weight, bias, grad = native.made_up(dtype, (2, 16, 6, 5), (16, 1, 3, 3), (16,), (2, 16, 3, 5))
        x = x.contiguous(memory_format=_LAYOUT)
        return [ahead(x, weight, bias, [2, 1], [1, 1]), *back(grad, x, weight, [2, 1], [1, 1])]

    return first_use.passes_rehearsal(
        "depthwise convolution",
        dtype,
        lambda: (
            rehearse(_native_forward, _native_backward),
            rehearse(_portable_forward, _portable_backward),
        ),
    )


def _pass(
    images: Tensor, source: Tensor, taps: Tensor, axes: Sequence[Sequence[int]], **more: Tensor | None
) -> None:
    """`axes` are the strides, paddings and spacings. With `partial`, it sums the weight's gradient."""
    by_axis = zip(source.shape[2:], images.shape[2:], taps.shape[:2], *axes, strict=True)
    shape = torch.tensor([*source.shape[:2], *(value for axis in by_axis for value in axis)], device="cpu")
    partial = more.get("partial")
    slices = torch.get_num_threads() if partial is None else len(partial)
    operands = (
        images,
        source.contiguous(memory_format=_LAYOUT),
        taps,
        more.get("bias"),
        partial,
        shape,
        slices,
    )
    if native.call("cpu/depthwise", "depthwise", *operands, native.DTYPE_CODES[source.dtype]):
        raise MemoryError("There is no memory for a depthwise convolution's rows.")


def _taps(weight: Tensor) -> Tensor:
    return weight[:, 0].permute(1, 2, 0).float().contiguous()


def _native_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: list[int], padding: list[int]
) -> Tensor:
    out = _empty_result(x, weight, bias, stride, padding)
    _pass(
        out,
        x,
        _taps(weight),
        (stride, padding, (1, 1)),
        bias=None if bias is None else bias.float().contiguous(),
    )
    return out


def _native_backward(
    grad: Tensor, x: Tensor, weight: Tensor, stride: list[int], padding: list[int]
) -> tuple[Tensor, Tensor]:
    grad, taps = grad.contiguous(memory_format=_LAYOUT), _taps(weight)
    grad_x, grad_weight = _empty_gradients(grad, x, weight)
    reach = [size - 1 - pad for size, pad in zip(weight.shape[2:], padding, strict=True)]
    _pass(grad_x, grad, taps.flip(0, 1), ((1, 1), reach, stride))
    # The slices follow from the shape alone, so the sums are the same with any number of threads.
    slices = min(_MOST_SLICES, _MOST_SUMS // taps.numel(), len(grad) * grad.shape[2] // _ROWS_IN_A_SLICE)
    partial = taps.new_zeros(2 + slices // 2 * 2, *taps.shape)
    _pass(grad, x, taps, (stride, padding, (1, 1)), partial=partial)
    return grad_x, grad_weight.copy_(partial.sum(0).permute(2, 0, 1)[:, None])
