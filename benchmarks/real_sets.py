"""Four sets of real photos, each divided into images to train on, to choose by and to test on.

A benchmark takes a folder with clones of these GitHub repositories, under the names on the left. ELPV comes
with the `elpv-dataset` package. No image is kept here.

    grocery   marcusklasson/GroceryStoreDataset
    tiles     abin24/Magnetic-tile-defect-datasets.
    flowers   nairshanker/Final_RICEproject_ImageRecognition_flowers
"""

import importlib.resources
import random
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

# The exposures of one tile have close numbers in their names, also where they lie in different classes.
LARGEST_GAP_IN_A_TILE = 600

Rows = list[tuple[Path, str]]  # images with their classes


class Splits(NamedTuple):
    """A recipe is chosen by training on `small` and scoring `val`, and reported by `train` and `test`."""

    small: Rows
    val: Rows
    train: Rows
    test: Rows


def of_each_class(rows: Rows, start: int, stop: int) -> Rows:
    """The same stretch of each class's images, in a shuffled order that is always the same."""
    classes = defaultdict(list)
    for row in random.Random(0).sample(rows, len(rows)):
        classes[row[1]].append(row)
    return [row for members in classes.values() for row in members[start:stop]]


def grocery(root: Path) -> Splits:
    """As published, but every third test photo joins the few validation photos."""
    train, val, test = (
        [(path, path.parent.name) for path in sorted((root / "dataset" / split).rglob("*.jpg"))]
        for split in ("train", "val", "test")
    )
    return Splits(train, val + test[::3], train, [row for place, row in enumerate(test) if place % 3])


def flowers(root: Path) -> Splits:
    rows = [(path, path.parent.name) for path in sorted(root.glob("flower_photos/*/*.jpg"))]
    train = of_each_class(rows, 0, 100)
    return Splits(train, of_each_class(rows, 100, 200), train, of_each_class(rows, 200, 400))


def tiles(root: Path) -> Splits:
    """The tiles of each class are dealt out in turn: half to train on, a sixth to choose, a third to test."""
    parts: list[Rows] = []
    last = -LARGEST_GAP_IN_A_TILE
    for number, path in sorted((int(path.stem.split("_")[-1]), path) for path in root.glob("*/Imgs/*.jpg")):
        if number - last > LARGEST_GAP_IN_A_TILE:
            parts.append([])
        parts[-1].append((path, path.parts[-3]))
        last = number
    sizes = Counter(label for part in parts for _, label in part)
    dealt: Counter[str] = Counter()
    small: Rows = []
    val: Rows = []
    test: Rows = []
    for part in parts:
        rarest = min((label for _, label in part), key=sizes.__getitem__)
        (small, test, small, val, small, test)[dealt[rarest] % 6].extend(part)
        dealt[rarest] += 1
    return Splits(small, val, small + val, test)


def elpv_cells() -> Rows:
    """Each solar cell with its grade, from 0 for a sound one to 3."""
    data = Path(str(importlib.resources.files("elpv_dataset"))) / "data"
    records = (line.split()[:2] for line in (data / "labels.csv").read_text().splitlines())
    return [(data / path, f"grade{round(3 * float(probability))}") for path, probability in records]


def elpv(_root: Path) -> Splits:
    """Half to train on, a quarter to choose and a quarter to test."""
    cells = elpv_cells()
    rows = random.Random(0).sample(cells, len(cells))
    return Splits(rows[::2], rows[1::4], rows[::2] + rows[1::4], rows[3::4])


SETS: dict[str, Callable[[Path], Splits]] = {
    "tiles": tiles,
    "grocery": grocery,
    "flowers": flowers,
    "elpv": elpv,
}
