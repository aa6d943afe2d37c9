"""What a bug report must say about the machine, and what the machine can be asked to do."""

import importlib.util
import logging
import logging.handlers
import os
import platform
import shutil
import subprocess
import sys
from typing import Any

import torch

from trainer.reporting import provenance
from trainer.runtime import cuda_graphs, limits
from trainer.runtime import device as hardware


def facts(device_name: str) -> tuple[dict[str, Any], str]:
    """The facts, and the warning of a GPU that is present but unusable, or an empty string."""
    warnings = logging.handlers.BufferingHandler(capacity=100)
    logging.getLogger("trainer").addHandler(warnings)
    device = hardware.resolve(device_name)
    logging.getLogger("trainer").removeHandler(warnings)
    free, total = torch.cuda.mem_get_info(device) if device.type == "cuda" else (limits.memory_bytes(), None)
    driver = _ask_the_driver("driver_version")
    details: dict[str, Any] = {"system": platform.platform(), "driver": driver and driver[0]}
    details |= {"cpu": hardware.describe(torch.device("cpu")), "vectors": hardware.processor.vectors}
    if device.type == "cuda":
        details["capability"] = ".".join(map(str, torch.cuda.get_device_capability(device)))
        details |= {"gpus": torch.cuda.device_count(), "memory_gib": round((total or 0) / 2**30)}
        details |= {"cudnn": torch.backends.cudnn.version(), "rocm": torch.version.hip}
    found = {
        "name": str(device),
        "description": hardware.describe(device),
        "dtype": hardware.default_low_dtype(device),
        "free_memory_bytes": int(free),
        # In this mode a GPU serves one process at a time.
        "exclusive": device.type == "cuda" and "Exclusive_Process" in _ask_the_driver("compute_mode"),
        "lacks": _lacks(device),
        "versions": provenance.versions(),
        "details": {key: value for key, value in details.items() if value},
    }
    return found, " ".join(record.getMessage() for record in warnings.buffer)


def _ask_the_driver(field: str) -> list[str]:
    """The field's value for each NVIDIA card, or an empty list if the driver does not answer."""
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []


def low_dtypes(device: torch.device) -> list[str]:
    """The 16-bit dtypes that the device computes in, with its default first."""
    return list(dict.fromkeys([hardware.default_low_dtype(device), "float16"]))


def _lacks(device: torch.device) -> dict[str, str]:
    """Each thing that a job may need and this machine lacks, with the reason that the report gives."""
    on_cpu, on_cuda = device.type == "cpu", device.type == "cuda"
    lacks = {}
    if not cuda_graphs.are_supported(device):
        lacks["graphs"] = "CUDA graphs need a CUDA device."
    if not (on_cuda or (on_cpu and sys.platform == "linux")):
        lacks["memory cap"] = "Only a CUDA device's memory can be capped, or a CPU's on Linux."
    if sys.platform == "win32":
        lacks["ranks"] = "On Windows a run is one process."
    elif not on_cpu and torch.accelerator.device_count() < 2:
        lacks["ranks"] = "It needs two GPUs."
    if "bfloat16" not in low_dtypes(device):
        lacks["bfloat16"] = "This device has no bfloat16 arithmetic."
    if on_cpu:
        lacks["float16"] = "On a CPU, torch.autocast takes minutes for a step in float16."
    usual_compiler = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
    if on_cpu and not shutil.which(os.environ.get("CXX", usual_compiler)):
        lacks["compiler"] = "On a CPU, torch.compile needs a C++ compiler, and none is installed."
    if on_cuda and not (
        importlib.util.find_spec("triton") and torch.cuda.get_device_capability(device) >= (7, 0)
    ):
        lacks["compiler"] = "torch.compile needs Triton, and a GPU of compute capability 7.0 or more."
    return lacks
