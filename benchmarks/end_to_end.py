"""Whole training runs on JPEG files, ours and the peers', each in a process of its own."""

import functools
import importlib.util
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from benchmarks import jpegs, peers
from benchmarks.report import Bench, ratio
from benchmarks.timing import median_seconds
from trainer.runtime import device as hardware

ROOT = Path(__file__).resolve().parent.parent
DEFAULT = "ours, O2 (the default)"
OURS = {DEFAULT: [], "ours, O2 float16": ["amp.dtype=float16"], "ours, O0": ["amp.level=O0"]}
# Which is the fastest depends on the processor, the model and the cores that are left over.
TUNED_TIMM = {
    "timm, tuned, fp32": ["timm", "--tuned", "--workers", "0"],
    "timm, tuned, fp32, with workers": ["timm", "--tuned"],
    "timm, tuned, autocast": ["timm", "--tuned", "--autocast", "--workers", "0"],
    "timm, tuned, autocast, with workers": ["timm", "--tuned", "--autocast"],
}
OTHER_PEERS = {
    "timm's defaults": ["timm", "--workers", "4"],
    "plain loop, tuned": ["plain", "--tuned", "--workers", "0"],
    "Lightning, tuned": ["lightning", "--tuned", "--workers", "0"],
}
MODELS = ("resnet18", "efficientnet_b0", "vit_tiny_patch16_224")
# For each kind of processor, the least lead over the best peer on each model.
TARGETS = {"bfloat16": (1.2, 1.3, 1.1), "avx512": (1.6, 1.2, 1.0), "avx2": (1.7, 1.3, 1.05)}
ROUNDS = 5
NEAR_THE_BEST = (
    0.85  # A peer that reaches this share of the best one's speed in a trial goes on to the rounds.
)
HOPELESS = 3  # times fp32's time, past which autocast gets no trial: it can take minutes a step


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
    keys += peers.CROP_AND_FLIP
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


@functools.cache
def _autocast_is_usable() -> bool:
    """By timing a convolution, since a processor's flags do not say what torch does fast."""

    def step(dtype: torch.dtype) -> Callable[[], None]:
        layer = nn.Conv2d(64, 64, 3).to(dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        images = torch.randn(4, 64, 30, 30).to(dtype, memory_format=torch.channels_last).requires_grad_()
        return lambda: layer(images).sum().backward()

    seconds = median_seconds(
        {"fp32": step(torch.float32), "low": step(torch.bfloat16)}, 5, torch.device("cpu")
    )
    return seconds["low"] < HOPELESS * seconds["fp32"]


def _best_peers(work: Work) -> dict[str, list[str]]:
    usable = {
        name: peer for name, peer in TUNED_TIMM.items() if "autocast" not in name or _autocast_is_usable()
    }
    speeds = {name: _theirs(work._replace(steps=min(work.steps, 5)), peer) for name, peer in usable.items()}
    return {name: usable[name] for name in usable if speeds[name] >= NEAR_THE_BEST * max(speeds.values())}


def _compare(bench: Bench, work: Work, ours: dict[str, list[str]], others: dict[str, list[str]]) -> float:
    """Returns our default's speed over that of the fastest peer."""
    peers = _best_peers(work) | others
    samples: dict[str, list[float]] = {name: [] for name in (*ours, *peers)}
    for turn in range(bench.size(ROUNDS)):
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


def _work(bench: Bench, model: str) -> Work:
    batch_size, steps = bench.size(16, 2), bench.size(9, 2)
    return Work(_files(bench, (500, 375), batch_size * steps), model, bench.size(224, 32), batch_size, steps)


def run(bench: Bench) -> None:
    kind = "bfloat16" if hardware.processor.bfloat16 else hardware.processor.vectors
    for model, target in zip(MODELS, TARGETS.get(kind, (1, 1, 1)), strict=True):
        lead = _compare(bench, _work(bench, model), {DEFAULT: []}, {})
        bench.target(f"{model}, end to end: O2 over the fastest peer", lead, at_least=target)


def other_ways(bench: Bench) -> None:
    """Our other levels, and the other usual trainers."""
    others = dict(OTHER_PEERS)
    if not importlib.util.find_spec("lightning"):
        print('Lightning is left out. In a checkout, run: pip install ".[bench]"')
        del others["Lightning, tuned"]
    _compare(bench, _work(bench, "resnet18"), OURS, others)


def small_images(bench: Bench) -> None:
    """At 32 px the last stage's convolutions have one output position, so this lead does not carry over."""
    batch_size, steps = bench.size(64, 8), bench.size(25, 2)
    work = Work(_files(bench, (32, 32), batch_size * steps), "resnet18", 32, batch_size, steps)
    _compare(bench, work, {DEFAULT: []}, {})
