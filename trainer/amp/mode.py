"""The cast engine: one `TorchFunctionMode` that sees each call and applies the policy in force."""

import contextlib
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.overrides import TorchFunctionMode

from trainer.amp import execute, tracing
from trainer.amp.op_table import NEED_ONE_DTYPE, TABLE, Kind, Op, library_op, op_named
from trainer.amp.operands import CASTABLE, cast, castable_dtypes, first_tensor
from trainer.amp.policy import Policy
from trainer.amp.stats import Call, OperatorStats
from trainer.compat.torch_private import LIBRARY_OP_TYPES, autocast_suspended, mode_at, mode_count

# A listener is given each call, its operands before any cast, and its result.
Listener = Callable[[Call, tuple[Any, ...], Any], None]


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
_DEPTHWISE = Op("depthwise_conv2d", Kind.PLAIN)


class CastMode(TorchFunctionMode):
    """Casts each call's operands. Nested blocks share one mode and swap its scope, so none is cast twice."""

    def __init__(self) -> None:
        super().__init__()
        self.scope = Scope()
        self.listeners: list[Listener] = []
        self.as_given: list[bool] | None = None  # if a list, notes whether each call ran with no cast

    def __torch_function__(
        self, func: Any, _types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if compiling := is_dynamo_compiling():
            func, op = tracing.look_up(func)
        else:
            op = TABLE.get(func)
        if op is None:
            if func is F.multi_head_attention_forward:
                with self:
                    return _attention(*args, **kwargs)
            op = op_named(library_op(str(func))) if isinstance(func, LIBRARY_OP_TYPES) else None
            if op is None:
                return func(*args, **kwargs)
        untouched = op.kind is Kind.IN_PLACE and op.name not in NEED_ONE_DTYPE
        if untouched and not (self.listeners or torch.compiler.is_compiling()):
            return func(*args, **kwargs)
        if not compiling and tracing.called_by_compiled_graph():
            if self.as_given is not None:
                self.as_given.append(False)  # The policy was not asked.
            return func(*args, **kwargs)
        operands = (*args, *kwargs.values())
        if not (compiling or self.listeners or self.as_given is not None or torch.compiler.is_compiling()):
            return self._run_cached(op, func, args, kwargs, operands)
        if not compiling and tracing.is_exporting():
            result, call = tracing.record_in_graph(lambda: self._run(op, func, args, kwargs, operands))
        else:
            result, call = self._run(op, func, args, kwargs, operands)
        if call is not None:
            for listener in self.listeners:
                listener(call, operands, result)
        return result

    def _run_cached(
        self, op: Op, func: Any, args: Sequence[Any], kwargs: dict[str, Any], operands: tuple[Any, ...]
    ) -> Any:
        """The call's result. Deciding takes time, so a call like an earlier 16-bit one is just cast."""
        policy, fp32, _, autocast_depth = self.scope
        unusual = fp32 or "inplace" in kwargs or "out" in kwargs or tracing.autocast_depth() != autocast_depth
        if policy is None or unusual or not args or not execute.follows_from_dtypes(op, args):
            return self._run(op, func, args, kwargs, operands)[0]
        dtypes, low = castable_dtypes(operands), policy.low
        key = (op.name, args[0].dtype, *dtypes)
        if key in policy.ran_low:
            try:
                if dtypes.count(low) == len(dtypes):
                    return func(*args, **kwargs)
                return func(*[cast(arg, low) for arg in args], **cast(kwargs, low))
            except RuntimeError:
                pass  # This form of the call may have no 16-bit kernel.
        result, call = self._run(op, func, args, kwargs, operands)
        if call is not None and call.castable and call.dtype is low:
            policy.ran_low.add(key)
        return result

    def _run(
        self, op: Op, func: Any, args: Sequence[Any], kwargs: dict[str, Any], operands: tuple[Any, ...]
    ) -> tuple[Any, Call | None]:
        """The result, and the `Call` unless it was a cast that changed nothing."""
        if op.kind is Kind.CAST:
            result = func(*args, **kwargs)
            changed = isinstance(result, torch.Tensor) and result.dtype != args[0].dtype
            return result, Call("cast", args[0].dtype) if changed else None
        if op.kind is Kind.IN_PLACE or kwargs.get("inplace") or kwargs.get("out") is not None:
            return self._in_place(op, func, args, kwargs)
        depthwise = op.name == "conv2d" and _is_depthwise(*args, **kwargs)
        return self._by_policy(_DEPTHWISE if depthwise else op, func, args, kwargs, operands)

    def _by_policy(
        self, op: Op, func: Any, args: Sequence[Any], kwargs: dict[str, Any], operands: tuple[Any, ...]
    ) -> tuple[Any, Call]:
        dtypes = castable_dtypes(operands[:1] if op.kind is Kind.NORM else operands)
        policy, any_fp32 = self.scope.policy, torch.float32 in dtypes
        target = policy.target(op.name, any_fp32) if policy is not None and dtypes else None
        if policy is None or target is None:
            own = torch.float32 if any_fp32 else dtypes[0] if dtypes else None
            return func(*args, **kwargs), Call(op.name, own)
        free = not self.in_fp32_region()
        result, used = execute.call(op, func, args, kwargs, target if free else torch.float32)
        if self.as_given is not None:
            self.as_given.append(execute.runs_as_given(op, func, args, kwargs, used))
        widens_itself = op.kind is Kind.LOSS and used is torch.float32
        casts = () if widens_itself else tuple([dtype for dtype in dtypes if dtype != used])
        return result, Call(op.name, used, casts, free, free and policy.promote_decides(op.name, any_fp32))

    def in_fp32_region(self) -> bool:
        """Models mark code that needs fp32 with `torch.autocast(enabled=False)`."""
        return self.scope.fp32 or (
            tracing.autocast_depth() > self.scope.autocast_depth and not tracing.autocast_is_on()
        )

    def _in_place(self, op: Op, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Call]:
        dtype = first_tensor((kwargs.get("out"), *args, *kwargs.values())).dtype
        if op.name in NEED_ONE_DTYPE and dtype in CASTABLE and self.scope.policy is not None:
            args, kwargs = cast(args, dtype), cast(kwargs, dtype)
        elif op.name in ("silu", "mish") and self.scope.policy is not None:
            faster = execute.faster_on_cpu(func, args, kwargs, dtype)
            func, args, kwargs = faster or (func, args, kwargs)
            if self.as_given is not None:
                self.as_given.append(faster is None)
        return func(*args, **kwargs), Call(op.name, dtype)


def _is_depthwise(input: Any, weight: torch.Tensor, *_: Any, **__: Any) -> bool:
    return weight.dim() == 4 and input.dim() >= 3 and weight.shape[1] == 1 and input.shape[-3] > 1


def active_mode() -> CastMode | None:
    # torch's own stack is per thread, and is rightly empty of our mode during backward.
    for index in range(mode_count()):
        mode = mode_at(index)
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
def enter_scope(policy: Policy | None, fp32: bool, model: object) -> Iterator[None]:
    with _mode() as mode:
        outer = mode.scope
        mode.scope = Scope(policy, fp32, outer.model if model is None else model, tracing.autocast_depth())
        try:
            if tracing.autocast_is_on():
                # An enclosing torch.autocast would cast the operands again, below the policy.
                with autocast_suspended():
                    yield
            else:
                yield
        finally:
            mode.scope = outer


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    with _mode() as mode:
        mode.listeners.append(listener)
        try:
            yield
        finally:
            mode.listeners.remove(listener)


@contextlib.contextmanager
def collect_operator_stats() -> Iterator[OperatorStats]:
    """Count the forward calls and the optimizer updates in this block, with or without a policy."""
    stats = OperatorStats()
    hook = register_optimizer_step_post_hook(lambda optimizer, *_: stats.add_update(optimizer))
    with hook, listening(lambda call, *_: stats.add_call(call)):
        yield stats
