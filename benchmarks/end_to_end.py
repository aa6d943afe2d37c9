"""Whole training runs on JPEG files, ours and the peers', each in a process of its own."""

import importlib.util
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import jpegs
from benchmarks.report import Bench, ratio
from trainer.runtime import device as hardware

ROOT = Path(__file__).resolve().parent.parent
DEFAULT = "ours, O2 (the default)"
OURS = {DEFAULT: [], "ours, O2 float16": ["amp.dtype=float16"], "ours, O0": ["amp.level=O0"]}
# The first two meet every model. Which of them is the faster depends on the cores that are left over.
PEERS = {
    "timm, tuned": ["timm", "--tuned", "--workers", "0"],
    "timm, tuned, with workers": ["timm", "--tuned"],
    "timm's defaults": ["timm", "--workers", "4"],
    "plain loop, tuned": ["plain", "--tuned", "--workers", "0"],
    "Lightning, tuned": ["lightning", "--tuned", "--workers", "0"],
}
TARGETS = {"resnet18": 1.5, "resnet50": 1.2, "efficientnet_b0": 1.1, "vit_tiny_patch16_224": 1.0}


class Work(NamedTuple):
    root: Path
    model: str
    size: int
    batch_size: int
    steps: int


def output_of(*arguments: object) -> str:
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout


def _ours(work: Work, overrides: list[str]) -> float:
    keys = ["data=folder", f"data.root={work.root}", f"data.image_size={work.size}", "device=cpu"]
    keys += ["model=timm", f"model.name={work.model}", f"train.batch_size={work.batch_size}"]
    # A skipped step does less work, so the scale starts where none overflows.
    keys += [f"train.max_steps={work.steps}", "amp.loss_scale.init=8"]
    with tempfile.TemporaryDirectory() as folder:
        output_of("tools/train.py", *keys, *overrides, f"output_dir={folder}")
        summary = json.loads(Path(folder, "summary.json").read_text())
    if summary["skipped_steps"]:
        raise RuntimeError("A step was skipped, so the timing would flatter us.")
    return summary["train_images_per_s"]


def _theirs(work: Work, arguments: list[str]) -> float:
    sizes = [
        "--model",
        work.model,
        "--size",
        work.size,
        "--batch-size",
        work.batch_size,
        "--steps",
        work.steps,
    ]
    return float(output_of("-m", "benchmarks.peers", *arguments, work.root, *sizes).split()[-1])


def _compare(bench: Bench, work: Work, in_full: bool) -> float:
    """Returns our default's speed over that of the fastest peer."""
    ours = OURS if in_full else {DEFAULT: OURS[DEFAULT]}
    peers = dict(list(PEERS.items())[: None if in_full else 2])
    if hardware.cpu_has_low_matmul(torch.bfloat16):  # Elsewhere autocast is many times slower than fp32.
        peers["timm, tuned, with autocast"] = ["timm", "--tuned", "--autocast"]
    if in_full and not importlib.util.find_spec("lightning"):
        print('Lightning is left out. In a checkout, run: pip install ".[bench]"')
        del peers["Lightning, tuned"]
    samples: dict[str, list[float]] = {name: [] for name in (*ours, *peers)}
    for turn in range(bench.size(3)):
        for name in list(samples)[:: -1 if turn % 2 else 1]:
            samples[name].append(_ours(work, ours[name]) if name in ours else _theirs(work, peers[name]))
    best = max(peers, key=lambda name: statistics.median(samples[name]))
    bench.table(
        f"{work.model} at {work.size} px, batch {work.batch_size}, end to end", samples, "img/s", best
    )
    return ratio(samples[DEFAULT], samples[best])


def _files(bench: Bench, size: tuple[int, int], images: int) -> Path:
    # So many that the peers' workers are still loading ahead when the clock stops.
    return jpegs.write_classes(bench.scratch / f"files{size[0]}", 3 * images, size, distinct=64)


def run(bench: Bench) -> None:
    batch_size, steps = bench.size(16, 2), bench.size(9, 2)
    root = _files(bench, (500, 375), batch_size * steps)
    for model, target in TARGETS.items():
        lead = _compare(bench, Work(root, model, bench.size(224, 32), batch_size, steps), model == "resnet18")
        bench.target(f"{model}, end to end: O2 over the fastest peer", lead, at_least=target)


def small_images(bench: Bench) -> None:
    """At 32 px the last stage's convolutions have one output position, so this lead does not carry over."""
    batch_size, steps = bench.size(64, 8), bench.size(25, 2)
    _compare(
        bench, Work(_files(bench, (32, 32), batch_size * steps), "resnet18", 32, batch_size, steps), False
    )
