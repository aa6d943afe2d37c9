"""A 16-bit linear layer, or a 1x1 convolution in channels_last, as the matrix products of `matmul_cpu.c`.

They do little arithmetic for each value, so on AVX2 this beats torch's product with its fp32 copies.
"""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainer.kernels import first_use, native
from trainer.runtime import device as hardware

_SMALLEST = 2**22  # multiplications, below which the copies cost next to nothing
_MOST_SLICES, _MOST_PARTIAL_SUMS, _SHORTEST_SLICE = 16, 600_000, 512
_per_thread = threading.local()


def applies(x: Tensor, weight: Tensor) -> bool:
    fits = x.dim() == 4 and weight.shape[1:] == (x.shape[1], 1, 1) and x.numel() * len(weight) >= _SMALLEST
    return fits and native.serves_convolution(x, weight) and hardware.cpu_has_only_avx2()


def serves_linear(x: Tensor, weight: Tensor) -> bool:
    """Only in training, as for convolutions."""
    fits = x.shape[-1:] == weight.shape[1:] and x.numel() * weight.shape[0] >= _SMALLEST
    return fits and torch.is_grad_enabled() and hardware.cpu_has_only_avx2()


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        rows = matmul(_as_rows(x), weight.flatten(1).mT, bias)
        # Autograd would forbid changing a view in place.
        return _as_images(rows, x).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows, (for_x, _, for_bias) = _as_rows(grad).contiguous(), ctx.needs_input_grad
        multiply = _portable if torch.is_grad_enabled() else matmul  # Only that can be differentiated again.
        return (
            _as_images(multiply(rows, weight.flatten(1), None), x) if for_x else None,
            multiply(rows.mT, _as_rows(x), None).view(weight.shape),
            rows.sum(0) if for_bias else None,
        )


def _as_rows(images: Tensor) -> Tensor:
    return images.permute(0, 2, 3, 1).flatten(0, 2)


def _as_images(rows: Tensor, like: Tensor) -> Tensor:
    return rows.view(like.shape[0], *like.shape[2:], -1).permute(0, 3, 1, 2)


@torch.library.custom_op("ampclas::matmul", mutates_args=())
def matmul(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """a @ b + bias, summed in fp32 and rounded once. A transposed view costs no copy."""
    trusted = first_use.passes_rehearsal(
        "1x1 convolution", a.dtype, lambda: (_rehearse(_native, a.dtype), _rehearse(_portable, a.dtype))
    )
    return (_native if trusted else _portable)(a, b, bias)


@matmul.register_fake
def _shape(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[1])


def _portable(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    wide = a.float() @ b.float()
    return (wide if bias is None else wide + bias).to(a.dtype)


def _rehearse(multiply: Callable[..., Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Ragged edges, with and without transposing and slicing."""
    a, b = native.made_up(dtype, (19, 1101), (1101, 27))
    operands = ((a, b, b[0]), (b[:, :21], a[:13, :21].contiguous().mT, None), (b.mT, b, None))
    return [multiply(*each) for each in operands]


@functools.cache
def _kernel() -> tuple[Any, int]:
    built = native.library("cpu/matmul")
    built.matmul.argtypes = [ctypes.c_void_p] * 6 + [ctypes.c_int64] * 4 + [ctypes.c_int] * 4
    return built.matmul, built.scratch_floats()


def _native(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    (m, k), n, threads = a.shape, b.shape[1], torch.get_num_threads()
    sound = b.shape[0] == k and b.dtype is a.dtype and a.itemsize == 2 and a.is_cpu and b.is_cpu
    if not (sound and m * n * k) or (bias is not None and (bias.shape != (n,) or not bias.is_cpu)):
        return _portable(a, b, bias)  # which has torch's own errors
    kernel, floats = _kernel()
    if len(getattr(_per_thread, "scratch", ())) < threads:
        _per_thread.scratch = a.new_zeros(threads, floats, dtype=torch.float32)
    a, b = (each if each.mT.is_contiguous() else each.contiguous() for each in (a, b))
    # A weight's gradient is small and sums over many rows, so the threads share those instead.
    slices = max(1, min(_MOST_SLICES, _MOST_PARTIAL_SUMS // (m * n), k // _SHORTEST_SLICE))
    out, partial = a.new_empty(m, n), a.new_empty(slices * m * n * (slices > 1), dtype=torch.float32)
    operands = (out, a, b, None if bias is None else bias.float().contiguous(), _per_thread.scratch, partial)
    pointers = [None if each is None else each.data_ptr() for each in operands]
    kernel(
        *pointers,
        m,
        n,
        k,
        slices,
        not a.is_contiguous(),
        not b.is_contiguous(),
        native.DTYPE_CODES[a.dtype],
        threads,
    )
    return out
