"""Checkpoints: one safetensors file each, with everything else as JSON in its header."""

import base64
import contextlib
import dataclasses
import json
import stat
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
from trainer.runs import migrations, withheld
from trainer.runs.folders import WEIGHTS_FILE, checkpoint_in, summary_in
from trainer.runtime.errors import UserError, first_line
from trainer.runtime.files import replacing

FORMAT_VERSION = 4
SECTIONS = ("model", "loss", "optimizer", "ema", "callbacks", "split", "scores", "batch")
_HEADER_KEY = "ampclas"
_CHECKSUMS_KEY = "ampclas_crc32"
# A file of final weights has only the model's tensors, so its other sections are under this key, as base64.
_PACKED_KEY = "ampclas_sections"
_MAX_PACKED_BYTES = 60_000_000  # safetensors allows a header of 100 MB, and base64 adds a third.
_STATE_OF_WEIGHTS = ("weights", "steps", "heals", "best", "last", "thresholds")
_STATE_OF_OWN_PARTS = ("callbacks", "optimizer")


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
    # For an ensemble, the config of each of its models. Its own is the first one's, but for the data and amp.
    members: list[TrainConfig] = dataclasses.field(default_factory=list)

    @property
    def folder(self) -> Path:
        """The run's folder, or the folder that the file was copied to."""
        return _folder_of(self.path)

    @property
    def identity(self) -> str:
        """A checksum of the weights. It tells models apart, and says nothing of where they are."""
        return f"{_checksum(self.tensors['model']):08x}"

    def best_of_the_run(self) -> dict[str, Any] | None:
        """The `step` and the `weights` of the run's best evaluation, which may be later than this file."""
        known = (self.state.get("best"), summary_in(self.folder).get("best"))
        records = [each for each in known if isinstance(each, dict) and "step" in each]
        return max(records, key=lambda best: best["step"], default=None)

    def has_the_weights_of(self, best: dict[str, Any]) -> bool:
        """`best` is a record of an evaluation. Older ones lack the `identity` of their weights."""
        if best.get("identity") and "model" in self.tensors:
            return best["identity"] == self.identity
        return (best["step"], best.get("weights")) == (self.state["steps"], self.state["weights"])

    def save(self, path: Path, previous: Path | None = None) -> None:
        """The file that was at `path` is kept as `previous`."""
        sections = {section: on_host(part) for section, part in self.tensors.items()}
        _write(_flat(sections), path, self._metadata(self.state, sections, path), previous)

    def save_weights(self, path: Path) -> None:
        """Writes a file that the plain model can load, and that still opens as a run. It cannot resume."""
        sections = {name: on_host(self.tensors.get(name, {})) for name in ("model", "split", "loss")}
        state = {key: self.state[key] for key in _STATE_OF_WEIGHTS if key in self.state}
        packed: dict[str, Tensor] = {}
        for section in ("split", "loss"):
            more = packed | _flat({section: sections[section]})
            if sum(value.nbytes for value in more.values()) <= _MAX_PACKED_BYTES:
                packed = more
        text = base64.b64encode(safetensors.torch.save(packed)).decode()
        _write(sections["model"], path, self._metadata(state, sections, path) | {_PACKED_KEY: text})

    def _metadata(
        self, state: dict[str, Any], sections: dict[str, dict[str, Tensor]], path: Path
    ) -> dict[str, str]:
        hider = withheld.Hider()
        state = state | {part: hider.state(state[part]) for part in _STATE_OF_OWN_PARTS if part in state}
        header = {"format_version": FORMAT_VERSION, "classes": self.classes, "state": state}
        header |= {"config": hider.config(self.config), "preprocessing": to_plain(self.preprocessing)}
        header |= {"members": list(map(hider.config, self.members))} if self.members else {}
        hider.remember(_folder_of(path))
        text = json.dumps(header)
        return {_HEADER_KEY: text, _CHECKSUMS_KEY: json.dumps(_checksums(text, sections))}


def _folder_of(path: Path) -> Path:
    return path.parent.parent if path.parent.name == "checkpoints" else path.parent


def _flat(sections: dict[str, dict[str, Tensor]]) -> dict[str, Tensor]:
    return {f"{section}/{name}": value for section, part in sections.items() for name, value in part.items()}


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
    """Whether this file opens as a run."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return _HEADER_KEY in (file.metadata() or {}) or _checkpoint_beside(path) is not None
    except (OSError, safetensors.SafetensorError):
        return False


def load(given: str, key: str, preferred: str = "best", sections: tuple[str, ...] = ("model",)) -> Checkpoint:
    """Read a checkpoint file, or the `preferred` one of a run folder. Other packages use `open_run`."""
    place = Path(given).expanduser()
    path = _locate(place, key, preferred)
    try:
        path.open("rb").close()  # safetensors reports a file that may not be read as a missing one.
        saved = _read(path, key, sections)
    except PermissionError as error:
        raise _not_allowed(key, error) from None
    except (OSError, KeyError, TypeError, json.JSONDecodeError, safetensors.SafetensorError) as error:
        raise DamagedCheckpointError(key, path, first_line(error)) from None
    stands_in = preferred == "best" and path.stem != "best" and place.is_dir()
    if stands_in and (best := saved.best_of_the_run()) and not saved.has_the_weights_of(best):
        raise UserError(
            f"{key}: {given} has lost checkpoints/best.safetensors, with the best weights, from step "
            f"{best['step']}. Put that file back. To use other weights, name their file: {path}"
        )
    if stands_in and saved.state.get("last") and not saved.best_of_the_run():
        raise UserError(
            f"{key}: {given} has no best weights, since no evaluation gave finite outputs. "
            f"To open its last weights all the same, name their file: {path}"
        )
    return saved


def _not_allowed(key: str, error: PermissionError) -> UserError:
    return UserError(
        f"{key}: you have no permission to read {error.filename}. Ask its owner for that, or for a copy."
    )


def _read(path: Path, key: str, sections: tuple[str, ...]) -> Checkpoint:
    tensors: dict[str, dict[str, Tensor]] = {section: {} for section in sections}
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        if not {_HEADER_KEY, _CHECKSUMS_KEY} & set(metadata):
            return _read_bare_weights(path, key, sections)
        header = json.loads(metadata[_HEADER_KEY])
        if header["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{key}: {path} has format {header['format_version']}, and this ampclas reads up to "
                f"{FORMAT_VERSION}. Upgrade ampclas."
            )
        for name in file.keys():  # noqa: SIM118
            section, rest = ("model", name) if _PACKED_KEY in metadata else name.partition("/")[::2]
            if section in tensors:
                # Without the copy the file stays mapped, and Windows then refuses to replace it.
                tensors[section][rest] = file.get_tensor(name).clone()
    if _PACKED_KEY in metadata:
        _unpack(metadata, tensors, path, key)
    if migrations.has_checksums(header["format_version"]) or _CHECKSUMS_KEY in metadata:
        stored = json.loads(metadata[_CHECKSUMS_KEY])
        for part, checksum in _checksums(metadata[_HEADER_KEY], tensors).items():
            if checksum != stored.get(part, 0):
                raise DamagedCheckpointError(key, path, f"the checksum of its {part} is wrong")
    config, *members = (
        withheld.restored_config(migrations.current_config(each), _folder_of(path))
        for each in (header["config"], *header.get("members", ()))
    )
    preprocessing = parse(Preprocessing, header["preprocessing"])
    state = migrations.current_state(header["state"])
    for part in state.keys() & _STATE_OF_OWN_PARTS:
        state[part] = withheld.restored_state(state[part], _folder_of(path))
    return Checkpoint(config, header["classes"], preprocessing, state, tensors, path, members)


def _unpack(metadata: dict[str, str], tensors: dict[str, dict[str, Tensor]], path: Path, key: str) -> None:
    """Fills in the sections of `tensors` that a file of final weights has besides the model."""
    try:
        packed = safetensors.torch.load(base64.b64decode(metadata[_PACKED_KEY]))
    except ValueError as error:
        raise DamagedCheckpointError(key, path, first_line(error)) from None
    for name, value in packed.items():
        section, _, rest = name.partition("/")
        if section in tensors:
            tensors[section][rest] = value
    checksums = json.loads(metadata[_CHECKSUMS_KEY])
    if too_large := tuple(name for name, part in tensors.items() if checksums.get(name) and not part):
        last = checkpoint_in(path.parent, "last")
        if not last.is_file():
            raise UserError(f"{key}: {path} had no room for the run's {too_large[0]}. Give a checkpoint.")
        tensors |= _read(last, key, too_large).tensors


def _checkpoint_beside(path: Path) -> Path | None:
    """A checkpoint of the run whose final weights `path` is."""
    places = (checkpoint_in(path.parent, name) for name in ("last", "previous", "best"))
    return next(filter(Path.is_file, places), None) if path.name == WEIGHTS_FILE else None


def _read_bare_weights(path: Path, key: str, sections: tuple[str, ...]) -> Checkpoint:
    """Final weights that were saved without a header take that of their run's checkpoints."""
    if (beside := _checkpoint_beside(path)) is None:
        raise UserError(f"{key}: {path} holds bare weights. Give its run folder, or a file in checkpoints/.")
    run = _read(beside, key, tuple({"split", "loss"}.intersection(sections)))
    tensors = {section: run.tensors.get(section, {}) for section in sections}
    if "model" in sections:
        tensors["model"] = on_host(safetensors.torch.load_file(path))
    steps = summary_in(path.parent).get("steps", run.state["steps"])
    state = {"weights": "raw", "steps": steps, "heals": run.state["heals"], "best": run.state.get("best")}
    return dataclasses.replace(run, state=state, tensors=tensors, path=path)


def _locate(path: Path, key: str, preferred: str) -> Path:
    def named(*names: str) -> list[Path]:
        return [
            place for name in names for place in (checkpoint_in(path, name), path / f"{name}.safetensors")
        ]

    # A run that stopped before its first evaluation has no best checkpoint.
    final = [path / WEIGHTS_FILE] if preferred == "best" else []
    candidates = [path, *named(preferred, "last"), *final, *named("previous", "overflow")]
    # A file may be named without its suffix, but a run folder of that very name comes first.
    for candidate in [*candidates, Path(f"{path}.safetensors")]:
        try:
            if stat.S_ISREG(candidate.stat().st_mode):
                return candidate
        except PermissionError as error:
            raise _not_allowed(key, error) from None
        except OSError:
            continue
    problem = "holds no checkpoint" if path.exists() else "does not exist"
    raise UserError(f"{key}: {path} {problem}. Give a run folder, or a file in its checkpoints/.")
