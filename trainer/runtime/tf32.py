"""Whether torch computes fp32 products in fp32, or rounds their operands to TF32 or bfloat16 first.

These settings are the whole process's. torch has an old and a new set of them, and refuses to read the old
ones while the two disagree, so both are always written.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import backends

_backends: Any = backends  # Their settings have no annotations.
_OF_THE_CPU = (_backends.mkldnn.matmul, _backends.mkldnn.conv, _backends.mkldnn.rnn)
_OF_CUDA = (_backends.cuda.matmul, _backends.cudnn.conv, _backends.cudnn.rnn)
_ALL = (*_OF_THE_CPU, *_OF_CUDA)
_lock = threading.RLock()


class _Settings(NamedTuple):
    new: list[str]  # the value of each of `_ALL`
    matmul: str  # the old setting of matrix products
    cudnn: bool  # the old setting of convolutions


def allow(allowed: bool) -> None:
    """Let CUDA use TF32 or not, from now on. The CPU gets true fp32."""
    torch.set_float32_matmul_precision("highest")
    backends.cuda.matmul.allow_tf32 = backends.cudnn.allow_tf32 = allowed
    for setting in _OF_CUDA:
        setting.fp32_precision = "tf32" if allowed else "ieee"
    for setting in _OF_THE_CPU:
        setting.fp32_precision = "ieee"


@contextlib.contextmanager
def restored() -> Iterator[None]:
    """After the block, the settings are what they were before it."""
    before = _read()
    try:
        yield
    finally:
        if _read() != before:
            torch.set_float32_matmul_precision(before.matmul)
            backends.cudnn.allow_tf32 = before.cudnn
            _write_new(before.new)


@contextlib.contextmanager
def only_if(allowed: bool, device: torch.device) -> Iterator[None]:
    """In the block, the device computes in true fp32, or in TF32 if that is `allowed` and it has it."""
    if device.type != "cuda" and all(each.fp32_precision in ("none", "ieee") for each in _OF_THE_CPU):
        yield
        return
    with _lock, restored():  # Otherwise one thread could take another's settings for the caller's.
        allow(allowed)
        yield


def _read() -> _Settings:
    new = [setting.fp32_precision for setting in _ALL]
    with contextlib.suppress(RuntimeError):
        return _Settings(new, torch.get_float32_matmul_precision(), backends.cudnn.allow_tf32)
    # The caller has set only the new ones. Beside "ieee", cuDNN's old setting is refused only if it is on.
    _write_new(["ieee"] * len(_ALL))
    matmul, cudnn = torch.get_float32_matmul_precision(), True
    with contextlib.suppress(RuntimeError):
        cudnn = backends.cudnn.allow_tf32
    _write_new(new)
    return _Settings(new, matmul, cudnn)


def _write_new(values: list[str]) -> None:
    for setting, value in zip(_ALL, values, strict=True):
        setting.fp32_precision = "none"  # A setting that followed a more general one goes on doing so.
        if setting.fp32_precision != value:
            setting.fp32_precision = value
