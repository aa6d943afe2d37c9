"""Measures heat maps, unknown pictures and the search for wrong labels on real images.

    python -m benchmarks.field masks RUN TILES           how often a heat map's peak lies within the true mask
    python -m benchmarks.field unknown RUN FOLDER ...    the share of each folder that is called unknown
    python -m benchmarks.field labels IMAGES             how many swapped labels are found, beside cleanlab

TILES is the clone that real_sets.py names, and IMAGES has a folder for each class. `labels` needs
`pip install cleanlab`.
"""

import importlib
import random
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image
from scipy.ndimage import distance_transform_edt
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import ampclas
from benchmarks.real_sets import tiles
from trainer.data.images import find_images
from trainer.data.sources import sample_of
from trainer.features.frozen import FrozenNetwork

_NEAR = 10  # pixels
_MOST_IMAGES = 300  # of a folder, for `unknown`
_SWAPPED = 0.05


def masks(run: str, folder: str) -> None:
    model, distances, shares = ampclas.load(run), [], []
    for path, label in tiles(Path(folder)).test:
        if (mask := np.asarray(Image.open(path.with_suffix(".png")).convert("L")) > 127).any():
            heat = model.heatmaps(path, label)[0]
            distances.append(distance_transform_edt(~mask).flat[int(heat.argmax())])
            shares.append(mask.mean())
    within, near = (np.mean(np.array(distances) <= limit) for limit in (0, _NEAR))
    print(
        f"Of {len(distances)} peaks, {within:.0%} are within the mask and {near:.0%} within {_NEAR} pixels. "
        f"A random place is within it {np.mean(shares):.0%} of the time."
    )


def unknown(run: str, *folders: str) -> None:
    model, colours = ampclas.load(run, unknown=True), random.Random(0)
    greys = [(level,) * 3 for level in range(0, 256, 15)]
    fills = greys + [tuple(colours.choices(range(256), k=3)) for _ in greys]
    sets: dict[str, list] = {"blank": [Image.new("RGB", (320, 240), fill) for fill in fills]}
    for folder in folders:
        paths = list(find_images(Path(folder)))
        sets[folder] = [paths[row] for row in sample_of(len(paths), _MOST_IMAGES)]
    for name, images in sets.items():
        print(f"{name}: {np.mean([each['unknown'] for each in model.predict(images)]):.1%} of {len(images)}")


def labels(images: str) -> None:
    paths, chance = sorted(Path(images).glob("*/*")), random.Random(0)
    classes = sorted({path.parent.name for path in paths})
    swapped = set(chance.sample(paths, round(_SWAPPED * len(paths))))
    watched = mock.patch.object(FrozenNetwork, "features", autospec=True, side_effect=_noting)
    with tempfile.TemporaryDirectory() as scratch, watched:
        for number, path in enumerate(paths):
            others = [name for name in classes if name != path.parent.name]
            folder = Path(scratch, "data", chance.choice(others) if path in swapped else path.parent.name)
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, folder / f"{'wrong' if path in swapped else 'right'}{number}{path.suffix}")
        found = ampclas.check_data(
            Path(scratch, "data"), {"labels": True, "output_dir": Path(scratch, "check")}
        )

    names, given, features = (np.array(column) for column in zip(*_seen, strict=True))
    rankings = {"ampclas": [each["path"] for each in found["suspects"]]}
    quality = importlib.import_module("cleanlab.rank").get_label_quality_scores
    for strength in (0.001, 0.01, 1.0):
        head = make_pipeline(StandardScaler(), LogisticRegression(C=strength, max_iter=300))
        scores = cross_val_predict(head, features, given, cv=10, method="predict_proba")
        for method in ("self_confidence", "normalized_margin"):
            rankings[f"cleanlab, C={strength}, {method}"] = list(
                names[quality(given, scores, method=method).argsort()]
            )
    for who, ranked in rankings.items():
        hits = sum(Path(path).name.startswith("wrong") for path in ranked[: 2 * len(swapped)])
        print(f"{who}: {hits} of {len(swapped)} swapped labels are among the first {2 * len(swapped)}.")


_features, _seen = FrozenNetwork.features, list[tuple[str, int, np.ndarray]]()


def _noting(network: FrozenNetwork, images: Any, *arguments: Any) -> Any:
    """Keeps each image's path, label and features, so that the peer gets the same ones."""
    rows, features = _features(network, images, *arguments)
    _seen.extend(zip(map(images.path, rows), images.labels[rows].tolist(), features.numpy(), strict=True))
    return rows, features


if __name__ == "__main__":
    jobs: dict[str, Any] = {"masks": masks, "unknown": unknown, "labels": labels}
    jobs[sys.argv[1]](*sys.argv[2:]) if sys.argv[1:] else print(__doc__)
