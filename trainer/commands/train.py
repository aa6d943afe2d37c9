"""`ampclas train`."""

import contextlib
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer.commands import folders
from trainer.config import trust
from trainer.config.after_training import on_top
from trainer.config.train import TrainConfig, parse_train_config
from trainer.distributed import restarts
from trainer.reporting.logs import logging_to_console
from trainer.runtime import slurm
from trainer.runtime.errors import UserError, require_extra
from trainer.runtime.interrupts import warnings_passed_on
from trainer.runtime.processes import launched_ranks

if TYPE_CHECKING:
    import torch

    from trainer.distributed.world import World


@warnings_passed_on()
def main(values: dict[str, Any]) -> dict[str, Any]:
    values = _after_a_restart(_on_top_of_the_resumed_run(dict(values)))
    config = parse_train_config(values)
    config.check_for_training()
    if config.train.tensorboard:
        require_extra("tensorboard", "train.tensorboard", "tensorboard")
    ranks = slurm.tasks() if slurm.tasks() > 1 else launched_ranks()
    if sys.platform == "win32" and (ranks or config.distributed.nproc) > 1:
        raise UserError(
            "distributed.nproc: on Windows a run is one process. torch's Windows builds lack NCCL and libuv, "
            "through which ranks talk. Set distributed.nproc=1 and start it without torchrun, or use WSL 2."
        )
    # The leader checks both again under its lock. Here, a refusal need not wait for torch to load.
    if ranks is None and (target := _existing(config.output_dir)) and (target / folders.LOCK_FILE).exists():
        with folders.locked(target):
            pass
    output_dir, resume = _folders(config.output_dir, config.resume)

    if ranks is None and config.distributed.nproc > 1:
        from trainer.distributed.launcher import launch

        return launch(values, config.distributed.nproc)

    if slurm.tasks() > 1:
        from trainer.distributed.srun import joined_tasks

        with joined_tasks(config) as (world, device):
            return train_as(world, config, device, output_dir, resume)

    from trainer.distributed.world import ALONE, joined
    from trainer.runtime import device as hardware

    if (ranks or 1) == 1:
        return train_as(ALONE, config, hardware.resolve(config.device), output_dir, resume)
    device = hardware.resolve(config.device, int(os.environ.get("LOCAL_RANK", "0")))
    with joined(device, config.distributed.timeout) as world:
        return train_as(world, config, device, output_dir, resume)


def train_as(
    world: "World", config: TrainConfig, device: "torch.device", output_dir: str | None, resume: str | None
) -> dict[str, Any]:
    from trainer.diagnosis import in_training
    from trainer.engine import run
    from trainer.engine.training import Training
    from trainer.runs import checkpoint, run_folder
    from trainer.runtime import device as hardware
    from trainer.runtime.forking import prepare_for_forks

    prepare_for_forks()
    with logging_to_console(silent=not world.leads) as logs, contextlib.ExitStack() as held:
        hardware.tune(device, config.train.autotune, config.train.tf32, config.train.keep_freed_memory)
        # A new folder is made only once the config has proved sound.
        existing = _existing(output_dir) if world.leads else None
        if existing:
            held.enter_context(folders.locked(existing))
            resume = _folders(output_dir, "auto" if config.resume == "auto" else resume)[1]
        resume = world.gather(resume)[0]
        resumed, damaged = (
            checkpoint.load_to_resume(resume, config.resume == "auto") if resume else (None, None)
        )
        training = Training(config, device, resumed, world)
        seen = (training.progress.steps, len(training.data.train), len(training.data.val))
        if len(set(world.gather(seen))) > 1:
            raise UserError("The ranks see different data or checkpoints. Every node needs the same files.")
        folder = world.gather(folders.make(output_dir, "train") if world.leads else None)[0]
        if world.leads:
            if not existing:
                held.enter_context(folders.locked(folder))
                _folders(str(folder), None)  # Another run may have come and gone meanwhile.
            if world.watchdog:
                world.watchdog.reports_to(folder)
            run_folder.prepare(folder, resumed.path if resumed else None, damaged)
            restarts.remember(folder)
            logs.write_to(folder / "train.log")
        del resumed
        summary = run.train(training, config, folder, in_training.search)
        if world.leads:
            restarts.forget()
        return summary


def _after_a_restart(values: dict[str, Any]) -> dict[str, Any]:
    """Ranks that torchrun has restarted continue their own run, whatever the command began with."""
    folder = restarts.unfinished_folder()
    if folder is None:
        return values
    saved = _folders(folder, "auto")[1]
    return values | {"output_dir": folder, "resume": "auto" if saved else values.get("resume") or "auto"}


def _on_top_of_the_resumed_run(values: dict[str, Any]) -> dict[str, Any]:
    """Without a config file or an experiment, a resumed run keeps each setting that is not given again."""
    keys, named = values.pop("overridden", None), trust.named_in(values)
    source = values.get("resume")
    if not source or keys is None or "experiment" in keys:
        return values
    if source == "auto":
        # Such a command must also be able to start the run, so it is taken as whole if it names any data.
        source = _folders(values.get("output_dir"), "auto")[1]
        if not source or any(key.partition(".")[0] in ("data", "model") for key in keys):
            return values

    from trainer.runs import checkpoint

    try:
        run = checkpoint.load(str(source), "resume", "last", sections=())
    except checkpoint.DamagedCheckpointError:  # Resuming says what to do about that.
        return values
    merged = on_top(run.config, values, keys)
    if "train.epochs" in keys and "train.max_steps" not in keys:
        merged["train"]["max_steps"] = None
    config = parse_train_config(merged)
    trust.require_named((config, trust.teacher_of(config.distill, values["distill"])), named, run.path)
    return merged


def _existing(output_dir: str | None) -> Path | None:
    folder = None if output_dir is None else Path(output_dir).expanduser()
    return folder if folder and folder.is_dir() else None


def _folders(output_dir: str | None, resume: str | None) -> tuple[str | None, str | None]:
    """The folder to write to, and the run to continue."""
    target = _existing(output_dir)
    if resume == "auto":
        if target and any(
            (target / f"checkpoints/{name}.safetensors").exists() for name in ("last", "previous")
        ):
            return output_dir, output_dir
        if target and (target / "weights.safetensors").exists():
            raise UserError(
                f"resume: {target} holds a finished run, but no checkpoint. Choose a new output_dir."
            )
        return output_dir, None
    source = None if resume is None else Path(resume).expanduser()
    if source is not None and not (source / "checkpoints").is_dir():
        source = next(
            (parent.parent for parent in (source, source.parent) if parent.name == "checkpoints"), None
        )
    if target and folders.holds_a_run(target) and not (source and source.resolve() == target.resolve()):
        raise UserError(f"output_dir: {target} holds another run. Choose a new folder, or add resume=auto.")
    return output_dir if output_dir is not None or source is None else str(source), resume
