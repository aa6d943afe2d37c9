"""Runs an optimizer's 16-bit matrix products in fp32 on a CPU that has no fast 16-bit ones."""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trainer.optim.masters import LOW_DTYPES
from trainer.runtime import device as hardware

_NAMES = ("matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "mv", "einsum", "tensordot")
_PRODUCTS = {getattr(owner, name) for owner in (torch, Tensor) for name in _NAMES if hasattr(owner, name)}
_is_native = functools.cache(hardware.cpu_has_low_matmul)


class _WideProducts(TorchFunctionMode):
    """The operands are exact in fp32 and the result is rounded once, as on a GPU's tensor cores."""

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [arg for arg in args if isinstance(arg, Tensor)] if func in _PRODUCTS else []
        dtype = tensors[0].dtype if tensors and tensors[0].is_cpu else None
        if dtype not in LOW_DTYPES or _is_native(dtype):
            return func(*args, **kwargs)
        wide = [arg.float() if isinstance(arg, Tensor) else arg for arg in args]
        result = func(*wide, **{name: value for name, value in kwargs.items() if name != "out"})
        out = kwargs.get("out")
        return result.to(dtype) if out is None else out.resize_(result.shape).copy_(result)


def wide_products(params: Iterable[Tensor]) -> contextlib.AbstractContextManager[Any]:
    needed = any(param.is_cpu for param in params) and not all(map(_is_native, LOW_DTYPES))
    return _WideProducts() if needed else contextlib.nullcontext()
