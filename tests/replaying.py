"""A stand-in for CUDA's graphs, streams and debug mode, on the CPU.

As with a real graph, a capture leaves no effect, and a replay runs no Python: it repeats the same operators
and Triton launches, with the same numbers, on the same memory. A capture refuses to read a value or to upload
one. The graph's own memory is spoilt before each replay, and memory that others have freed is an error.
"""

import contextlib
import types
import warnings
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from trainer.kernels import first_use
from trainer.runtime import cuda_graphs
from trainer.runtime import device as hardware

aten = torch.ops.aten
_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def _reads_a_value(func, args):
    if func is aten.index.Tensor:
        return any(index is not None and index.dtype is torch.bool for index in args[1])
    return bool(_READS & set(func.tags))


class _Address:
    """A tensor as a kernel knows it. It keeps no memory alive."""

    def __init__(self, tensor):
        self.storage, self.dtype = weakref.ref(tensor.untyped_storage()), tensor.dtype
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        assert self.storage() is not None, "The graph uses memory that has been freed."
        return torch.empty(0, dtype=self.dtype).set_(self.storage(), *self.layout)


class Graph(TorchDispatchMode):
    capturing = None

    def __init__(self):
        super().__init__()
        self.calls, self.own, self.overwritten = [], {}, {}

    def note(self, call, arguments, results=()):
        self.calls.append((call, *tree_map_only(torch.Tensor, _Address, (arguments, results))))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if _reads_a_value(func, args) or func is aten.lift_fresh.default:
            raise RuntimeError(f"operation not permitted when stream is capturing: {func}")
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        given = {id(s): s for s in _storages((args, kwargs))}
        for key in given.keys() - self.own.keys() - self.overwritten.keys():
            self.overwritten[key] = given[key], given[key].clone()
        result = func(*args, **kwargs)
        self.own |= {id(storage): storage for storage in _storages(result) if id(storage) not in given}
        if not func.is_view and "empty" not in func.__name__:
            self.note(func, (args, kwargs), result)
        return result

    @torch.no_grad()
    def replay(self):
        for storage in self.own.values():
            storage.fill_(0xFF)
        for call, *addresses in self.calls:
            (args, kwargs), places = tree_map_only(_Address, _Address.tensor, addresses)
            for place, value in zip(tree_leaves(places), tree_leaves(call(*args, **kwargs)), strict=False):
                if isinstance(place, torch.Tensor) and value is not place:
                    place.copy_(value)


def _storages(values):
    return [each.untyped_storage() for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


@contextlib.contextmanager
def _capture(graph, pool, stream, capture_error_mode):
    generator, Graph.capturing = torch.default_generator.get_state(), graph
    try:
        with graph:
            yield
    finally:
        Graph.capturing = None
        torch.default_generator.set_state(generator)
        while graph.overwritten:
            storage, before = graph.overwritten.popitem()[1]
            storage.copy_(before)


class _Waits(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if _reads_a_value(func, args):
            warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
        return func(*args, **(kwargs or {}))


class _TritonOnly(dict):
    """Verdicts by which the C kernels, which no graph could see, are never used."""

    def __contains__(self, key):
        return True

    def __missing__(self, key):
        return not (len(key) == 2 and isinstance(key[1], torch.dtype))

    def get(self, key, default=None):
        return self[key]


def install(patch, kernels):
    """`kernels` is `portable`, or `triton` for its interpreter."""
    stream, waits, upload = types.SimpleNamespace(wait_stream=lambda other: None), _Waits(), hardware.upload

    def upload_unless_capturing(tensor, device):
        assert not Graph.capturing, "A replay would read host memory that is long gone."
        return upload(tensor, device)

    def set_debug_mode(mode):
        return waits.__enter__() if mode else waits.__exit__(None, None, None)

    for name, value in {
        "CUDAGraph": Graph,
        "graph": _capture,
        "graph_pool_handle": object,
        "Stream": lambda device: stream,
        "current_stream": lambda device: stream,
        "stream": contextlib.nullcontext,
        "get_sync_debug_mode": lambda: 0,
        "set_sync_debug_mode": set_debug_mode,
    }.items():
        patch.setattr(torch.cuda, name, value)
    patch.setattr(cuda_graphs, "are_supported", lambda device: True)
    patch.setattr(hardware, "upload", upload_unless_capturing)
    patch.setattr(hardware, "kernel_backend", lambda device: kernels)
    patch.setattr(first_use, "verdicts", _TritonOnly())
    patch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    # The CPU's generator stands for the GPU's, so drawing from it is no draw on the host.
    patch.setattr(torch, "get_rng_state", lambda state=torch.get_rng_state(): state)  # noqa: B008
    if kernels == "triton":
        _record_launches(patch)


def _record_launches(patch):
    from triton.runtime.interpreter import InterpretedFunction

    run = InterpretedFunction.run

    def launch(kernel, *args, **kwargs):
        if Graph.capturing:
            Graph.capturing.note(lambda *args, **kwargs: run(kernel, *args, **kwargs), (args, kwargs))
            return None
        with _disable_current_modes():
            return run(kernel, *args, **kwargs)

    patch.setenv("TRITON_INTERPRET", "1")
    patch.setattr(InterpretedFunction, "run", launch)
