"""Runs one call in the dtype that the policy chose for it."""

import logging
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from trainer.amp import fp32_accumulate, tracing
from trainer.amp.op_table import FP32_ONLY, LOSSES, Kind, Op
from trainer.amp.operands import cast, first_tensor
from trainer.config import op_names
from trainer.kernels.cpu import passes
from trainer.kernels.first_use import is_transformed
from trainer.runtime.errors import log_once

_Adapted = tuple[Callable[..., Any], Sequence[Any], dict[str, Any]]  # the call that is really made

_MATRIX_OPS = (
    op_names.CONVOLUTIONS
    | op_names.PRODUCTS
    | frozenset("bilinear addmv tensordot inner multi_dot lstm gru rnn".split())
)
# Their GPU kernels refuse operands of mixed dtypes.
_TAKE_ONE_DTYPE = frozenset({"layer_norm", "group_norm", "rms_norm"})
_HAVE_AN_EPSILON = frozenset({"normalize", "cosine_similarity"})
# The constant, such as a mask's -1e9, may be too large for 16 bits.
_TAKE_A_CONSTANT = frozenset("masked_fill index_fill where clamp pad threshold hardtanh scatter".split())
_DEPEND_ON_MORE_THAN_DTYPES = _HAVE_AN_EPSILON | _TAKE_A_CONSTANT | {"conv2d", "custom_op"}
_NO_LOW_KERNEL = re.compile(
    r"not (implemented|supported) for '?(Half|BFloat16)|[Uu]nsupported dtype|[Ll]ow precision dtypes"
)

# Each op, device type and dtype for which an eager call found no kernel. A trace runs no kernel and so
# cannot find out for itself.
_missing_kernels: set[tuple[str, str, torch.dtype]] = set()


def call(
    op: Op, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], target: torch.dtype
) -> tuple[Any, torch.dtype]:
    """The result, and the dtype that was used: fp32 if the op cannot run in `target`."""
    if target is not torch.float32 and _can_run_in(target, op, (*args, *kwargs.values())):
        try:
            return _call(op, func, args, kwargs, target), target
        except RuntimeError as error:
            if not _NO_LOW_KERNEL.search(str(error)):
                raise
            log_once(f"{op.name} has no {target} kernel here, so it runs in float32.", logging.INFO)
            if op.name != "custom_op":  # That name stands for many ops.
                _missing_kernels.add((op.name, first_tensor((*args, *kwargs.values())).device.type, target))
    return _call(op, func, args, kwargs, torch.float32), torch.float32


def _can_run_in(low: torch.dtype, op: Op, operands: tuple[Any, ...]) -> bool:
    if op.name in FP32_ONLY:
        return False
    if op.name in _TAKE_A_CONSTANT:
        limit = torch.finfo(low).max
        for operand in operands:
            if isinstance(operand, (int, float)) and limit < abs(operand) < math.inf:
                return False
    if _missing_kernels and (torch.compiler.is_compiling() or tracing.is_exporting()):
        return (op.name, first_tensor(operands).device.type, low) not in _missing_kernels
    return True


def _call(
    op: Op, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], target: torch.dtype
) -> Any:
    func, args, kwargs = _adapted(op, func, args, kwargs, target)
    return func(*args, **kwargs)


def runs_as_given(
    op: Op, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], target: torch.dtype
) -> bool:
    """Whether `call` would run this very function on these very operands, with no cast."""
    used, used_args, used_kwargs = _adapted(op, func, args, kwargs, target)
    pairs = zip((*args, *kwargs.values()), (*used_args, *used_kwargs.values()), strict=False)
    return used is func and all(given is passed for given, passed in pairs)


def follows_from_dtypes(op: Op, args: Sequence[Any]) -> bool:
    """Whether nothing but the dtypes decides this call, and running it takes nothing but casts."""
    plain = op.kind is Kind.PLAIN and op.name not in _DEPEND_ON_MORE_THAN_DTYPES
    return (
        (plain or op.name in _TAKE_ONE_DTYPE) and isinstance(args[0], torch.Tensor) and not _on_host(args[0])
    )


def _adapted(
    op: Op, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], target: torch.dtype
) -> _Adapted:
    if op.kind is Kind.NORM:
        return _norm(op, func, args, kwargs, target)
    if op.kind is Kind.LOSS:
        func = LOSSES[op.name]
        if target is torch.float32:
            return func, args, kwargs  # Our losses widen their operands themselves.
    args = [cast(arg, target) for arg in args]
    if kwargs:
        kwargs = cast(kwargs, target)
    if op.name in _HAVE_AN_EPSILON and target is not torch.float32:
        # The usual 1e-12 is zero in float16, and the gradient of a zero vector is divided by it.
        eps = max(kwargs.get("eps", 0.0), torch.finfo(target).smallest_normal)
        kwargs = {**kwargs, "eps": eps} if "eps" in kwargs else kwargs
        return fp32_accumulate.run, (func, args, kwargs, target), {}
    if op.name in _MATRIX_OPS and _is_low_on_cpu(first_tensor((*args, *kwargs.values())), target):
        # Some of torch's 16-bit convolutions are slow, and some leave a part of their gradient unwritten.
        way = fp32_accumulate.run if op.name in op_names.CONVOLUTIONS else fp32_accumulate.multiply
        return way, (func, args, kwargs, target), {}
    return faster_on_cpu(func, args, kwargs, target) or (func, args, kwargs)


def faster_on_cpu(
    func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], dtype: torch.dtype
) -> _Adapted | None:
    """A faster form of a call on a large 16-bit CPU tensor, or None. The operands are already cast.

    Only the input's dtype and size decide, because `LeafForward` remembers the answer for those.
    """
    if torch.compiler.is_compiling() or not args or not passes.is_worthwhile(func, args[0]):
        return None
    return (passes.run, (func, args, kwargs), {}) if _is_low_on_cpu(args[0], dtype) else None


def _on_host(operand: torch.Tensor) -> bool:
    return operand.is_cpu


def _is_low_on_cpu(operand: torch.Tensor, target: torch.dtype) -> bool:
    # An exported graph may run anywhere, so it gets the 16-bit op itself.
    low = target is torch.float16 or target is torch.bfloat16
    return low and _on_host(operand) and not tracing.is_exporting()


def _norm(
    op: Op, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], target: torch.dtype
) -> _Adapted:
    if not args:
        kwargs = dict(kwargs)
        args = [kwargs.pop("input")]
    # The ONNX exporter would fold a mixed batch norm's fp32 weights into a 16-bit convolution.
    low = target is not torch.float32 and not tracing.is_exporting()
    if low and op.name in _TAKE_ONE_DTYPE and not _on_host(args[0]):
        # These kernels compute in fp32, but refuse mixed operands. Rounding the weights spares two copies.
        return func, [cast(arg, target) for arg in args], cast(kwargs, target)
    # Running statistics are updated in place, so they must not be copied.
    statistics = first_tensor((*args[1:3], kwargs.get("running_mean"))) if func is F.batch_norm else None
    wide = torch.float32 if statistics is None else statistics.dtype
    args, kwargs = [cast(args[0], target), *[cast(arg, wide) for arg in args[1:]]], cast(kwargs, wide)
    # vmap has no rule for a batch norm of mixed dtypes.
    if target is torch.float32 or (low and op.name == "batch_norm" and not is_transformed()):
        return faster_on_cpu(func, args, kwargs, target) or (func, args, kwargs)
    # The CPU's own 16-bit kernels sum the bias's gradient in 16 bits, and are far off.
    return fp32_accumulate.run, (func, args, kwargs, target), {}
