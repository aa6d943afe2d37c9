"""Compares `model=paddleclas` with logits that were recorded from PaddleClas itself.

A recording lists a model's tensors, with a recipe that draws them and an input, and holds Paddle's logits.
"""

import argparse
import json
import lzma
import pickle
import sys
import tempfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainer.models.paddleclas_api import paddleclas_model
from trainer.runtime.errors import UserError

RECORDINGS = Path(__file__).parent.parent / "tests" / "weights" / "recordings"
TOLERANCE = 1e-4

Recording = dict[str, Any]


def read(path: Path) -> Recording:
    return json.loads(lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes())


def _noise(key: str, shape: Any) -> np.ndarray:
    return np.random.RandomState(zlib.crc32(key.encode())).uniform(-1, 1, shape)


def arrays_of(recording: Recording) -> dict[str, np.ndarray]:
    """A tensor without a centre is one that the model computes."""
    return {
        key: (np.zeros(shape) if centre is None else centre + spread * _noise(key, shape)).astype(dtype)
        for key, shape, dtype, centre, spread in recording["tensors"]
    }


def images_of(recording: Recording) -> torch.Tensor:
    side = recording["side"]
    cells = _noise("cells", (2, 3, 4, 4)).repeat(side // 4, 2).repeat(side // 4, 3)
    return torch.from_numpy(_noise("input", (2, 3, side, side)) + 2 * cells).float()


def save(arrays: dict[str, Any], path: Path) -> Path:
    """As `paddle.save` does."""
    with path.open("wb") as file:
        pickle.dump(
            arrays | {"StructuredToParameterName@@": dict.fromkeys(arrays, "param_0")}, file, protocol=4
        )
    return path


def model_of(recording: Recording, weights: Path) -> torch.nn.Module:
    name, classes, options = recording["architecture"], recording["class_num"], recording.get("options", {})
    return paddleclas_model(name, classes, weights, image_size=recording["side"], **options)


@torch.no_grad()
def difference(recording: Recording, model: torch.nn.Module) -> float:
    return float((model(images_of(recording)) - torch.tensor(recording["logits"])).abs().max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, default=[RECORDINGS], help="recordings, or folders")
    given = parser.parse_args().paths
    paths = [each for path in given for each in (sorted(path.glob("*.json*")) if path.is_dir() else [path])]
    # tiny.json describes sample files, and no architecture of PaddleClas.
    differences = [_compare(path) for path in paths if path.stem != "tiny"]
    passed = [each for each in differences if each <= TOLERANCE]
    print(f"{len(passed)} of {len(differences)} are within {TOLERANCE:g}; at most {max(passed or [0]):.1e}.")
    sys.exit(not passed or len(passed) < len(differences))


def _compare(path: Path) -> float:
    recording = read(path)
    with tempfile.TemporaryDirectory() as folder:
        try:
            weights = save(arrays_of(recording), Path(folder) / "model.pdparams")
            found = difference(recording, model_of(recording, weights))
        except UserError as error:
            print(f"{path.name:56}{error}", flush=True)
            return float("inf")
    print(f"{path.name:56}{found:.1e}{'' if found <= TOLERANCE else '  differs'}", flush=True)
    return found


if __name__ == "__main__":
    main()
