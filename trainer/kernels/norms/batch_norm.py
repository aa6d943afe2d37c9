"""Batch norm in training, for large 16-bit tensors in channels_last, where torch's kernels are slow."""

import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from trainer import device as hardware
from trainer.kernels import first_use

aten = torch.ops.aten

# Each backend's module, and the fewest values for which it saves more time than calling it costs the host.
BACKENDS = {"triton": ("trainer.kernels.norms.batch_norm_triton", 2**23)}
_LAYOUT = torch.channels_last


def backend_for(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> ModuleType | None:
    """The kernels for this call of `F.batch_norm`, unless torch's own should serve it."""
    if not training or not first_use.is_concrete(input):
        return None
    device = input.device
    name, fewest = BACKENDS.get(hardware.kernel_backend(device), ("", 0))
    if not name or input.numel() < fewest or not input.is_contiguous(memory_format=_LAYOUT):
        return None
    channels = input.shape[1]
    for each in (running_mean, running_var, weight, bias):
        usual = each is not None and each.dtype is torch.float32 and each.shape == (channels,)
        if not (usual and each is not None and each.device == device and each.is_contiguous()):
            return None
    if channels % 8 or input.numel() == channels or not eps > 0:
        return None
    backend = importlib.import_module(name)
    key = (name, device, input.dtype)
    trusted = first_use.is_trusted(key, "batch norm", device, lambda: _rehearse(backend, device, input.dtype))
    return backend if trusted else None


def run(
    backend: ModuleType,
    input: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor,
    bias: Tensor,
    training: bool,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    return _BatchNorm.apply(
        input, weight, bias, (running_mean, running_var, float(momentum), float(eps)), backend
    )


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, running: Any, backend: ModuleType
    ) -> Tensor:
        result, statistics = backend.forward(x, weight, bias, *running)
        ctx.save_for_backward(x, weight, statistics)
        ctx.backend, ctx.eps = backend, running[-1]
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, statistics = ctx.saved_tensors
        if torch.is_grad_enabled():  # Only torch's own kernel can be differentiated again.
            grads = aten.native_batch_norm_backward(
                grad, x, weight, None, None, *statistics, True, ctx.eps, [True] * 3
            )
        else:
            grads = ctx.backend.backward(grad.contiguous(memory_format=_LAYOUT), x, weight, statistics)
        return *grads, None, None


def _rehearse(
    backend: ModuleType, device: torch.device, dtype: torch.dtype
) -> tuple[list[Tensor], list[Tensor]]:
    x, grad = (
        each.to(memory_format=_LAYOUT)
        for each in first_use.made_up(dtype, *[(3, 80, 9, 7)] * 2, device=device)
    )
    weight, bias, *running = first_use.made_up(torch.float32, *[(80,)] * 4, device=device)
    theirs = [each.clone() for each in running]
    result, statistics = backend.forward(x, weight, bias, *running, 0.25, 0.01)
    wide, *saved = aten.native_batch_norm(x.float(), weight, bias, *theirs, True, 0.25, 0.01)
    for_x, *others = aten.native_batch_norm_backward(
        grad.float(), x.float(), weight, None, None, *saved, True, 0.01, [True] * 3
    )
    actual = [result, *running, *backend.backward(grad, x, weight, statistics)]
    return actual, [wide.to(dtype), *theirs, for_x.to(dtype), *others]
