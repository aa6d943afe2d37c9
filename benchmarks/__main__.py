"""Runs us and the peers in turn on the same work, and prints medians, spreads, ratios and the targets."""

import argparse
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks import (
    counts,
    cpu_step,
    end_to_end,
    gpu_step,
    hashing,
    indexing,
    loader,
    loss_kernels,
    optimizer,
    overheads,
)
from benchmarks.report import Bench
from benchmarks.timing import print_machine
from trainer.reporting.tables import text_table
from trainer.runtime import device as hardware
from trainer.runtime.errors import UserError

SUITES: dict[str, dict[str, Callable[[Bench], None]]] = {
    "cpu": {
        "end_to_end": end_to_end.run,
        "small_images": end_to_end.small_images,
        "other_ways": end_to_end.other_ways,
        "step": cpu_step.run,
        "families": cpu_step.families,
        "optimizer": optimizer.run,
        "counts": counts.run,
        "policy": overheads.policy,
        "engine": overheads.engine,
        "losses": loss_kernels.run,
        "loader": loader.run,
        "start_up": overheads.start_up,
        "indexing": indexing.run,
        "hashing": hashing.run,
    },
    # Compiling takes most of the time, so it comes last.
    "gpu": {
        "eager": gpu_step.eager,
        "optimizer": optimizer.run,
        "losses": loss_kernels.run_on_accelerator,
        "counts": counts.run,
        "compiled": gpu_step.compiled,
    },
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns how many benchmarks failed. A target that is missed is a result, not a failure."""
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    names = list(dict.fromkeys(name for suite in SUITES.values() for name in suite))
    parser.add_argument("only", nargs="*", metavar="NAME", help=f"some of: {', '.join(names)}")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--suite", choices=SUITES, help="by default, the device's")
    parser.add_argument("--tiny", action="store_true", help="rehearse at sizes too small to mean anything")
    options = parser.parse_args(arguments)
    try:
        device = hardware.resolve("cpu" if options.suite == "cpu" else options.device)
    except UserError as error:
        parser.error(str(error))
    suite = SUITES[options.suite or ("cpu" if device.type == "cpu" else "gpu")]
    if unknown := [name for name in options.only if name not in suite]:
        parser.error(f"this suite has no {unknown[0]}. It has {', '.join(suite)}")
    if suite is SUITES["gpu"] and device.type == "cpu" and not options.tiny:
        parser.error("the gpu suite would take hours on a CPU. Add --tiny to rehearse it")

    hardware.tune(device, autotune=True, tf32=None)  # for the peers in this process too
    print_machine(device)
    started, failures = time.perf_counter(), 0
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(device, Path(scratch), options.tiny)
        for name in options.only or suite:
            try:
                suite[name](bench)
            except Exception:  # The rest may still have results.
                traceback.print_exc()
                bench.verdicts.append([name, "-", "-", "FAILED"])
                failures += 1
    print(f"\n{text_table([['Target', 'measured', 'bound', ''], *bench.verdicts])}")
    print(f"It took {(time.perf_counter() - started) / 60:.1f} minutes.")
    return failures


if __name__ == "__main__":
    sys.exit(main())
