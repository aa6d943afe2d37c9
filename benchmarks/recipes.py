"""Fine-tunes ResNet-18 on three real sets, with the default recipe and with others.

The folder holds clones of these GitHub repositories, under the names on the left. None is kept here.

    grocery   marcusklasson/GroceryStoreDataset
    tiles     abin24/Magnetic-tile-defect-datasets.
    flowers   nairshanker/Final_RICEproject_ImageRecognition_flowers
"""

import argparse
import random
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import ampclas
from benchmarks.peers import CROP_AND_FLIP

RECIPES = {
    "default": [],
    "crop": [*CROP_AND_FLIP, "optimizer.head_lr_multiplier=1"],
    "crop_without_flip": ["data.train_transforms=[{name:random_resized_crop,scale:[0.5,1]}]"],
    "fast_head": ["optimizer.head_lr_multiplier=10"],
    "shrink": ["data.train_transforms=[random_shrink]"],
    "letterbox": ["data.train_transforms=[letterbox]", "data.eval_transforms=[letterbox]"],
}
SHARED = [
    "experiment=finetune",
    "data=list",
    "model.name=resnet18.a1_in1k",
    "device=cpu",
    "data.cache=true",
    "data.workers=0",
    "eval.metrics=[f1]",
    "eval.thumbnails=false",
]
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


SETS: dict[str, Callable[[Path], Splits]] = {"tiles": tiles, "grocery": grocery, "flowers": flowers}


def scores(root: Path, train: Rows, scored: Rows, keys: list[str]) -> dict[str, float]:
    """The scores of a run's last weights on the `scored` images."""
    classes = sorted({label for _, label in train})
    with tempfile.TemporaryDirectory() as folder:
        for name, rows in (("train", train), ("val", scored)):
            lines = (f"{path.relative_to(root).as_posix()}\t{classes.index(label)}\n" for path, label in rows)
            Path(folder, f"{name}.txt").write_text("".join(lines), encoding="utf-8")
        lists = [f"data.{name}_list={folder}/{name}.txt" for name in ("train", "val")]
        return ampclas.train(*SHARED, f"data.root={root}", *lists, *keys, f"output_dir={folder}/run")["val"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=["crop", "default"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--size", type=int, default=96)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--choose", action="store_true", help="score the validation images, not the test's")
    options = parser.parse_args()
    # Only the last epoch is scored, so the scored images choose no checkpoint.
    keys = [f"train.epochs={options.epochs}", f"eval.every={options.epochs}"]
    keys += [f"data.image_size={options.size}", f"train.batch_size={options.batch}"]
    for name in options.sets:
        root = (options.folder / name).resolve()
        splits = SETS[name](root)
        train, scored = (splits.small, splits.val) if options.choose else (splits.train, splits.test)
        for seed in options.seeds:
            for recipe in options.recipes:
                result = scores(root, train, scored, [*keys, f"seed={seed}", *RECIPES[recipe]])
                print(
                    f"Result: {name}, {len(train)} + {len(scored)} images, {recipe}, seed {seed}: "
                    f"top-1 {result['top1']:.1%}, F1 {result['f1']:.3f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
