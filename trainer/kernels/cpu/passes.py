"""The passes over large 16-bit tensors that torch makes slowly on a CPU, and the kernel for each."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.kernels import first_use
from trainer.kernels.cpu import activations, norms, pooling

_SMALLEST = 2**16  # Below this many values, torch's own kernel is as fast.

# Each takes the arguments of torch's function, and returns None for a call that it does not serve.
_KERNELS: dict[Any, Callable[..., Tensor | None]] = {
    **{func: functools.partial(activations.activate, func) for func in (F.silu, F.gelu, F.mish)},
    F.batch_norm: norms.batch_norm,
    F.max_pool2d: pooling.max_pool2d,
    F.adaptive_avg_pool2d: pooling.adaptive_avg_pool2d,
    **dict.fromkeys((torch.mean, Tensor.mean), pooling.mean),
    **dict.fromkeys((torch.mul, Tensor.mul, Tensor.__mul__), pooling.multiply),
}


def is_worthwhile(func: Callable[..., Any], x: Any) -> bool:
    return func in _KERNELS and isinstance(x, Tensor) and x.numel() >= _SMALLEST and x.is_floating_point()


def run(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    served = args[0].itemsize == 2 and first_use.is_concrete(args[0])
    result = _KERNELS[func](*args, **kwargs) if served else None
    return func(*args, **kwargs) if result is None else result
