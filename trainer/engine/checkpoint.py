"""Checkpoints: one safetensors file each, with everything else as JSON in its header."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from trainer.config.schema import parse, to_plain
from trainer.config.train import TrainConfig
from trainer.data.pipeline import Preprocessing
from trainer.errors import UserError, first_line
from trainer.reporting.files import replacing

FORMAT_VERSION = 1
_HEADER_KEY = "ampclas"


@dataclass
class Checkpoint:
    """`tensors` has the sections `model` (fp32) and, in one that can be resumed, `optimizer` and `ema`."""

    config: TrainConfig
    classes: list[str]
    preprocessing: Preprocessing
    state: dict[str, Any]
    tensors: dict[str, dict[str, Tensor]]
    path: Path = dataclasses.field(default_factory=Path)

    def save(self, path: Path) -> None:
        header = {"format_version": FORMAT_VERSION, "classes": self.classes, "state": self.state}
        header |= {"config": to_plain(self.config), "preprocessing": to_plain(self.preprocessing)}
        flat = {
            f"{section}/{name}": value
            for section, part in self.tensors.items()
            for name, value in part.items()
        }
        save_tensors(flat, path, {_HEADER_KEY: json.dumps(header)})


def save_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    # Copies, because safetensors refuses tied weights and views.
    own = {
        name: value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, value in tensors.items()
    }
    with replacing(path) as scratch:
        try:
            safetensors.torch.save_file(own, scratch, {"format": "pt", **(metadata or {})})
        except safetensors.SafetensorError as error:
            raise OSError(first_line(error)) from None


def path_in(run: Path, which: str) -> Path:
    return run / "checkpoints" / f"{which}.safetensors"


def is_checkpoint(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "pt") as file:
            return _HEADER_KEY in (file.metadata() or {})
    except (OSError, safetensors.SafetensorError):
        return False


def load(given: str, key: str, preferred: str = "best", sections: tuple[str, ...] = ("model",)) -> Checkpoint:
    """Open a checkpoint file, or the `preferred` one of a run folder."""
    path = _locate(Path(given).expanduser(), key, preferred)
    tensors: dict[str, dict[str, Tensor]] = {section: {} for section in sections}
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if _HEADER_KEY not in metadata:
                raise UserError(
                    f"{key}: {path} holds bare weights. Give its run folder, or a file in checkpoints/."
                )
            header = json.loads(metadata[_HEADER_KEY])
            if header["format_version"] > FORMAT_VERSION:
                raise UserError(
                    f"{key}: {path} has format {header['format_version']}, and this ampclas reads up to "
                    f"{FORMAT_VERSION}. Upgrade ampclas."
                )
            for name in file.keys():  # noqa: SIM118
                section, _, rest = name.partition("/")
                if section in tensors:
                    tensors[section][rest] = file.get_tensor(name)
        config, preprocessing = (
            parse(TrainConfig, header["config"]),
            parse(Preprocessing, header["preprocessing"]),
        )
        return Checkpoint(config, header["classes"], preprocessing, header["state"], tensors, path)
    except (OSError, KeyError, json.JSONDecodeError, safetensors.SafetensorError) as error:
        raise UserError(f"{key}: {path} is damaged or is no checkpoint ({first_line(error)}).") from None


def _locate(path: Path, key: str, preferred: str) -> Path:
    # A run that stopped before its first evaluation has no best checkpoint.
    names = dict.fromkeys((preferred, "last", "overflow"))
    candidates = [path, Path(f"{path}.safetensors")]
    candidates += [place for name in names for place in (path_in(path, name), path / f"{name}.safetensors")]
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    problem = "holds no checkpoint" if path.exists() else "does not exist"
    raise UserError(f"{key}: {path} {problem}. Give a run folder, or a file in its checkpoints/.")
