"""Readies a run's folder before the first step. The caller holds its lock."""

import logging
import shutil
from pathlib import Path

from trainer.runs import checkpoint
from trainer.runtime.files import replacing

log = logging.getLogger(__name__)


def prepare(folder: Path, resumed: Path | None, damaged: Path | None) -> None:
    # What a save left when its process was killed: our scratch files, and those of safetensors.
    for pattern in (".partial-*", "checkpoints/.partial-*", ".tmp??????", "checkpoints/.tmp??????"):
        for path in filter(Path.is_file, folder.glob(pattern)):
            path.unlink()
    last = checkpoint.path_in(folder, "last")
    if resumed and last.exists() and resumed.parent.samefile(last.parent) and not resumed.samefile(last):
        # Left in place, it would become the previous checkpoint at the next save.
        last.replace(last.with_suffix(".damaged" if damaged else ".superseded"))
    config = folder / "config.yaml"
    if config.exists() and not resumed and not (folder / "train.log").exists():
        config.replace(kept := folder / "config.original.yaml")
        log.warning(f"{config} is where a run writes its config, so the file that was there is now {kept}.")
    if resumed:
        carry_over(resumed, folder)


def carry_over(resumed: Path, folder: Path) -> None:
    """A run that continues in a new folder brings its history and its best weights."""
    source = resumed.parent.parent
    if resumed.parent.name == "checkpoints" and not source.samefile(folder):
        best = str(checkpoint.path_in(Path(), "best"))
        names = (
            best,
            "metrics.jsonl",
            "op_stats.json",
            "per_class.csv",
            "predictions.csv",
            "confusion_matrix.png",
            "environment.json",
        )
        copies = {folder / name: source / name for name in names} | {
            checkpoint.path_in(folder, "last"): resumed
        }
        for copy, original in copies.items():
            if original.is_file():
                with replacing(copy) as scratch:
                    shutil.copyfile(original, scratch)
