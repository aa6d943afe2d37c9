"""What the cast engine needs to make the same decisions under `torch.compile` and `torch.export`."""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from trainer.amp.op_table import TABLE, Op, op_named
from trainer.amp.stats import Call, OperatorStats
from trainer.compat.dynamo_private import COMPILED_CODE, get_overridable_functions, skip_code
from trainer.compat.python_private import frame_above
from trainer.compat.torch_private import any_autocast_is_on

_NOTE = "ampclas_call"  # the key under which an exported node records the policy's choices
_FRAMES_TO_A_GRAPH = 12  # how far up the stack a compiled graph can be from the mode
# The compiler unwraps these methods of a tensor, so they can be found only by name.
_UNWRAPPED = tuple("__rsub__ __rdiv__ __rpow__ __rmod__ __rfloordiv__ __rmatmul__ __floordiv__ pow".split())

# The compiler shows a mode only the functions in this set, which lacks some that eager mode shows it:
# hardswish, hardsigmoid and pad among them.
get_overridable_functions().update(TABLE)

_compiled_graphs_exist = False


@torch.compiler.assume_constant_result
def _note_compilation() -> None:
    global _compiled_graphs_exist
    _compiled_graphs_exist = True


def called_by_compiled_graph() -> bool:
    """Whether the call comes from compiled code, which has its casts already.

    After a graph break, the mode stays active around such code.
    """
    if not _compiled_graphs_exist or torch.compiler.is_exporting():
        return False
    frame: Any = frame_above(2)
    for _ in range(_FRAMES_TO_A_GRAPH):
        if frame is None:
            break
        if frame.f_globals.get("__name__", "").startswith(COMPILED_CODE):
            return True
        frame = frame.f_back
    return False


def look_up(func: Any) -> tuple[Any, Op | None]:
    """The function to call and its entry in the table, for the compiler's view of a call."""
    _note_compilation()
    name = getattr(func, "__name__", "")
    if name in _UNWRAPPED:
        return func, op_named(name)
    if name == "unflatten":
        return torch.unflatten, None  # torch 2.11 cannot trace the method's call of super().
    return func, TABLE.get(func)


@torch.compiler.assume_constant_result
def autocast_depth() -> int:
    """How many `torch.autocast` blocks are open. The compiler enters them for real while it traces."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


@torch.compiler.assume_constant_result
def autocast_is_on() -> bool:
    return any_autocast_is_on()


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Whether `torch.export` is tracing. Traced directly, torch 2.11 says so under `torch.compile` too."""
    return torch.compiler.is_exporting()


# After a graph break in a model these run eagerly, and the compiler must not take them for model code.
skip_code(autocast_depth.__code__)
skip_code(autocast_is_on.__code__)
skip_code(is_exporting.__code__)


def record_in_graph(run: Callable[[], tuple[Any, Call | None]]) -> tuple[Any, Call | None]:
    """Run a call that is being exported, and note what the policy chose on the node of its result."""
    result, call = run()
    tracer = getattr(get_proxy_mode(), "tracer", None)
    if call is not None and tracer is not None:
        node = next(iter(reversed(tracer.graph.nodes)))
        notes = dict(node.meta.get("custom", {}))
        calls = json.loads(notes.get(_NOTE, "{}"))
        # Later passes copy a node's notes to the nodes that they add, so each call has a key.
        notes[_NOTE] = json.dumps({**calls, f"{node.name}#{len(calls)}": call}, default=str)
        node.meta["custom"] = notes
    return result, call


def graph_operator_stats(program: torch.export.ExportedProgram) -> OperatorStats:
    """The statistics of a decorated model's exported graph, also after saving and loading it."""

    def dtype(name: str | None) -> Any:
        return name and getattr(torch, name.removeprefix("torch."))

    stats = OperatorStats()
    calls: dict[str, Any] = {}
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            calls |= json.loads(node.meta.get("custom", {}).get(_NOTE, "{}"))
    for op, used, casts, *flags in calls.values():
        stats.add_call(Call(op, dtype(used), tuple(map(dtype, casts)), *flags))
    return stats
