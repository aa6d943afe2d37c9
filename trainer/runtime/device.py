"""The only module that asks what hardware this is and what it supports."""

import contextlib
import ctypes
import functools
import importlib.util
import logging
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import psutil
import torch

from trainer.compat.python_private import raw_environment
from trainer.compat.torch_private import system_allows_amx
from trainer.runtime import limits
from trainer.runtime import tf32 as tf32_settings
from trainer.runtime.errors import UserError, first_line, log_once

_COLLECTIVES = {"cuda": "nccl", "xpu": "xccl"}  # ROCm goes by the names of CUDA.
_KERNELS, _INTERPRET = map(os.environ.encodekey, ("AMPCLAS_KERNELS", "TRITON_INTERPRET"))
_CPU_VECTORS = torch.backends.cpu.get_cpu_capability()
# The values of ONEDNN_MAX_CPU_ISA that turn these instructions off.
_WITHOUT_BFLOAT16 = ("AVX", "AVX512_CORE", "AVX512_CORE_VNNI")
_WITHOUT_AMX = ("AVX512_CORE_BF16", "AVX512_CORE_FP16", "AVX10_1_512")


def accelerator() -> torch.device | None:
    return torch.accelerator.current_accelerator(check_available=True)


def resolve(name: str, local_rank: int | None = None) -> torch.device:
    """What `find` gives, made current for good. That is for a process that is ours alone."""
    device = find(name, local_rank)
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    return device


def current(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Makes the device current for a block, so that no other card is touched or given memory."""
    return torch.accelerator.device_index(device.index if device.type in _COLLECTIVES else None)


@contextlib.contextmanager
def borrowed(device: torch.device) -> Iterator[torch.device]:
    """The device is current in the block. Afterwards the caller has its own again, and its own tuning."""
    autotune = torch.backends.cudnn.benchmark
    try:
        with current(device), tf32_settings.restored():
            yield device
    finally:
        torch.backends.cudnn.benchmark = autotune


def find(name: str, local_rank: int | None = None) -> torch.device:
    """The device for the `device` key. Each rank gets its own."""
    present = accelerator()
    if present is None and name != "cpu" and (reason := _why_the_gpu_is_unusable()):
        if name.startswith("cuda"):
            raise UserError(f"device: {reason} Or set device=cpu.")
        log_once(f"Running on the CPU: {reason} device=cpu silences this.")
    if name == "auto":
        name = present.type if present else "cpu"
    choices = "auto, cpu" + (f", {present.type} or {present.type}:N" if present else "")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise UserError(f"device: unknown device {name!r}. Choose from {choices}.") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if local_rank is not None and present is not None and device.type == present.type:
        count = torch.accelerator.device_count()
        if device.index is not None:
            raise UserError(f"device: each rank takes its own, so write {device.type} without a number.")
        if device.type not in _COLLECTIVES or local_rank >= count:
            raise UserError(
                f"distributed: no {device.type} device for local rank {local_rank}. Use fewer, or device=cpu."
            )
    index = local_rank or device.index or 0
    if present is None or device.type != present.type or index >= torch.accelerator.device_count():
        raise UserError(f"device: this machine has no {name!r}. Choose from {choices}.")
    return _checked(torch.device(device.type, index))


def _why_the_gpu_is_unusable() -> str | None:
    """Why torch cannot use this machine's NVIDIA card. None if there is no card, or the user hid it."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or not (torch.cuda.device_count() or any(Path("/dev").glob("nvidia[0-9]*"))):
        return None
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        return (
            f"this machine has a GPU that torch {torch.__version__} cannot use ({first_line(error)}). "
            "Update the driver, or install a build of torch that suits it."
        )
    return None


def _checked(device: torch.device) -> torch.device:
    """Run one kernel on the device. A card that is too old for this build of torch fails only then."""
    try:
        with current(device):
            torch.ones((), device=device).item()
    except RuntimeError as error:
        raise UserError(
            f"device: torch {torch.__version__} cannot run on {device} ({first_line(error)}). Check that the "
            "card is free and that this build of torch supports it, or set device=cpu."
        ) from None
    return device


def collective_backend(device: torch.device) -> str:
    """The backend for torch.distributed. Tensors on the CPU always use gloo."""
    return "gloo" if device.type == "cpu" else f"cpu:gloo,{device.type}:{_COLLECTIVES[device.type]}"


def has_sync_batch_norm(device: torch.device) -> bool:
    return device.type in _COLLECTIVES


def has_float64(device: torch.device) -> bool:
    if device.type == "xpu":
        return torch.xpu.get_device_properties(device).has_fp64
    return device.type != "mps"


def describe(device: torch.device) -> str:
    if device.type == "cpu":
        model = _cpu_capabilities().get("cpu_name") or platform.machine()
        return f"cpu ({model}, {torch.get_num_threads()} threads)"
    get_name = getattr(torch.get_device_module(device), "get_device_name", None)
    return f"{device} ({get_name(device)})" if get_name else str(device)


def default_low_dtype(device: torch.device | None = None) -> str:
    """What `amp.dtype=auto` means: bfloat16 unless the accelerator lacks it."""
    device = device or accelerator()
    if device and device.type == "mps":
        return "bfloat16" if torch.backends.mps.is_macos_or_newer(14, 0) else "float16"
    if device and device.type in ("cuda", "xpu"):
        native = torch.get_device_module(device).is_bf16_supported(including_emulation=False)
        return "bfloat16" if native else "float16"
    return "bfloat16"


class Processor(NamedTuple):
    """What the CPU's kernels may use, and whose matrix products are the fastest."""

    vectors: Literal["avx512", "avx2", "sse2", "neon"]
    bfloat16: bool = False  # It has AVX-512's bfloat16 instructions.
    pairs: bool = False  # Those instructions multiply two values in the time that fp32 takes for one.
    amx: bool = False  # It has Intel's matrix unit, which only torch's bfloat16 kernels use.


def _detect_processor() -> Processor:
    """This processor, or the older one that ATEN_CPU_CAPABILITY or ONEDNN_MAX_CPU_ISA makes it act as."""
    if platform.machine().lower() in ("aarch64", "arm64"):
        return Processor("neon")
    if _CPU_VECTORS != "AVX512":
        return Processor("avx2" if _CPU_VECTORS == "AVX2" else "sse2")
    has = _cpu_capabilities()
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA", os.environ.get("DNNL_MAX_CPU_ISA", "")).upper()
    if not has.get("avx512_bf16") or limit.startswith(("SSE", "AVX2")) or limit in _WITHOUT_BFLOAT16:
        return Processor("avx512")
    amx = bool(has.get("amx_bf16")) and limit not in _WITHOUT_AMX and system_allows_amx()
    # Only AMD's processors have SSE4a. Intel's take at least as long for a pair as for two fp32 values.
    return Processor("avx512", bfloat16=True, pairs=bool(has.get("sse4a")), amx=amx)


def cpu_has_low_matmul(dtype: torch.dtype) -> bool:
    """Whether torch's own kernels multiply in this 16-bit dtype about as fast as in fp32, or faster.

    For float16 the answer is always no: even with AVX-512's float16 instructions, a convolution's gradient
    takes hundreds of times as long as in bfloat16. oneDNN is not asked, since it counts emulation as support.
    """
    return dtype is torch.bfloat16 and processor.bfloat16


@functools.cache
def _cpu_capabilities() -> dict[str, object]:
    return dict(torch.cpu.get_capabilities())


processor = _detect_processor()


def kernel_backend(device: torch.device) -> str:
    """Which implementation of the losses and optimizers serves a device: triton, cpu or portable."""
    return _kernel_backend(device, raw_environment.get(_KERNELS), raw_environment.get(_INTERPRET))


@functools.cache
def _kernel_backend(device: torch.device, kernels: bytes | None, interpret: bytes | None) -> str:
    if os.fsdecode(kernels or b"") == "portable":
        return "portable"
    # Triton's interpreter reads host memory, and its compiled kernels read GPU memory.
    triton_device = "cpu" if os.fsdecode(interpret or b"") == "1" else "cuda"
    if device.type == triton_device and importlib.util.find_spec("triton"):
        return "triton"
    return "cpu" if device.type == "cpu" else "portable"


def resizes_bytes_quickly() -> bool:
    """Whether torch has its vector kernel for resizing uint8 images."""
    return _CPU_VECTORS in ("AVX2", "AVX512")


def tune(device: torch.device, autotune: bool, tf32: bool | None, keep_memory: bool = True) -> None:
    """Tune torch for the device. This affects the whole process, so only commands and `fit` call it."""
    if device.type == "cpu":
        limit_threads()
        if keep_memory:
            keep_freed_memory()
    elif device.type == "cuda":
        torch.backends.cudnn.benchmark = autotune
        if tf32 is not None:
            tf32_settings.allow(tf32)
    elif tf32 is not None or not autotune:
        log_once(f"train.autotune and train.tf32 have no effect on {device.type}.", logging.INFO)


def limit_threads() -> None:
    """Use no more threads than the container or job has cores. torch counts the whole machine's."""
    if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > (cores := limits.cores_per_rank()):
        torch.set_num_threads(cores)


def keep_freed_memory() -> None:
    """Have glibc reuse what this process frees, unless the user has tuned it.

    By default glibc returns large blocks to the system, so each step on a CPU would pay for new pages.
    """
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if sys.platform == "linux" and not tuned and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        trim_threshold, mmap_max = -1, -4
        mallopt(trim_threshold, -1)
        mallopt(mmap_max, 0)


def can_pin_memory(device: torch.device) -> bool:
    return device.type in ("cuda", "xpu")


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a host tensor to the device without waiting for the work that is queued there.

    That is safe only from pinned memory, so a device that has none gets a plain copy.
    """
    if tensor.is_cpu and can_pin_memory(device):
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def seed(value: int, device: torch.device) -> None:
    """Seed torch's generators. `torch.manual_seed` would queue a call for each unused GPU backend."""
    torch.default_generator.manual_seed(value)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(value)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def peak_memory_bytes(device: torch.device) -> int:
    """The most that tensors held on an accelerator, or the process's peak resident size on a CPU."""
    if device.type in ("cuda", "xpu"):
        return torch.accelerator.max_memory_allocated(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
