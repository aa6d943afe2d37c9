"""`ampclas train`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer.commands import folders
from trainer.config.train import TrainConfig, parse_train_config
from trainer.errors import UserError, require_extra
from trainer.processes import launched_ranks
from trainer.reporting.logs import logging_to_console

if TYPE_CHECKING:
    import torch

    from trainer.distributed.world import World


def main(values: dict[str, Any]) -> dict[str, Any]:
    config = parse_train_config(values)
    if config.train.tensorboard:
        require_extra("tensorboard", "train.tensorboard", "tensorboard")
    output_dir, resume = _folders(config.output_dir, config.resume)

    ranks = launched_ranks()
    if ranks is None and config.distributed.nproc > 1:
        from trainer.distributed.launcher import launch

        return launch(values, config.distributed.nproc)

    from trainer import device as hardware
    from trainer.distributed.world import ALONE, joined

    if (ranks or 1) == 1:
        return train_as(ALONE, config, hardware.resolve(config.device), output_dir, resume)
    device = hardware.resolve(config.device, int(os.environ.get("LOCAL_RANK", "0")))
    with joined(device, config.distributed.timeout) as world:
        return train_as(world, config, device, output_dir, resume)


def train_as(
    world: "World", config: TrainConfig, device: "torch.device", output_dir: str | None, resume: str | None
) -> dict[str, Any]:
    from trainer.engine import checkpoint, run
    from trainer.engine.training import Training

    with logging_to_console(silent=not world.leads) as logs:
        resumed = checkpoint.load(resume, "resume", "last", ("model", "optimizer", "ema")) if resume else None
        training = Training(config, device, resumed, world)
        if (
            len(
                set(world.gather((training.progress.steps, len(training.data.train), len(training.data.val))))
            )
            > 1
        ):
            raise UserError("The ranks see different data or checkpoints. Every node needs the same files.")
        folder = world.gather(folders.make(output_dir, "train") if world.leads else None)[0]
        if world.leads:
            if world.watchdog:
                world.watchdog.reports_to(folder)
            if resumed:
                run.carry_over(resumed.path, folder)
            logs.write_to(folder / "train.log")
        del resumed
        return run.train(training, config, folder)


def _folders(output_dir: str | None, resume: str | None) -> tuple[str | None, str | None]:
    """The folder to write to, and the run to continue."""
    target = None if output_dir is None else Path(output_dir).expanduser()
    occupied = target is not None and folders.holds_a_run(target)
    if resume == "auto":
        return output_dir, output_dir if target and any(target.glob("checkpoints/last.*")) else None
    source = None if resume is None else Path(resume).expanduser()
    if source is not None and not (source / "checkpoints").is_dir():
        source = next(
            (parent.parent for parent in (source, source.parent) if parent.name == "checkpoints"), None
        )
    if occupied and target and not (source and source.resolve() == target.resolve()):
        raise UserError(f"output_dir: {target} holds another run. Choose a new folder, or add resume=auto.")
    return output_dir if output_dir is not None or source is None else str(source), resume
