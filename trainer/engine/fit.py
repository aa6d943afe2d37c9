"""Config in, finished run out. It starts the ranks or joins them, and can run many times in a process."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from trainer.config.schema import to_plain
from trainer.config.train import TrainConfig
from trainer.distributed.restarts import SmallerBatchError
from trainer.runs import folders
from trainer.runtime import clock, slurm
from trainer.runtime.errors import UserError, require_extra
from trainer.runtime.interrupts import warnings_passed_on
from trainer.runtime.processes import launched_ranks

if TYPE_CHECKING:
    import torch

    from trainer.distributed.world import World


class Planned(NamedTuple):
    config: TrainConfig  # of a new run, with its output_dir
    tried: list[dict[str, Any]]  # for the summary


Plan = Callable[[TrainConfig, "World", "torch.device"], Planned]  # It runs in each rank.


@clock.running()
@warnings_passed_on()
def fit(config: TrainConfig, plan: Plan | None = None) -> dict[str, Any]:
    """Returns the run's summary. An interrupted run ends in KeyboardInterrupt, once it has been saved."""
    config.check_for_training()
    if config.train.tensorboard:
        require_extra("tensorboard", "train.tensorboard", "tensorboard")
    ranks = started_ranks()
    if sys.platform == "win32" and (ranks or config.distributed.nproc) > 1:
        raise UserError(
            "distributed.nproc: on Windows a run is one process. torch's Windows builds lack NCCL and libuv, "
            "through which ranks talk. Set distributed.nproc=1 and start it without torchrun, or use WSL 2."
        )
    # The leader checks the folder again under its lock. Here, a refusal need not wait for torch to load.
    if ranks is None and (folder := folders.existing(config.output_dir)):
        folders.require_free(folder)
    output_dir, resume = folders.for_training(config.output_dir, config.resume)

    if ranks is None and config.distributed.nproc > 1:
        return _in_new_ranks(config)

    from trainer.engine.rank import train_as

    with _joined(config, ranks or 1) as (world, device):
        if plan is None:
            return train_as(world, config, device, output_dir, resume)
        chosen, tried = plan(config, world, device)
        return train_as(world, chosen, device, chosen.output_dir, None, tried)


def started_ranks() -> int | None:
    """How many ranks srun or a launcher has started, of which this process is one. None if neither has."""
    return slurm.tasks() if slurm.tasks() > 1 else launched_ranks()


def _in_new_ranks(config: TrainConfig) -> dict[str, Any]:
    from trainer.distributed.launcher import launch

    while True:
        try:
            return launch(to_plain(config), config.distributed.nproc)
        except SmallerBatchError as ended:
            smaller, folder = ended.micro_batch, str(ended.folder)
            print(f"Out of memory. The ranks start again with train.micro_batch={smaller}.", file=sys.stderr)
            resume = "auto" if folders.resumable(folder) else config.resume or "auto"
            config = dataclasses.replace(config, output_dir=folder, resume=resume)
            config = config.with_train(micro_batch=smaller)


@contextlib.contextmanager
def _joined(config: TrainConfig, ranks: int) -> Iterator[tuple["World", "torch.device"]]:
    """This process's place among the ranks, and its device."""
    from trainer.distributed import srun, world
    from trainer.runtime import device as hardware

    if slurm.tasks() > 1:
        with srun.joined_tasks(config) as place:
            yield place
    elif ranks > 1:
        device = hardware.find(config.device, int(os.environ.get("LOCAL_RANK", "0")))
        with hardware.borrowed(device), world.joined(device, config.distributed.timeout) as others:
            yield others, device
    else:
        with hardware.borrowed(hardware.find(config.device)) as device:
            yield world.ALONE, device
