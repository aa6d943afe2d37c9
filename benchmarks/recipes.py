"""Fine-tunes ResNet-18 on real sets, with the default recipe and with others. See real_sets.py."""

import argparse
import tempfile
from pathlib import Path

import ampclas
from benchmarks.peers import CROP_AND_FLIP
from benchmarks.real_sets import SETS, Rows

NAMES = ["tiles", "grocery", "flowers"]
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
    parser.add_argument("--sets", nargs="+", choices=NAMES, default=NAMES)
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
