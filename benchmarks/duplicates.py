"""How well and how fast `check_data` finds copies: `python -m benchmarks.duplicates [--photos DIR]`."""

import argparse
import itertools
import json
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import elpv_dataset
import numpy as np
from PIL import Image

from trainer.config.data import PublicData
from trainer.data.images import find_images
from trainer.reporting.tables import text_table

PLANTED = 40  # of each kind


def _saved(scale: float, suffix: str, **options: Any) -> Callable[[str, Path], Path]:
    def save(source: str, target: Path) -> Path:
        image = Image.open(source).convert("RGB")
        size = round(image.width * scale), round(image.height * scale)
        image.resize(size, Image.Resampling.BILINEAR).save(target.with_suffix(suffix), **options)
        return target.with_suffix(suffix)

    return save


KINDS: dict[str, Callable[[str, Path], Path]] = {
    "copy": lambda source, target: Path(shutil.copy(source, target.with_suffix(Path(source).suffix))),
    "half the size": _saved(0.5, ".png"),
    "a fifth of the size": _saved(0.2, ".png"),
    "twice the size": _saved(2, ".png"),
    "JPEG quality 75": _saved(1, ".jpg", quality=75),
    "JPEG quality 30": _saved(1, ".jpg", quality=30),
    "half the size, quality 60": _saved(0.5, ".jpg", quality=60),
}


def _check(folder: Path, train: list[str], val: list[str]) -> dict[str, Any]:
    for name, paths in (("train", train), ("val", val)):
        (folder / f"{name}.txt").write_text("".join(f"{path}\t{row % 2}\n" for row, path in enumerate(paths)))
    keys = ["data=list", f"data.root={folder}", "data.train_list=train.txt", "data.val_list=val.txt"]
    tool = Path(__file__).parent.parent / "tools/check_data.py"
    subprocess.run([sys.executable, tool, *keys, f"output_dir={folder}"], check=True, capture_output=True)
    return json.loads((folder / "check_data.json").read_text())


def planted(title: str, originals: list[str], folder: Path) -> None:
    chosen = iter(np.random.default_rng(0).permutation(originals).tolist())
    copies = {
        str(save(source := next(chosen), folder / f"copy{place}-{index}")): (kind, source)
        for place, (kind, save) in enumerate(KINDS.items())
        for index in range(PLANTED)
    }
    groups = _check(folder, originals, list(copies))["duplicates"]
    group_of = {path: set(group) for group in groups for path in group}
    found = [kind for copy, (kind, source) in copies.items() if source in group_of.get(copy, ())]
    print(f"{title}\n" + text_table([[kind, f"{found.count(kind)} of {PLANTED}"] for kind in KINDS]))
    sources = ({copies[path][1] if path in copies else path for path in group} for group in groups)
    others = [sorted(Path(path).name for path in group) for group in sources if len(group) > 1]
    print(f"{len(others)} set(s) join images that were not planted together: {others[:20]}\n")


def many(folder: Path, count: int = 100_000) -> None:
    """Fashion-MNIST's images, and their mirror images."""
    images, paths = PublicData(name="fashion_mnist").build().train, []
    for row, (mirrored, index) in zip(
        range(count), itertools.product((0, 1), range(len(images))), strict=False
    ):
        image = images.image(index)
        paths.append(str(folder / f"{row}.png"))
        (image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else image).save(paths[-1])
    started = time.perf_counter()
    groups = _check(folder, paths[count // 10 :], paths[: count // 10])["duplicates"]
    seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(f"{count:,} images of 28 px: {seconds:.0f} s, {peak / 2**10:.0f} MiB, {len(groups)} sets")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="a folder with 280 distinct photos or more")
    parser.add_argument("--many", action="store_true", help="only time 100,000 small images")
    options = parser.parse_args()
    sources = {"ELPV": Path(elpv_dataset.__file__).parent / "data/images", "Photos": options.photos}
    for name, source in ({"": Path()} if options.many else sources).items():
        with tempfile.TemporaryDirectory() as scratch:
            if options.many:
                many(Path(scratch))
            elif source:
                planted(name, list(find_images(source.resolve())), Path(scratch))
    with tempfile.TemporaryDirectory() as scratch:
        if options.photos:
            small = [f"{scratch}/{row}.png" for row, _ in enumerate(find_images(options.photos))]
            for photo, path in zip(find_images(options.photos), small, strict=True):
                Image.open(photo).convert("RGB").resize((64, 64)).save(path)
            planted("The photos at 64 px", small, Path(scratch))
