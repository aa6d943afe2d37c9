"""What knowing images by their content adds to the start of a run, the first time and later."""

import os
import time
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

from benchmarks.report import Bench
from trainer.config.data import FolderData
from trainer.data import identity
from trainer.runs import run_data
from trainer.runtime import storage

FILES, CLASSES, SIDE = 100_000, 100, 32


def _write_images(root: Path, count: int, classes: int) -> None:
    generator = np.random.default_rng(0)
    for index in range(count):
        path = root / f"class{index % classes}/IMG_{index:06}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8)).save(path)
        os.utime(path, (1e9, 1e9))  # A file that has only just been written is not cached.


def _seconds_added(config: FolderData) -> float:
    """All that a run does to open its data, less the listing of the files."""
    started = time.perf_counter()
    data = run_data.for_training(config, None).data
    for images in (data.train, data.val):
        identity.fingerprint(images, data.classes)
    opened = time.perf_counter()
    config.build_split(data.classes, "train")
    return (opened - started) - (time.perf_counter() - opened)


def run(bench: Bench) -> None:
    # The second set is the largest whose pixels are hashed too.
    for count in (bench.size(FILES, 40), bench.size(FILES // 5, 20)):
        root = bench.scratch / f"hashed{count}"
        _write_images(root, count, bench.size(CLASSES, 2))
        config = FolderData(root=str(root), intensity_range=(0, 255))  # so that no range is measured
        with mock.patch.object(storage, "cache_folder", lambda: bench.scratch / "cache"):
            first, later = _seconds_added(config), _seconds_added(config)
        print(
            f"\nHashing {count:,} PNG files of {SIDE} px adds {first:.1f} s, and {later:.1f} s to a later run"
        )
        bench.target(f"hashing {count:,} files: seconds", first, at_most=30)
        bench.target(f"hashing {count:,} files again: seconds", later, at_most=5)
