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
from trainer.runtime import shell
from trainer.runtime.errors import UserError, first_line
from trainer.runtime.files import replacing
from trainer.runtime.literals import for_override

log = logging.getLogger(__name__)

FORMAT_VERSION = 3  # 1 had no checksums, and 2 no state of users' own parts
SECTIONS = ("model", "loss", "optimizer", "ema", "callbacks", "split", "scores", "batch")
_HEADER_KEY, _CHECKSUMS_KEY = "ampclas", "ampclas_crc32"


class DamagedCheckpointError(UserError):
    def __init__(self, key: str, path: Path, reason: str) -> None:
        super().__init__(f"{key}: {path} is damaged or is no checkpoint ({reason}).")
        self.path = path


@dataclass
class Checkpoint:
    """`tensors` has the sections `model` (fp32) and `loss`. To resume: `optimizer`, `ema` and `callbacks`."""

    config: TrainConfig
    classes: list[str]
    preprocessing: Preprocessing
    state: dict[str, Any]
    tensors: dict[str, dict[str, Tensor]]
    path: Path = dataclasses.field(default_factory=Path)

    def save(self, path: Path, previous: Path | None = None) -> None:
        """The file that was at `path` is kept as `previous`."""
        header = {"format_version": FORMAT_VERSION, "classes": self.classes, "state": self.state}
        header |= {"config": to_plain(self.config), "preprocessing": to_plain(self.preprocessing)}
        text = json.dumps(header)
        sections = {section: on_host(part) for section, part in self.tensors.items()}
        checksums = {section: _checksum(part) for section, part in sections.items()}
        checksums["header"] = zlib.crc32(text.encode())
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
        if header["format_version"] >= 2 or _CHECKSUMS_KEY in metadata:
            stored = json.loads(metadata[_CHECKSUMS_KEY])
            found = {section: _checksum(part) for section, part in tensors.items()}
            found["header"] = zlib.crc32(metadata[_HEADER_KEY].encode())
            if wrong := [part for part, checksum in found.items() if checksum != stored.get(part, 0)]:
                raise DamagedCheckpointError(key, path, f"the checksum of its {wrong[0]} is wrong")
        config, preprocessing = (
            parse(TrainConfig, header["config"]),
            parse(Preprocessing, header["preprocessing"]),
        )
        stands_in = preferred == "best" != path.stem and Path(given).expanduser().is_dir()
        if stands_in and header["state"].get("best"):
            log.warning(f"{key}: {given} has lost its best checkpoint, so {path.name} is used instead.")
        return Checkpoint(config, header["classes"], preprocessing, header["state"], tensors, path)
    except PermissionError as error:
        raise UserError(f"{key}: cannot read {path} ({first_line(error)}).") from None
    except (OSError, KeyError, TypeError, json.JSONDecodeError, safetensors.SafetensorError) as error:
        raise DamagedCheckpointError(key, path, first_line(error)) from None


def load_to_resume(given: str, fall_back: bool) -> tuple[Checkpoint, Path | None]:
    """The checkpoint, and the damaged one that it stands in for."""
    try:
        return load(given, "resume", "last", SECTIONS), None
    except DamagedCheckpointError as error:
        previous = error.path.with_stem("previous")
        if error.path.stem != "last" or not previous.is_file():
            raise
        if not fall_back:
            override = shell.quote(f"resume={for_override(str(previous))}")
            raise UserError(f"{error} To go on from the one before, use {override}") from None
        log.warning(f"{error} Falling back to {previous}.")
        return load(str(previous), "resume", "last", SECTIONS), error.path


def _locate(path: Path, key: str, preferred: str) -> Path:
    # A run that stopped before its first evaluation has no best checkpoint.
    names = dict.fromkeys((preferred, "last", "previous", "overflow"))
    candidates = [path, Path(f"{path}.safetensors")]
    candidates += [place for name in names for place in (path_in(path, name), path / f"{name}.safetensors")]
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    problem = "holds no checkpoint" if path.exists() else "does not exist"
    raise UserError(f"{key}: {path} {problem}. Give a run folder, or a file in its checkpoints/.")
