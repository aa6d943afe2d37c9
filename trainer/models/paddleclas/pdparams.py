"""Reads a `.pdparams` file without Paddle. The file is a pickle, and only its arrays are unpickled."""

import pickle
import re
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.runtime.errors import UserError, is_out_of_memory

SUFFIXES = (".pdparams", ".pdema")
_SLICED = "UnpackBigParamInfor@@"  # Protocols 2 and 3 cannot hold a large array in one piece.
_NUMBERS = frozenset("f2 f4 f8 u1 u2 i1 i2 i4 i8 b1".split())


class _Dtype:
    """Stands in for `numpy.dtype`, whose pickled state would let a hostile file point into memory."""

    def __init__(self, code: str, *_: Any) -> None:
        if code not in _NUMBERS:
            raise UserError(f"it holds an array of {code!r}, not of numbers")
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = ">" if state[1] == ">" else "<"


class _Array:
    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, fortran, data = state
        flat = np.frombuffer(data, dtype.order + dtype.code)
        self.tensor = _tensor(flat.reshape(shape, order="F" if fortran else "C"))


def _tensor(array: np.ndarray) -> Tensor:
    tensor = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.uint16 else tensor  # numpy has no bfloat16.


def _latin1(text: str, _: str) -> bytes:
    return text.encode("latin1")


_ALLOWED: dict[str, Any] = {
    "numpy.ndarray": _Array,
    "numpy.dtype": _Dtype,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy._core.multiarray._reconstruct": _Array,
    "_codecs.encode": _latin1,
    "collections.OrderedDict": OrderedDict,
    "builtins.tuple": tuple,
    "__builtin__.tuple": tuple,
}


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (found := _ALLOWED.get(f"{module}.{name}")) is None:
            raise UserError(
                f"it asks to call {module}.{name}, and only arrays are read. Nothing in it was run"
            )
        # A pickle can set attributes on what is returned here, so it gets a throwaway function.
        return lambda *arguments: found(*arguments)


def is_plain_pickle(path: Path) -> bool:
    """Whether the file starts with a pickled dict, as Paddle's do and torch's and safetensors' do not."""
    with path.open("rb") as file:
        return re.match(rb"\x80([\x02\x03]|[\x04\x05]\x95.{8})[}c\x8c]", file.read(12), re.DOTALL) is not None


def read_pdparams(path: Path, key: str) -> dict[str, Tensor]:
    """The tensors under Paddle's names and in its layout. Nested dicts' keys are joined by dots."""
    try:
        with path.open("rb") as file:
            tensors = dict(_flat(_ArraysOnly(file, encoding="latin1").load(), ""))
    except UserError as error:
        raise UserError(f"{key}: {path} is not a file of plain Paddle weights: {error}.") from None
    except OSError as error:
        raise UserError(f"{key}: cannot read {path} ({error.strerror}).") from None
    except Exception as error:  # A damaged pickle can raise anything.
        cause = "too large for the memory" if is_out_of_memory(error) else "truncated"
        raise UserError(
            f"{key}: {path} is {cause} or damaged, or is not a .pdparams file. Copy or download it again."
        ) from None
    if not tensors:
        raise UserError(f"{key}: {path} holds no weights. Give a .pdparams file of a model's state_dict.")
    return tensors


def _flat(content: Any, prefix: str) -> Iterator[tuple[str, Tensor]]:
    if not isinstance(content, dict):
        return
    for name, layout in content.pop(_SLICED, {}).items():
        whole = torch.cat([content.pop(part).tensor for part in layout["slices"]])
        yield prefix + name, whole.reshape(layout["OriginShape"])
    for name, value in content.items():
        if isinstance(value, tuple) and len(value) == 2:  # A nested dict's arrays come with a name.
            value = value[1]
        if isinstance(value, _Array):
            yield f"{prefix}{name}", value.tensor
        else:
            yield from _flat(value, f"{prefix}{name}.")
