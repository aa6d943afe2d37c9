"""Checkpoints: one safetensors file each, with everything else as JSON in its header."""

import contextlib
import dataclasses
import json
import logging
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from trainer.config.schema import parse, to_plain
from trainer.config.train import TrainConfig
from trainer.data.transforms.pipeline import Preprocessing
from trainer.runs import migrations
from trainer.runs.folders import checkpoint_in
from trainer.runtime.errors import UserError, first_line
from trainer.runtime.files import replacing

log = logging.getLogger(__name__)

FORMAT_VERSION = 3
SECTIONS = ("model", "loss", "optimizer", "ema", "callbacks", "split", "scores", "batch")
_HEADER_KEY = "ampclas"
_CHECKSUMS_KEY = "ampclas_crc32"


class DamagedCheckpointError(UserError):
    def __init__(self, key: str, path: Path, reason: str) -> None:
        super().__init__(f"{key}: {path} is damaged or is no checkpoint ({reason}).")
        self.path = path


@dataclass
class Checkpoint:
    """`tensors` holds some of the `SECTIONS`, each with its tensors by name. The model's are in fp32."""

    config: TrainConfig
    classes: list[str]
    preprocessing: Preprocessing
    state: dict[str, Any]
    tensors: dict[str, dict[str, Tensor]]
    path: Path = dataclasses.field(default_factory=Path)

    @property
    def folder(self) -> Path:
        """The run's folder, unless the file has been taken out of its checkpoints/."""
        return self.path.parent.parent

    @property
    def identity(self) -> str:
        """A checksum of the weights. It tells models apart, and says nothing of where they are."""
        return f"{_checksum(self.tensors['model']):08x}"

    def save(self, path: Path, previous: Path | None = None) -> None:
        """The file that was at `path` is kept as `previous`."""
        header = {"format_version": FORMAT_VERSION, "classes": self.classes, "state": self.state}
        header |= {"config": to_plain(self.config), "preprocessing": to_plain(self.preprocessing)}
        text = json.dumps(header)
        sections = {section: on_host(part) for section, part in self.tensors.items()}
        checksums = _checksums(text, sections)
        flat = {
            f"{section}/{name}": value for section, part in sections.items() for name, value in part.items()
        }
        _write(flat, path, {_HEADER_KEY: text, _CHECKSUMS_KEY: json.dumps(checksums)}, previous)


def save_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    _write(on_host(tensors), path, metadata or {})


def on_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    # Copies, because safetensors refuses tied weights and views.
    return {
        name: value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, value in tensors.items()
    }


def _checksums(header: str, sections: dict[str, dict[str, Tensor]]) -> dict[str, int]:
    of_sections = {section: _checksum(part) for section, part in sections.items()}
    return of_sections | {"header": zlib.crc32(header.encode())}


def _checksum(tensors: dict[str, Tensor]) -> int:
    total = 0
    for name, value in sorted(tensors.items()):
        total = zlib.crc32(f"{name} {value.dtype} {list(value.shape)}".encode(), total)
        if value.numel():
            total = zlib.crc32(value.reshape(-1).view(torch.uint8).numpy().data, total)
    return total


def _write(
    tensors: dict[str, Tensor], path: Path, metadata: dict[str, str], previous: Path | None = None
) -> None:
    with replacing(path, previous) as scratch:
        scratch.touch()
        mode = scratch.stat().st_mode
        try:
            safetensors.torch.save_file(tensors, scratch, {"format": "pt", **metadata})
        except safetensors.SafetensorError as error:
            raise OSError(first_line(error)) from None
        with contextlib.suppress(OSError):
            scratch.chmod(mode)  # safetensors makes its files private, whatever the umask.


def is_checkpoint(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "pt") as file:
            return _HEADER_KEY in (file.metadata() or {})
    except (OSError, safetensors.SafetensorError):
        return False


def load(given: str, key: str, preferred: str = "best", sections: tuple[str, ...] = ("model",)) -> Checkpoint:
    """Read a checkpoint file, or the `preferred` one of a run folder. Other packages use `open_run`."""
    place = Path(given).expanduser()
    path = _locate(place, key, preferred)
    try:
        saved = _read(path, key, sections)
    except PermissionError as error:
        raise UserError(f"{key}: cannot read {path} ({first_line(error)}).") from None
    except (OSError, KeyError, TypeError, json.JSONDecodeError, safetensors.SafetensorError) as error:
        raise DamagedCheckpointError(key, path, first_line(error)) from None
    if preferred == "best" and path.stem != "best" and place.is_dir() and saved.state.get("best"):
        log.warning(f"{key}: {given} has lost its best checkpoint, so {path.name} is used instead.")
    return saved


def _read(path: Path, key: str, sections: tuple[str, ...]) -> Checkpoint:
    tensors: dict[str, dict[str, Tensor]] = {section: {} for section in sections}
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        if not {_HEADER_KEY, _CHECKSUMS_KEY} & set(metadata):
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
                # Without the copy the file stays mapped, and Windows then refuses to replace it.
                tensors[section][rest] = file.get_tensor(name).clone()
    if migrations.has_checksums(header["format_version"]) or _CHECKSUMS_KEY in metadata:
        stored = json.loads(metadata[_CHECKSUMS_KEY])
        for part, checksum in _checksums(metadata[_HEADER_KEY], tensors).items():
            if checksum != stored.get(part, 0):
                raise DamagedCheckpointError(key, path, f"the checksum of its {part} is wrong")
    config = parse(TrainConfig, header["config"])
    preprocessing = parse(Preprocessing, header["preprocessing"])
    state = migrations.current_state(header["state"])
    return Checkpoint(config, header["classes"], preprocessing, state, tensors, path)


def _locate(path: Path, key: str, preferred: str) -> Path:
    # A run that stopped before its first evaluation has no best checkpoint.
    names = dict.fromkeys((preferred, "last", "previous", "overflow"))
    candidates = [path, Path(f"{path}.safetensors")]
    candidates += [
        place for name in names for place in (checkpoint_in(path, name), path / f"{name}.safetensors")
    ]
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    problem = "holds no checkpoint" if path.exists() else "does not exist"
    raise UserError(f"{key}: {path} {problem}. Give a run folder, or a file in its checkpoints/.")
