"""Sweeps. Each job runs in a process of its own, so no state or peak-memory figure reaches the next."""

import atexit
import contextlib
import json
import math
import subprocess
import sys
import uuid
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, read_write

from trainer.config.train import PENALTIES
from trainer.reporting import ranking, sweep_table
from trainer.runs import folders
from trainer.runs.results import Results
from trainer.runs.sweeps import Sweep
from trainer.runtime import slurm
from trainer.runtime.errors import UserError
from trainer.runtime.files import remove, write_json
from trainer.runtime.interrupts import stop_on_signals, warnings_passed_on
from trainer.runtime.processes import CHILD_MODULE, SOURCE_FOLDER, child_environment, launched_ranks

_TABLES = ("sweep.csv", "sweep.png", sweep_table.FOLDS_FILE)

_held = contextlib.ExitStack()  # What lasts as long as a sweep. Launchers pickle the callback itself.
atexit.register(_held.close)  # Hydra calls nothing at the end of a sweep that is interrupted.

# A sweep's folder is output_dir if that is given.
OmegaConf.register_new_resolver("first_set", lambda *values: next(filter(None, values)), replace=True)


class Report(Callback):
    """Hydra calls this around a sweep, in the process that launches the jobs."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        if (launched_ranks() or slurm.tasks()) > 1:
            sys.exit("Error: a sweep cannot run under torchrun or srun -nN. Use distributed.nproc=N instead.")
        try:
            _start(config)
        except UserError as error:
            _held.close()
            sys.exit(f"Error: {error}")  # Hydra turns an exception in a callback into a warning.
        # joblib's workers copy this search path and never import `ampclas`, so our `trainer` must come first.
        sys.path.insert(0, SOURCE_FOLDER)
        _held.callback(sys.path.remove, SOURCE_FOLDER)

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        sweep = Sweep.load(Path(config.hydra.sweep.dir))
        try:
            with _held, Results("sweep", str(sweep.folder), _TABLES).writing():
                failures = sweep_table.report(sweep.folder, sweep.command_id)
        except UserError as error:
            sys.exit(f"Error: {error}")
        if failures:
            sys.exit(f"Error: {failures} of the sweep's jobs did not complete. sweep.csv says why.")


def _start(config: DictConfig) -> None:
    """Takes the sweep's folder, and leaves there what the jobs need to know."""
    settings, swept = config.hydra, _swept_keys(config)
    direction = _direct_the_sweeper(config, swept) if "direction" in settings.sweeper else None
    folder = folders.make(str(settings.sweep.dir), "sweep")
    _held.enter_context(folders.locked(folder, "hydra.sweep.dir"))
    resuming = any(override.startswith("resume=") for override in _as_typed(settings.overrides.task))
    if not resuming and sweep_table.jobs_in(folder):
        way_out = "Choose another, or add resume=auto." if "resume" in config else "Choose another."
        raise UserError(f"hydra.sweep.dir: {folder} holds a sweep. {way_out}")
    Results("sweep", str(folder), _TABLES).require_room()
    # Hydra is about to write the same text to this file, whoever's it is.
    with Results("sweep", str(folder), ["multirun.yaml"]).writing():
        OmegaConf.save(config, folder / "multirun.yaml")
    if direction:
        _held.enter_context(Results("sweep", str(folder), ["optimization_results.yaml"]).writing())
    Sweep(folder, uuid.uuid4().hex, swept, direction).save()


def _as_typed(section: Any) -> Any:
    """Read one by one, its entries would have the values of environment variables."""
    return OmegaConf.to_container(section)


def _swept_keys(config: DictConfig) -> list[str]:
    params = config.hydra.sweeper.get("params")
    in_file = [f"{key}={value}" for key, value in _as_typed(params).items()] if params else []
    overrides = OverridesParser.create().parse_overrides([*in_file, *_as_typed(config.hydra.overrides.task)])
    return [each.key_or_group for each in overrides if each.is_sweep_override()]


def _direct_the_sweeper(config: DictConfig, swept: list[str]) -> str:
    """Turns Optuna's sweeper the way in which the monitor improves, and returns that direction."""
    if "eval.monitor" in swept:
        raise UserError("eval.monitor: the sweeper would rank one metric against another. Give it one value.")
    monitor = OmegaConf.select(config, "eval.monitor")
    for key in swept:
        if ranking.chooses_images(key):
            raise UserError(f"{key}: the sweeper would rank scores on different images. Give it one value.")
        if monitor == "loss" and key.partition(".")[0] == "loss":
            raise UserError(f"{key}: the sweeper would rank different losses. Choose another eval.monitor.")
    direction = _direction_of(monitor)
    with read_write(config.hydra.sweeper):
        config.hydra.sweeper.direction = direction
    print(f"The sweeper will {direction} {monitor or 'the monitor'}, whatever hydra.sweeper.direction says.")
    return direction


def _direction_of(monitor: str | None) -> str:
    return "minimize" if monitor in PENALTIES else "maximize"


@warnings_passed_on()
def run_job(
    command: str, values: dict[str, Any], overrides: list[str], folder: Path, number: int, sweep_dir: str = ""
) -> float:
    """Runs one job in a new process, and returns its value for a sweeper.

    `folder` and `number` are Hydra's. A job that an earlier command began goes on in the folder that it has.
    """
    sweep = _sweep_in(sweep_dir or str(folder))
    job = sweep.claim(values, overrides, folder, number)
    print(f"Job {job['number']}: {' '.join(overrides)}", flush=True)
    rank = slurm.rank()  # Hydra's submitit launcher calls this in each of a job's tasks.
    outcome_path = Path(job["folder"], f".outcome{rank}.json")
    remove(outcome_path)  # A command that was killed may have left one.
    task = json.dumps({"command": command, "values": {**values, "output_dir": job["folder"]}})
    arguments = [sys.executable, "-m", CHILD_MODULE, str(outcome_path)]
    environment = child_environment() | {"AMPCLAS_SWEEP_DIR": sweep_dir}
    with (
        subprocess.Popen(arguments, stdin=subprocess.PIPE, env=environment, text=True) as process,
        # Windows sends Ctrl-C to the job too, and forwarding it there would kill the job before it has saved.
        stop_on_signals(forward_to=[] if sys.platform == "win32" else [process]) as stop,
    ):
        process.communicate(task)
    outcome = {"status": "failed", "error": f"The process ended with code {process.returncode}."}
    if outcome_path.exists():
        outcome = json.loads(outcome_path.read_text(encoding="utf-8"))
        outcome_path.unlink()
    metric = _finish(sweep, job, outcome) if rank == 0 else math.nan
    if stop.requested:
        raise KeyboardInterrupt
    return metric


def record(outcome: dict[str, Any], overrides: list[str], folder: Path, number: int) -> float:
    """In place of `run_job`, for a job whose config could not be composed."""
    sweep = _sweep_in(str(HydraConfig.get().sweep.dir))
    return _finish(sweep, sweep.claim({"overrides": overrides}, overrides, folder, number), outcome)


def _sweep_in(folder: str) -> Sweep:
    """With hydra.job.chdir, a job is no longer in the folder from which a relative path starts."""
    return Sweep.load(Path(HydraConfig.get().runtime.cwd if HydraConfig.initialized() else "", folder))


def _finish(sweep: Sweep, job: dict[str, Any], outcome: dict[str, Any]) -> float:
    """Writes the job's row for the sweep's table, and returns its monitor."""
    folder, monitor = Path(job["folder"]), outcome.get("monitor")
    row = job | sweep_table.job_of(outcome, job["overrides"], folder, job["number"])
    write_json(folder / sweep_table.JOB_FILE, row)
    metric = row["val"].get(monitor) if outcome["status"] == "completed" else None
    if sweep.direction is None:
        return math.nan if metric is None else metric
    if metric is None:  # NaN would end Optuna's sweep.
        return math.inf if sweep.direction == "minimize" else -math.inf
    # The monitor of a saved run is not known when the sweep starts.
    return metric if _direction_of(monitor) == sweep.direction else -metric
