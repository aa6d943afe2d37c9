"""Runs that heal their overflow, beside the same runs in fp32; and stock models, which must not need it."""

import argparse
import contextlib
import io
import sys
import tempfile
from typing import Any

import ampclas
from benchmarks.zoo import MODELS

FAULTS = [
    (name, "always") for name in "conv exp sum attention epsilon gradient vanishing cancellation".split()
]
FAULTS += [("range", "fifth"), ("gradient", "fifth"), ("range", "evaluation")]


def train(*overrides: str) -> dict[str, Any]:
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        return ampclas.train(*overrides, f"output_dir={folder}")


def planted(overrides: list[str]) -> bool:
    """Each fault starts after the first of three epochs of Fashion-MNIST at 8 px."""
    shared = ["experiment=fashion_mnist", "data.image_size=8", "train.epochs=3", "train.log_every=20"]
    shared += ["model=custom", "model._target_=tests.faults.Late", "+model.start=500", *overrides]
    print(f"{'fault':24}{'fp32':>8}{'float16':>9}{'skipped':>9}{'16-bit work':>13}  overrides")
    gaps = []
    for fault, when in FAULTS:
        job = [*shared, f"+model.fault={fault}", f"+model.when={when}"]
        exact, low = train(*job, "amp.level=O0"), train(*job, "amp.dtype=float16")
        fp32, score = (run["last"]["raw"]["top1"] for run in (exact, low))
        cure = [f"{heal['low_share']:13.1%}  {' '.join(heal['overrides'])}" for heal in low["heals"][-1:]]
        print(f"{f'{fault}, {when}':24}{fp32:8.2%}{score:9.2%}{low['skipped_steps']:9}", *cure, flush=True)
        gaps.append(fp32 - score)
    return max(gaps) <= 0.01


def healthy(overrides: list[str]) -> bool:
    """Each family of the zoo takes 40 float16 steps on the digits, and is evaluated."""
    troubled = 0
    for entry in MODELS:
        source, _, rest = entry.partition("/")
        name, _, side = rest.partition("@")
        job = [f"model={source}", f"model.name={name}", f"data.image_size={side or 64}", "amp.dtype=float16"]
        try:
            run = train(*job, "train.batch_size=8", "train.max_steps=40", "optimizer.lr=3e-4", *overrides)
            outcome, failed = f"{run['skipped_steps']} skipped, heals: {run['heals']}", bool(run["heals"])
        except ampclas.UserError as error:
            outcome, failed = str(error), True
        print(f"{entry:40}{outcome}", flush=True)
        troubled += failed
    print(f"{len(MODELS) - troubled} of {len(MODELS)} families train without a heal.")
    return not troubled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", choices=["planted", "healthy"])
    parser.add_argument("overrides", nargs="*", help="for every run, such as data.root=DIR")
    arguments = parser.parse_args()
    sys.exit(not {"planted": planted, "healthy": healthy}[arguments.which](arguments.overrides))


if __name__ == "__main__":
    main()
