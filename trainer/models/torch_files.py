"""Reads the tensors of a safetensors or torch file, whatever was saved beside them. No code is run."""

import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from trainer.runtime.errors import UserError, is_out_of_memory

# torch can list the classes that a file names only for its zip format. An older file may name these.
_USUAL_NAMES = (
    *("argparse.Namespace", "numpy.dtype", "numpy.ndarray"),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
)
# These would not be called either, but no trainer saves them, so the user should be told about such a file.
_HOSTILE = re.compile(r"(os|posix|nt|sys|subprocess)\..*|builtins\.(eval|exec|open|compile|__import__)")
_MAX_DEPTH = 6  # of nested dicts. A pickled dict can contain itself.


class _NoAttributes(dict):
    def update(self, *_: Any, **__: Any) -> None:
        pass


class _Placeholder:
    """Stands in for each class and function that a file names, so that none is imported or called."""

    def __new__(cls, *_: Any) -> Any:
        # torch's unpickler gives items only to its own few types, and puts any state into `__dict__`.
        instance: OrderedDict[Any, Any] = OrderedDict()
        instance.__dict__ = _NoAttributes()
        return instance


def read_tensors(path: Path, key: str) -> dict[str, Tensor]:
    """The tensors by name. The keys of nested dicts are joined by dots, as in `state_dict.fc.weight`."""
    refusal = f"{key}: {path} is not a safetensors or torch file of plain weights"
    start = _start_of(path, key)
    try:
        # A safetensors file starts with the length of its header, in 8 bytes, and then with JSON.
        content = safetensors.torch.load_file(path) if start[8:9] == b"{" else _unpickle(path)
    except UserError as error:
        raise UserError(f"{refusal}: {error}") from None
    except Exception as error:  # A damaged pickle can raise anything.
        if is_out_of_memory(error):
            raise
        if start.startswith(b"version https://git-lfs"):
            raise UserError(f"{refusal}: it is a pointer of Git LFS. Fetch it with `git lfs pull`.") from None
        raise UserError(f"{refusal}, or it is damaged. Copy or download it again.") from None
    if not (tensors := dict(_flat(content, "", 0))):
        raise UserError(f"{refusal}: it holds no state_dict. Of a whole model, save model.state_dict().")
    _require_values(tensors, f"{key}: {path}")
    return {name: value.to_dense() for name, value in tensors.items()}


def _start_of(path: Path, key: str) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(32)
    except PermissionError:
        raise UserError(
            f"{key}: you have no permission to read {path}. Ask its owner for that, or for a copy."
        ) from None
    except OSError as error:
        raise UserError(f"{key}: cannot read {path} ({error.strerror}).") from None


def _require_values(tensors: dict[str, Tensor], subject: str) -> None:
    """Raises unless the tensors hold the weights' own values, which a plain cast would keep."""
    for name, value in tensors.items():
        if value.is_meta:
            raise UserError(
                f"{subject} holds no values for {name}, which was saved from the meta device. Save the model "
                "again once its weights have been loaded."
            )
        # Weights of 8 bits or fewer mean nothing without their scales, which each library keeps differently.
        is_narrow = value.element_size() == 1 or not (value.is_floating_point() or value.is_complex())
        if value.is_quantized or (name.endswith("weight") and value.dim() > 1 and is_narrow):
            raise UserError(
                f"{subject} is quantised: {name} is {str(value.dtype).removeprefix('torch.')}. Give the "
                "floating-point weights that it was made from."
            )


def _unpickle(path: Path) -> Any:
    is_zip = zipfile.is_zipfile(path)
    if is_zip:
        _require_checksums(path)
    named = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else _USUAL_NAMES
    if hostile := sorted(filter(_HOSTILE.fullmatch, named)):
        raise UserError(f"it asks to call {hostile[0]}. Nothing in it was run.")
    # Given a path, torch would go by its suffix.
    with path.open("rb") as file, torch.serialization.safe_globals([(_Placeholder, name) for name in named]):
        return torch.load(file, map_location="cpu", weights_only=True)


def _require_checksums(path: Path) -> None:
    """torch writes a checksum for each tensor, unless it is told not to, but never reads it."""
    with zipfile.ZipFile(path) as archive:
        if any(member.CRC for member in archive.infolist()) and (damaged := archive.testzip()):
            raise UserError(f"it is damaged: the checksum of {damaged} is wrong. Copy or download it again.")


def _flat(content: Any, prefix: str, depth: int) -> Iterator[tuple[str, Tensor]]:
    if isinstance(content, list | tuple):
        # torch keeps a quantised linear layer's weight in a tuple.
        content = {
            str(index): item
            for index, item in enumerate(content)
            if isinstance(item, dict) or (isinstance(item, Tensor) and item.is_quantized)
        }
    if not isinstance(content, dict) or depth >= _MAX_DEPTH:
        return
    for name, value in content.items():
        if not isinstance(name, str):  # An optimizer's state is keyed by numbers.
            continue
        if isinstance(value, Tensor):
            yield prefix + name, value
        else:
            yield from _flat(value, f"{prefix}{name}.", depth + 1)
