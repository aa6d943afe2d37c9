"""Counts what a GPU would be asked to do, on a machine with or without one."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from types import SimpleNamespace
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


class _IdleKernel:
    """A compiled kernel whose launch reads its tensors' addresses, as Triton's does, and then stops."""

    function = packed_metadata = None

    def launch_metadata(self, *_: Any) -> None:
        return None

    def run(self, *arguments: Any) -> list[int]:
        return [each.data_ptr() for each in arguments if isinstance(each, Tensor)]


def _launches_up_to_the_driver() -> list[tuple[Any, str, Any]]:
    """Patches under which Triton binds each launch's arguments and looks up its kernel, as on a GPU."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import jit
    from triton.runtime.interpreter import InterpretedFunction

    def compile_nothing(kernel: Any, key: Any, _signature: Any, device: Any, *_: Any) -> _IdleKernel:
        return kernel.device_caches[device][0].setdefault(key, _IdleKernel())

    driver = SimpleNamespace(
        get_current_device=lambda: "stand-in",
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    return [
        (jit, "driver", SimpleNamespace(active=driver)),
        (jit.JITFunction, "_do_compile", compile_nothing),
        (InterpretedFunction, "run", lambda *_, **__: None),
    ]


@contextlib.contextmanager
def as_on_a_gpu(device: torch.device, launch_costs: bool = False) -> Iterator[None]:
    """Route a CPU's tensors as a GPU's are. Triton's kernels do not run, so the results mean nothing.

    With `launch_costs`, each launch takes the host's time that it would, up to the call into the driver.
    """
    with contextlib.ExitStack() as patches:
        if device.type == "cpu":
            free_launches = [(kind, "run", lambda *_, **__: None) for kind in _kernel_classes()]
            replaced: list[tuple[Any, str, Any]] = [
                (hardware, "kernel_backend", lambda _: "triton"),
                (execute, "_on_host", lambda _: False),
                (first_use, "verdicts", _AllPassed(lambda: True)),
                *(_launches_up_to_the_driver() if launch_costs else free_launches),
            ]
            for owner, name, value in replaced:
                patches.enter_context(mock.patch.object(owner, name, value))
        yield
