"""A second device for machines that have none. It computes real numbers, and is as strict as a GPU.

It is a backend in torch's slot for outside devices, so its tensors are plain ones, with addresses of their
own. Each operator runs the CPU's kernel on the same memory.

    @second_device.present  # In this test, `device=auto` and `device=second` choose it.
    def test_something():
        x = torch.ones(3, device="second")
        with second_device.no_waiting():
            x.sum().item()  # This raises HostWaitsError, as do `cpu`, `nonzero` and a blocking copy.

Mixing it with the host raises where CUDA would. It has no streams, so it cannot show a race between them.
"""

import contextlib
import functools
import importlib
import os
import sys
import tempfile
import traceback
import types

import pytest
import torch
from torch import Tensor
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from trainer.data.loading import prefetch
from trainer.runtime import device as hardware
from trainer.runtime.forking import prepare_for_forks

aten = torch.ops.aten
NAME = "second"
HOST = torch.device("cpu")
_CPU_KERNEL = torch.DispatchKeySet(torch.DispatchKey.CPU)

# They change only how a tensor reads its memory, which is the same on every device.
_VIEWS = "as_strided view _reshape_alias unfold view_as_real view_as_complex set_ is_set_to".split()
# torch would take them apart, or leave them to the device's maker.
_TAKEN_WHOLE = "convolution convolution_backward native_layer_norm native_group_norm copy_".split()
_INDEXING = "index index_put index_put_ _index_put_impl_".split()
_TAKE_NUMBERS = "fill_ masked_fill_ where".split()
_DEPEND_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# Beside those that torch's tags name, their CUDA kernels read a value back.
_READ_BACK = "nonzero masked_select bincount histc equal _unique2 unique_dim unique_consecutive".split()

state = types.SimpleNamespace(may_wait=True, has_float64=True, waits=0, on_op=None)

# Autograd counts the devices at its first call. After an export it would count a fake GPU, start a thread for
# that, and then refuse to run in a fork.
if not torch.cuda.is_available():
    torch.ones((), requires_grad=True).backward()


class HostWaitsError(AssertionError):
    """On a GPU, the host would stand still here until the device had done all its queued work."""


@contextlib.contextmanager
def _setting(name, value):
    before = getattr(state, name)
    setattr(state, name, value)
    try:
        yield
    finally:
        setattr(state, name, before)


def no_waiting():
    return _setting("may_wait", False)


def waiting_allowed():
    return _setting("may_wait", True)


def without_float64():
    """As on MPS."""
    return _setting("has_float64", False)


@contextlib.contextmanager
def recorded():
    """Gives a list that gains (operator, arguments, keywords) for each kernel that the device runs."""
    calls = []
    with _setting("on_op", lambda *call: calls.append(call)):
        yield calls


def device():
    return torch.device(NAME, 0)


def present(test):
    """Runs a test in a fork that has the device, since torch can never forget a backend."""

    @pytest.mark.skipif(sys.platform != "linux", reason="it forks a process that has loaded torch")
    @pytest.mark.skipif(torch.cuda.is_available(), reason="autograd cannot be forked on a machine with a GPU")
    @functools.wraps(test)
    def in_a_fork(*args, **kwargs):
        prepare_for_forks()
        importlib.import_module("trainer.engine.rank")  # Once here, rather than in each fork.
        with tempfile.TemporaryFile("w+") as failure:
            if not (child := os.fork()):
                try:
                    install()
                    test(*args, **kwargs)
                except BaseException:
                    traceback.print_exc(file=failure)
                    failure.flush()
                    os._exit(1)
                os._exit(0)
            if code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
                failure.seek(0)
                pytest.fail(failure.read() or f"The fork ended with code {code}.", pytrace=False)

    return in_a_fork


def _wait(cause):
    state.waits += 1
    if not state.may_wait:
        raise HostWaitsError(f"The host waits for the device in {cause}.")


def _is_ours(value):
    return isinstance(value, Tensor) and not value.is_cpu


def _upload(tensor, device):
    """As from pinned memory."""
    return tensor.to(device, non_blocking=tensor.is_cpu)


def _point(tensor, storage, like):
    layout = (like.storage_offset(), like.shape, like.stride())
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, tensor, storage, *layout)


def _on_host(value):
    """The same memory, as a tensor of the CPU."""
    if isinstance(value, torch.device):
        return HOST
    if not _is_ours(value):
        return value
    memory = getattr(value.untyped_storage(), "on_host", None)
    return _point(
        torch.empty(0, dtype=value.dtype), torch.UntypedStorage() if memory is None else memory, value
    )


def _on_device(value, into=None):
    if not isinstance(value, Tensor):
        return value
    if value.dtype is torch.float64 and not state.has_float64:
        raise TypeError("This device has no float64.")
    memory = value.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), device(), memory.nbytes())
    storage.on_host = memory
    return _point(
        torch._C._acc.create_empty_tensor((0,), value.dtype) if into is None else into, storage, value
    )


def _cloned(storage, clone=torch.UntypedStorage.clone):
    """For `copy.deepcopy`. torch's own method needs an allocator, which Python cannot give it."""
    if storage.device.type != NAME:
        return clone(storage)
    return _on_device(torch.empty(0, dtype=torch.uint8).set_(storage.on_host.clone())).untyped_storage()


def _mapped(change, value):
    """torch's `tree_map` would take most of a test's time."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)([_mapped(change, each) for each in value])
    return change(value)


def _tensors(values):
    lists = (each if isinstance(each, list | tuple) else (each,) for each in values)
    return [each for values in lists for each in values if isinstance(each, Tensor)]


class _Kernel:
    """One operator on the device."""

    def __init__(self, op):
        self.op, self.name, tags = op, op.overloadpacket.__name__, set(op.tags)
        self.waits = self.name in _READ_BACK or bool(tags & _DEPEND_ON_VALUES)
        # An elementwise kernel takes a single number from the host as an argument.
        self.takes_numbers = torch.Tag.pointwise in tags or self.name in (*_INDEXING, *_TAKE_NUMBERS)
        arguments = enumerate(op._schema.arguments)
        self.outputs = [
            (i, each.name) for i, each in arguments if each.alias_info and each.alias_info.is_write
        ]

    def written(self, args, kwargs):
        return _tensors(
            args[place] if place < len(args) else kwargs.get(name) for place, name in self.outputs
        )

    def check(self, args, kwargs):
        """Raises where CUDA would, and notes where it would make the host wait."""
        operands = (*args, *kwargs.values())
        if self.name == "copy_":
            if _is_ours(args[0]) != _is_ours(args[1]) and args[2:] != (True,) and args[0].numel():
                _wait("a blocking copy")
            return
        if self.name in _INDEXING and _is_ours(args[0]):
            if not all(_is_ours(index) and index.dtype is not torch.bool for index in _tensors(args[1])):
                _wait("indexing with a mask, or with indices from the host")
            operands = args[2:]
        elif self.waits:
            _wait(self.name)
        strangers = [each for each in _tensors(operands) if not _is_ours(each)]
        are_numbers = self.takes_numbers and not any(each.dim() for each in strangers)
        if strangers and not (are_numbers and all(map(_is_ours, self.written(args, kwargs)))):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {self.op} got a cpu one.")

    def __call__(self, *args, **kwargs):
        self.check(args, kwargs)
        if state.on_op and not self.name.startswith(("empty", "resize")):
            state.on_op(self.op, args, kwargs)
        host_args = _mapped(_on_host, args)
        host_kwargs = {name: _mapped(_on_host, value) for name, value in kwargs.items()}
        results, given = self.op(*host_args, **host_kwargs), {}
        for own, twin in zip(self.written(args, kwargs), self.written(host_args, host_kwargs), strict=True):
            given[id(twin)] = own
            if _is_ours(own) and (own.shape, own.stride()) != (twin.shape, twin.stride()):  # It was resized.
                _on_device(twin, into=own)
        return _mapped(lambda each: given[id(each)] if id(each) in given else _on_device(each), results)


def _operator(name):
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(aten, packet), overload or "default")


@functools.cache
def install():
    """Makes the device this process's accelerator, for good."""
    module = types.ModuleType(NAME)
    # Its kernels draw from the CPU's generator, which every caller seeds too.
    module.manual_seed = module.manual_seed_all = lambda seed: None
    module.get_rng_state = lambda device=None: torch.get_rng_state()
    module.set_rng_state = lambda saved, device=None: torch.set_rng_state(saved)
    module.is_available = module.is_initialized = lambda: True
    module._is_in_bad_fork = lambda: False
    module.current_device = lambda: 0
    module.device_count = lambda: 1
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    _setup_privateuseone_for_python_backend(NAME, module)
    # Autograd counts its devices' threads only once, which may have been before this device came.
    torch.autograd.set_multithreading_enabled(False)
    torch.UntypedStorage.clone = _cloned
    # Batches reach the step on the device, as they do from a GPU's side stream.
    stream = types.SimpleNamespace(wait_stream=lambda other: None)
    module.Stream = module.current_stream = lambda device: stream
    module.stream = contextlib.nullcontext
    Tensor.record_stream = lambda tensor, stream: None
    prefetch.hardware = types.SimpleNamespace(
        can_pin_memory=lambda device: device.type == NAME, upload=_upload
    )
    hardware.accelerator = lambda: torch.device(NAME)
    hardware.upload = _upload
    hardware.has_float64 = lambda device: device.type == "cpu" or state.has_float64
    torch.accelerator.synchronize = lambda device=None: _wait("synchronize")

    library = torch.library.Library("aten", "IMPL")
    for name in torch._C._dispatch_get_all_op_names():
        if not name.startswith("aten::"):
            continue
        packet = name.removeprefix("aten::").partition(".")[0]
        if packet in _TAKEN_WHOLE or torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU"):
            op = _operator(name)
            kernel = functools.partial(op.redispatch, _CPU_KERNEL) if packet in _VIEWS else _Kernel(op)
            library.impl(op, kernel, "PrivateUse1")
    # As with CUDA, `module.to` keeps its parameters and changes only their data.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl("_has_compatible_shallow_copy_type", lambda tensor, other: True, key)
    autocast = torch.library.Library("_", "IMPL")
    autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")  # It casts nothing here.
    return library, autocast  # Their kernels last only as long as they do.
