"""The timings of `ampclas check_device`, with no time limit: a step at O2 against torch.autocast."""

import gc

import torch

from benchmarks.report import Bench
from trainer.commands.check_device import jobs, machine, report, timing


def _timed(bench: Bench, compiled: bool) -> None:
    models = ["test_vit"] if bench.tiny else jobs.MODELS.values()
    batch_size, image_size = (2, 32) if bench.tiny else (None, 224)
    rows: list[report.Row] = []
    for model in models:
        for dtype in machine.low_dtypes(bench.device):
            torch.compiler.reset()
            gc.collect()
            # A rehearsal has the same tracing, without minutes of building C++.
            with torch.compiler.set_stance(force_backend="aot_eager" if bench.tiny else None):
                rows += timing.rows(bench.device, model, dtype, compiled, batch_size, image_size)
    print(f"\nA training step at O2, in ms\n{report.table_of(rows)}", flush=True)
    for target in report.targets(rows):
        bench.target(target["work"], target["speed_up"], at_least=target["target"])


def eager(bench: Bench) -> None:
    _timed(bench, compiled=False)


def compiled(bench: Bench) -> None:
    _timed(bench, compiled=True)
