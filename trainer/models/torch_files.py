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
    try:
        content = safetensors.torch.load_file(path) if path.suffix == ".safetensors" else _unpickle(path)
    except UserError as error:
        raise UserError(f"{refusal}: {error}") from None
    except Exception as error:  # A damaged pickle can raise anything.
        if is_out_of_memory(error):
            raise
        raise UserError(f"{refusal}, or it is damaged.") from None
    if not (tensors := dict(_flat(content, "", 0))):
        raise UserError(f"{refusal}: it holds no state_dict. Of a whole model, save model.state_dict().")
    return tensors


def _unpickle(path: Path) -> Any:
    is_zip = zipfile.is_zipfile(path)
    named = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else _USUAL_NAMES
    if hostile := sorted(filter(_HOSTILE.fullmatch, named)):
        raise UserError(f"it asks to call {hostile[0]}. Nothing in it was run.")
    with torch.serialization.safe_globals([(_Placeholder, name) for name in named]):
        return torch.load(path, map_location="cpu", weights_only=True)


def _flat(content: Any, prefix: str, depth: int) -> Iterator[tuple[str, Tensor]]:
    if isinstance(content, list | tuple):
        content = {str(index): item for index, item in enumerate(content) if isinstance(item, dict)}
    if not isinstance(content, dict) or depth >= _MAX_DEPTH:
        return
    for name, value in content.items():
        if not isinstance(name, str):  # An optimizer's state is keyed by numbers.
            continue
        if isinstance(value, Tensor):
            yield prefix + name, value
        else:
            yield from _flat(value, f"{prefix}{name}.", depth + 1)
