"""The cast engine: one `TorchFunctionMode` that sees each call and applies the policy in force."""

import contextlib
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.overrides import TorchFunctionMode

from trainer.amp import execute
from trainer.amp.op_table import NEED_ONE_DTYPE, TABLE, Kind, Op, library_op
from trainer.amp.operands import CASTABLE, cast, castable_dtypes, first_tensor
from trainer.amp.policy import Policy
from trainer.amp.stats import OperatorStats


class Scope(NamedTuple):
    """What is in force for a stretch of code."""

    policy: Policy | None = None
    fp32: bool = False  # inside one of `fp32_modules`
    model: object = None  # identifies the decorated model that is running
    autocast_depth: int = 0  # `torch.autocast` blocks that were open when the scope began


def _transparent(function: Any) -> Callable[..., Any]:
    """A copy of one of torch's Python functions that shows a mode its inner calls instead of itself."""
    namespace = {**function.__globals__, "has_torch_function": _never}
    return types.FunctionType(function.__code__, namespace, function.__name__, function.__defaults__)


def _never(_: object) -> bool:
    return False


_attention = _transparent(F.multi_head_attention_forward)
_LIBRARY_OPS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
_DEPTHWISE = Op("depthwise_conv2d", Kind.PLAIN)


def _autocast_depth() -> int:
    if torch.compiler.is_compiling():
        return 0
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


class CastMode(TorchFunctionMode):
    """At most one is ever active. Nested blocks change its scope, so that no call is cast twice."""

    def __init__(self) -> None:
        super().__init__()
        self.scope = Scope()
        self.collectors: list[OperatorStats] = []

    def __torch_function__(
        self, func: Any, _types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        op = TABLE.get(func)
        if op is None:
            if func is F.multi_head_attention_forward:
                with self:
                    return _attention(*args, **kwargs)
            op = library_op(func) if isinstance(func, _LIBRARY_OPS) else None
            if op is None:
                return func(*args, **kwargs)
        if op.kind is Kind.CAST:
            return self._explicit_cast(func, args, kwargs)
        if op.kind is Kind.IN_PLACE or kwargs.get("inplace") or kwargs.get("out") is not None:
            return self._in_place(op, func, args, kwargs)
        if op.name == "conv2d" and _is_depthwise(*args, **kwargs):
            op = _DEPTHWISE

        operands = (*args, *kwargs.values())
        dtypes = castable_dtypes(operands[:1] if op.kind is Kind.NORM else operands)
        any_fp32 = torch.float32 in dtypes
        policy, forced = self.scope.policy, self._in_fp32_region()
        target = policy.target(op.name, any_fp32) if policy and dtypes else None
        if target is None:
            self._count(op.name, torch.float32 if any_fp32 else dtypes[0] if dtypes else None)
            return func(*args, **kwargs)

        result, used = execute.call(op, func, args, kwargs, torch.float32 if forced else target)
        for stats in self.collectors:
            stats.add(op.name, used)
            if op.kind is not Kind.LOSS or used is not torch.float32:
                stats.add_casts(dtypes, used)
            if policy and not forced:
                stats.castable.add(op.name)
                stats.promote_decided += policy.promote_decides(op.name, any_fp32)
        return result

    def _in_fp32_region(self) -> bool:
        """Models mark code that needs fp32 with `torch.autocast(enabled=False)`."""
        if self.scope.fp32:
            return True
        return _autocast_depth() > self.scope.autocast_depth and not torch._C._is_any_autocast_enabled()

    def _explicit_cast(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if self.collectors and isinstance(result, torch.Tensor) and result.dtype != args[0].dtype:
            self._count("cast", args[0].dtype)
        return result

    def _in_place(self, op: Op, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        destination = first_tensor((kwargs.get("out"), *args, *kwargs.values()))
        self._count(op.name, destination.dtype)
        if op.name in NEED_ONE_DTYPE and destination.dtype in CASTABLE and self.scope.policy:
            args, kwargs = cast(args, destination.dtype), cast(kwargs, destination.dtype)
        return func(*args, **kwargs)

    def _count(self, op: str, dtype: torch.dtype | None) -> None:
        for stats in self.collectors:
            stats.add(op, dtype)


def _is_depthwise(input: Any, weight: torch.Tensor, *_: Any, **__: Any) -> bool:
    return weight.dim() == 4 and input.dim() >= 3 and weight.shape[1] == 1 and input.shape[-3] > 1


def active_mode() -> CastMode | None:
    # torch's own stack is per thread, and is rightly empty of our mode during backward.
    for index in range(torch._C._len_torch_function_stack()):
        mode = torch._C._get_function_stack_at(index)
        if isinstance(mode, CastMode):
            return mode
    return None


@contextlib.contextmanager
def _mode() -> Iterator[CastMode]:
    mode = active_mode()
    if mode is not None:
        yield mode
    else:
        mode = CastMode()
        with mode:
            yield mode


@contextlib.contextmanager
def enter_scope(policy: Policy, fp32: bool, model: object) -> Iterator[None]:
    with _mode() as mode:
        outer = mode.scope
        mode.scope = Scope(policy, fp32, outer.model if model is None else model, _autocast_depth())
        try:
            if torch._C._is_any_autocast_enabled():
                # An enclosing torch.autocast would cast the operands again, below the policy.
                with torch._C._DisableAutocast():
                    yield
            else:
                yield
        finally:
            mode.scope = outer


def auto_cast(policy: Policy) -> contextlib.AbstractContextManager[None]:
    """Apply a policy to code outside a decorated model. In nested blocks the innermost policy holds."""
    return enter_scope(policy, False, None)


@contextlib.contextmanager
def collect_operator_stats() -> Iterator[OperatorStats]:
    """Count the forward calls and the optimizer updates in this block, with or without a policy."""
    stats = OperatorStats()
    hook = register_optimizer_step_post_hook(lambda optimizer, *_: stats.add_update(optimizer))
    with hook, _mode() as mode:
        mode.collectors.append(stats)
        try:
            yield stats
        finally:
            mode.collectors.remove(stats)
