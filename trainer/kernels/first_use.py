"""Trusts a fast kernel only after it has agreed with the portable path on this device."""

import logging
import warnings
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from trainer.compat.torch_private import in_forward_mode, in_functorch_transform
from trainer.runtime import device as hardware
from trainer.runtime.errors import first_line, is_out_of_memory, log_once

Results = tuple[Sequence[Tensor], Sequence[Tensor]]  # a fast kernel's, and the portable path's
_CPU = torch.device("cpu")

# Whether each variant of a kernel passed its check. One that is absent has not been checked yet.
verdicts: dict[Hashable, bool] = {}


class KernelFallbackWarning(RuntimeWarning):
    """A fast kernel failed to build or gave a wrong result, so the portable path runs instead."""


def backend_for(device: torch.device) -> str:
    backend = hardware.kernel_backend(device)
    if backend == "portable":
        log_once(f"Losses and optimizers use the slower, portable path on {device.type}.", logging.INFO)
    return backend


def is_trusted(key: Hashable, name: str, device: torch.device, rehearse: Callable[[], Results]) -> bool:
    """Whether a kernel may run. The first call for a `key` compares the results of `rehearse`.

    A rehearsal uses made-up tensors, since real ones may overflow, or be too near zero to judge by.
    """
    if key not in verdicts:
        try:
            with torch.no_grad():
                _require_agreement(*rehearse())
            verdicts[key] = True
        except Exception as error:
            if is_out_of_memory(error):  # That says nothing about the kernel.
                raise
            verdicts[key] = False
            warnings.warn(
                f"The fast {name} kernel is not usable on {device} ({first_line(error)}). "
                "Using the portable path, which gives the same results more slowly.",
                KernelFallbackWarning,
                stacklevel=1,
            )
    return verdicts[key]


def passes_rehearsal(name: str, dtype: torch.dtype, rehearse: Callable[[torch.dtype], Results]) -> bool:
    """`is_trusted` for a C kernel, which is built and checked once for each dtype."""
    allowed = hardware.kernel_backend(_CPU) != "portable"
    return allowed and is_trusted((name, dtype), name, _CPU, lambda: rehearse(dtype))


def is_concrete(tensor: Tensor) -> bool:
    """Whether a kernel may read this tensor's memory. A compiler or tracer must see a torch op instead."""
    plain = type(tensor) is Tensor or type(tensor) is torch.nn.Parameter
    return plain and not (torch.compiler.is_compiling() or is_transformed() or torch.jit.is_tracing())


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work. Both need torch's own operators."""
    return in_functorch_transform() or in_forward_mode()


def made_up(dtype: torch.dtype, *shapes: tuple[int, ...], device: torch.device = _CPU) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, device="cpu").to(device, dtype) for shape in shapes]


def _require_agreement(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    """Raise unless the results differ by no more than fp32 arithmetic and one final rounding explain."""
    for got, want in zip(actual, expected, strict=True):
        limits = torch.finfo(want.dtype)
        got, want = got.float(), want.float()
        rounding = limits.eps * (want.abs() + limits.smallest_normal)
        arithmetic = 1e-4 * want.abs() + 1e-5 * want.abs().max()
        error = (got - want).abs()
        if got.shape != want.shape or not bool((error <= rounding + arithmetic).all()):
            raise ArithmeticError(f"it disagrees with the portable path by {float(error.max()):.3g}")
