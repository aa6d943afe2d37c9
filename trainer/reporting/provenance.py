"""Records how a run was started, and with what."""

import contextlib
import importlib.metadata
import json
import platform
import time
from pathlib import Path
from typing import Any

import torch

from trainer.runtime import device as hardware
from trainer.runtime import limits
from trainer.runtime.errors import typed_command
from trainer.runtime.files import write_json

_LIBRARIES = "ampclas torch torchvision triton timm hydra-core omegaconf numpy pillow safetensors".split()


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return (
        found
        | {"torch": str(torch.__version__)}
        | ({"cuda": torch.version.cuda} if torch.version.cuda else {})
    )


def record(folder: Path, device: torch.device, ranks: int, weights: dict[str, Any] | None) -> dict[str, Any]:
    """Write environment.json. The starts before a resume are kept under `earlier`.

    `weights` names the pretrained ones, if this start has loaded any.
    """
    start = {
        "started": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "command": typed_command(),
        "working_folder": str(Path.cwd()),
        "versions": versions(),
        **({"weights": weights} if weights else {}),
        "hardware": {
            "device": hardware.describe(device),
            "cpu": hardware.describe(torch.device("cpu")),
            "cores": limits.cores(),
            "free_memory_bytes": int(limits.memory_bytes()),
            "ranks": ranks,
            "system": platform.platform(),
        },
    }
    path, earlier = folder / "environment.json", []
    with contextlib.suppress(OSError, ValueError):
        before = json.loads(path.read_text(encoding="utf-8"))
        earlier = [*before.pop("earlier", []), before]
    write_json(path, start | {"earlier": earlier})
    return start
