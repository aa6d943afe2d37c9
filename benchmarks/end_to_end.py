"""Whole training runs on JPEG files, ours and the peers', each in a process of its own."""

import importlib.util
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import jpegs
from benchmarks.report import Bench, ratio

ROOT = Path(__file__).resolve().parent.parent
OURS = {"ours, O0": ["amp.level=O0"], "ours, O2 (the default)": [], "ours, O2 float16": ["amp.dtype=float16"]}
PEERS = {
    "timm": ["timm"],
    "timm, tuned": ["timm", "--tuned"],
    "plain loop": ["plain"],
    "plain loop, tuned": ["plain", "--tuned"],
    "Lightning": ["lightning"],
    "Lightning, tuned": ["lightning", "--tuned"],
    "timm, autocast": ["timm", "--autocast"],
    "timm, autocast, tuned": ["timm", "--autocast", "--tuned"],
}


def _output_of(*arguments: object) -> str:
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout


def _ours(root: Path, batch_size: int, steps: int, overrides: list[str]) -> float:
    work = ["data=folder", f"data.root={root}", "data.image_size=32", "model=resnet18", "device=cpu"]
    # A skipped step does less work, so the scale starts where none overflows.
    work += [f"train.batch_size={batch_size}", f"train.max_steps={steps}", "amp.loss_scale.init=8"]
    with tempfile.TemporaryDirectory() as folder:
        _output_of("tools/train.py", *work, *overrides, f"output_dir={folder}")
        summary = json.loads(Path(folder, "summary.json").read_text())
    if summary["skipped_steps"]:
        raise RuntimeError("A step was skipped, so the timing would flatter us.")
    return summary["train_images_per_s"]


def run(bench: Bench) -> None:
    batch_size, steps = bench.size(64, 8), bench.size(25, 2)
    # Twice what is used, so that the peers' workers are still loading ahead when the clock stops.
    root = jpegs.write_classes(bench.scratch / "small", 2 * batch_size * steps, (32, 32), distinct=256)
    samples: dict[str, list[float]] = {}
    for turn in range(bench.size(3)):
        for name, overrides in OURS.items():
            samples.setdefault(name, []).append(_ours(root, batch_size, steps, overrides))
        for name, arguments in PEERS.items():
            slow = "--autocast" in arguments  # It may take a quarter of a minute a step.
            if (slow and turn) or (arguments[0] == "lightning" and not importlib.util.find_spec("lightning")):
                continue
            sizes = ["--batch-size", batch_size, "--steps", min(steps, 3) if slow else steps]
            printed = _output_of("-m", "benchmarks.peers", *arguments, root, *sizes)
            samples.setdefault(name, []).append(float(printed.split()[-1]))
    bench.table(f"ResNet-18 on JPEG files of 32 px, batch {batch_size}, end to end", samples, "img/s", "timm")
    if "Lightning" not in samples:
        print('Lightning is left out. In a checkout, run: pip install ".[bench]"')
    fp32, low = samples["ours, O0"], samples["ours, O2 (the default)"]
    bench.target("end to end: O0 over timm", ratio(fp32, samples["timm"]), at_least=1.2)
    bench.target("end to end: O2 over timm", ratio(low, samples["timm"]), at_least=1.05)
    bench.target("end to end: O2 over timm with autocast", ratio(low, samples["timm, autocast"]), at_least=25)
