"""Sweeps. Each job runs in a process of its own, so no state or peak-memory figure reaches the next."""

import contextlib
import json
import math
import subprocess
import sys
from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from trainer.reporting import sweep_table
from trainer.runs import folders
from trainer.runtime import slurm
from trainer.runtime.errors import UserError
from trainer.runtime.files import write_json
from trainer.runtime.interrupts import stop_on_signals, warnings_passed_on
from trainer.runtime.processes import CHILD_MODULE, SOURCE_FOLDER, child_environment, launched_ranks

_held = contextlib.ExitStack()  # What lasts as long as a sweep. Launchers pickle the callback itself.

# A sweep's folder is output_dir if that is given.
OmegaConf.register_new_resolver("first_set", lambda *values: next(filter(None, values)), replace=True)


class Report(Callback):
    """Hydra calls this around a sweep, in the process that launches the jobs."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        if (launched_ranks() or slurm.tasks()) > 1:
            sys.exit("Error: a sweep cannot run under torchrun or srun -nN. Use distributed.nproc=N instead.")
        folder = Path(config.hydra.sweep.dir)
        try:
            _held.enter_context(folders.locked(folders.make(str(folder), "sweep"), "hydra.sweep.dir"))
        except UserError as error:
            sys.exit(f"Error: {error}")  # Hydra turns an exception in a callback into a warning.
        resuming = any(override.startswith("resume=") for override in config.hydra.overrides.task)
        if not resuming and any(folder.glob(f"*/{sweep_table.JOB_FILE}")):
            sys.exit(f"Error: hydra.sweep.dir: {folder} holds a sweep. Choose another, or add resume=auto.")
        # joblib's workers copy this search path and never import `ampclas`, so our `trainer` must come first.
        sys.path.insert(0, SOURCE_FOLDER)
        _held.callback(sys.path.remove, SOURCE_FOLDER)

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        _held.close()
        if failures := sweep_table.report(Path(config.hydra.sweep.dir)):
            sys.exit(f"Error: {failures} of the sweep's jobs did not complete. sweep.csv says why.")


@warnings_passed_on()
def run_job(
    command: str, values: dict[str, Any], overrides: list[str], folder: Path, number: int, sweep_dir: str = ""
) -> float:
    """Run one job in a new process. Returns the monitored metric for a sweeper, or NaN if the job failed."""
    print(f"Job {number}: {' '.join(overrides)}", flush=True)
    rank = slurm.rank()  # Hydra's submitit launcher calls this in each of a job's tasks.
    outcome_path = folder / f".outcome{rank}.json"
    job = json.dumps({"command": command, "values": {**values, "output_dir": str(folder)}})
    arguments = [sys.executable, "-m", CHILD_MODULE, str(outcome_path)]
    environment = child_environment() | {"AMPCLAS_SWEEP_DIR": sweep_dir}
    with (
        subprocess.Popen(arguments, stdin=subprocess.PIPE, env=environment, text=True) as process,
        # Windows sends Ctrl-C to the job too, and forwarding it there would kill the job before it has saved.
        stop_on_signals(forward_to=[] if sys.platform == "win32" else [process]) as stop,
    ):
        process.communicate(job)
    outcome = {"status": "failed", "error": f"The process ended with code {process.returncode}."}
    if outcome_path.exists():
        outcome = json.loads(outcome_path.read_text(encoding="utf-8"))
        outcome_path.unlink()
    metric = record(outcome, overrides, folder, number) if rank == 0 else math.nan
    if stop.requested:
        raise KeyboardInterrupt
    return metric


def record(outcome: dict[str, Any], overrides: list[str], folder: Path, number: int) -> float:
    """Write a job's row for the sweep's table, and return its metric."""
    settings = dict(override.lstrip("+").partition("=")[::2] for override in overrides)
    settings.pop("output_dir", None)
    row = sweep_table.job_of(outcome, settings, folder, number)
    write_json(folder / sweep_table.JOB_FILE, row)
    metric = row["val"].get(outcome.get("monitor")) if outcome["status"] == "completed" else None
    return math.nan if metric is None else metric
