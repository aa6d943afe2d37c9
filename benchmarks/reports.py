"""How evaluation scales with many classes, and whether the report's gallery shows wrong labels."""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from trainer.config.data import DataConfig
from trainer.config.schema import convert
from trainer.evaluation import report_page


class Noise:
    def __init__(self, split: str, classes: int, images: int) -> None:
        self.classes = [f"class {index}" for index in range(classes)]
        self.pixels = np.random.default_rng(0).integers(256, size=(images if split == "val" else 64, 8, 8, 3))

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        return Image.fromarray(self.pixels[index].astype(np.uint8)), index % len(self.classes)


class Flipped:
    """Fashion-MNIST's test images, of which 2% have another class's label."""

    def __init__(self, split: str, root: str | None = None) -> None:
        data = convert(DataConfig, {"name": "fashion_mnist", "root": root}, "data").build()
        self.images, self.classes, generator = data.val, data.classes, np.random.default_rng(0)
        self.labels = data.val.labels.numpy().copy()
        self.flipped = generator.choice(len(self.labels), len(self.labels) // 50, replace=False)
        self.labels[self.flipped] += generator.integers(1, 10, len(self.flipped))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        return self.images.image(index), int(self.labels[index] % 10)


def run(command: str, folder: Path, *overrides: str) -> Any:
    """In a process of its own, so that its peak memory is its own."""
    script = Path(__file__).parent.parent / "tools" / f"{command}.py"
    subprocess.run(
        [sys.executable, script, *overrides, f"output_dir={folder}"], check=True, capture_output=True
    )
    return json.loads((folder / "summary.json").read_text())


def many_classes(folder: Path) -> None:
    for classes, images, metrics in (
        (1000, 50000, "[top5]"),
        (21000, 10000, "[top5,f1]"),
        (21000, 10000, "[auc]"),
    ):
        data = ["data=custom", "data._target_=benchmarks.reports.Noise", "data.image_size=8"]
        data += [f"data.args.classes={classes}", f"data.args.images={images}", f"eval.metrics={metrics}"]
        out, started = Path(tempfile.mkdtemp(dir=folder)), time.perf_counter()
        summary = run("train", out, *data, "model.width=4", "train.max_steps=1")
        # The plots are the last files before the page.
        page, plots = (out / report_page.FILE).stat(), max(each.stat().st_mtime for each in out.glob("*.png"))
        print(
            f"{classes:,} classes, {images:,} images, {metrics}: {time.perf_counter() - started:.0f} s and "
            f"{summary['peak_memory_bytes'] / 2**20:.0f} MiB in all; "
            f"a page of {page.st_size / 1e6:.2f} MB in {page.st_mtime - plots:.1f} s"
        )


def wrong_labels(folder: Path, root: str | None) -> None:
    place = [f"data.root={root}"] * bool(root)
    trained = run("train", folder / "run", "experiment=fashion_mnist", "train.epochs=2", *place)
    data = [
        "data=custom",
        "data._target_=benchmarks.reports.Flipped",
        *[f"data.args.root={root}"] * bool(root),
    ]
    run("eval", folder / "eval", f"checkpoint={folder / 'run'}", *data)
    with (folder / "eval/predictions.csv").open() as file:
        wrong = [row for row in csv.DictReader(file) if row["label"] != row["predicted"]]
    wrong.sort(key=lambda row: -float(row["score"]))
    flipped = {f"val/{index}" for index in Flipped("val", root).flipped}
    print(f"Top-1 {trained['val']['top1']:.1%}. With {len(flipped)} labels flipped, {len(wrong)} mistakes:")
    for count in (report_page.MISTAKES, len(flipped)):
        print(f"  {sum(row['path'] in flipped for row in wrong[:count])} of the first {count} are flipped")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", choices=["classes", "labels"])
    parser.add_argument("--root", help="a folder that holds Fashion-MNIST")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.which == "classes":
            many_classes(Path(folder))
        else:
            wrong_labels(Path(folder), arguments.root)


if __name__ == "__main__":
    main()
