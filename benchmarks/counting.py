"""Counts what a GPU would be asked to do, on a machine with or without one."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainer.amp import execute
from trainer.kernels import first_use
from trainer.runtime import device as hardware

_NO_WORK = (
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
    "_unsafe_view",
    "is_pinned",
)
# Their kernels read these arguments twice: for the sums, and for the result.
_READ_TWICE = {"native_batch_norm": 1, "native_batch_norm_backward": 2}
_READ_TWICE |= {"cudnn_batch_norm": 1, "cudnn_batch_norm_backward": 2}


class Counts(TorchDispatchMode):
    """torch's ops, but for views and allocations, and our Triton launches, with the bytes that they move.

    A launch that finds its tensors through a table of addresses is charged only for the table.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[str] = Counter()
        self.bytes = 0
        self._patches = contextlib.ExitStack()

    @property
    def ops(self) -> int:
        return self.calls.total()

    def __torch_dispatch__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if not (func.is_view or name in _NO_WORK or func.namespace in ("profiler", "prim")):
            self.calls[name] += 1
            self.bytes += _size(tree_leaves((args, kwargs, result, args[: _READ_TWICE.get(name, 0)])))
        return result

    def __enter__(self) -> "Counts":
        for kind in _kernel_classes():
            self._patches.enter_context(mock.patch.object(kind, "run", self._counted(kind.run)))
        super().__enter__()
        return self

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        self._patches.close()

    def _counted(self, run: Any) -> Any:
        def launch(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            self.calls[kernel.fn.__name__] += 1
            self.bytes += _size(list({id(each): each for each in args}.values()))
            return run(kernel, *args, **kwargs)

        return launch


def _size(values: list[Any]) -> int:
    return sum(each.numel() * each.itemsize for each in values if isinstance(each, Tensor))


def _kernel_classes() -> list[Any]:
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    return [JITFunction, InterpretedFunction]


class _AllPassed(defaultdict[Any, bool]):
    def __contains__(self, _key: object) -> bool:
        return True

    def get(self, _key: Any, _default: Any = None) -> bool:
        return True


@contextlib.contextmanager
def as_on_a_gpu(device: torch.device) -> Iterator[None]:
    """Route a CPU's tensors as a GPU's are. Triton's launches do nothing, so the results mean nothing."""
    with contextlib.ExitStack() as patches:
        if device.type == "cpu":
            replaced: list[tuple[Any, str, Any]] = [
                (hardware, "kernel_backend", lambda _: "triton"),
                (execute, "_on_host", lambda _: False),
                (first_use, "verdicts", _AllPassed(lambda: True)),
                *((kind, "run", lambda *_, **__: None) for kind in _kernel_classes()),
            ]
            for owner, name, value in replaced:
                patches.enter_context(mock.patch.object(owner, name, value))
        yield
