"""The time and memory that indexing takes for a list or folders of ImageNet's size, each in a new process."""

import os
import subprocess
import sys
import time
from pathlib import Path

import torch

from benchmarks.report import Bench
from trainer.config.data import FolderData, ListData
from trainer.runtime import device as hardware

LINES, CLASSES = 1_300_000, 1000


def run(bench: Bench) -> None:
    root, lines, classes = bench.scratch / "listed", bench.size(LINES, 40), bench.size(CLASSES, 2)
    records = []
    for index in range(lines):
        label = index % classes
        first, path = (f"train/n{label:08}/n{label:08}_{number}.JPEG" for number in (0, index // classes))
        if path == first:
            (root / first).parent.mkdir(parents=True)
            (root / first).touch()
        else:
            os.link(f"{root}/{first}", f"{root}/{path}")
        records.append(f"{path} {label}\n")
    print("\nIndexing a list, with the check that each file exists")
    for count in (lines // 4, lines // 2, lines):
        (root / "train_list.txt").write_text("".join(records[:count]))
        seconds, megabytes = _measured(root, "list")
        print(f"{count:>10,} lines {seconds:6.1f} s {megabytes:6.0f} MB")
    bench.target("indexing 1.3 million lines: seconds", seconds, at_most=15)
    bench.target("indexing 1.3 million lines: MB", megabytes, at_most=300)
    seconds, megabytes = _measured(root, "folder")
    print(
        f"Indexing the same files by their folders\n{lines:>10,} files {seconds:6.1f} s {megabytes:6.0f} MB"
    )


def _measured(root: Path, kind: str) -> list[float]:
    """The seconds and megabytes that a new process needs."""
    command = [sys.executable, "-m", "benchmarks.indexing", str(root), kind]
    return list(map(float, subprocess.check_output(command, cwd=Path(__file__).parent.parent).split()))


def _peak_bytes() -> int:
    """Linux passes a parent's peak on to its child in getrusage, but not here."""
    status = Path("/proc/self/status")
    if not status.exists():
        return hardware.peak_memory_bytes(torch.device("cpu"))
    return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])


def main() -> None:
    kind, spelling = (FolderData, "n{:08}") if sys.argv[2] == "folder" else (ListData, "{}")
    config = kind(root=sys.argv[1]).with_absolute_paths()
    before, started = _peak_bytes(), time.perf_counter()
    config.build_split(
        list(map(spelling.format, range(CLASSES))), "train"
    )  # `hashing` times what follows it.
    print(time.perf_counter() - started, (_peak_bytes() - before) / 1e6)


if __name__ == "__main__":
    main()
