"""Makes the tasks of one `srun` the ranks of one run."""

import contextlib
import functools
import os
from collections.abc import Iterator

import torch
from torch.distributed import TCPStore

from trainer.config.schema import flattened, to_plain
from trainer.config.train import TrainConfig
from trainer.distributed import meeting
from trainer.distributed.world import World, joined
from trainer.runtime import device as hardware
from trainer.runtime import slurm
from trainer.runtime.errors import UserError, first_line

# These may hold the time, or a folder on the node's own disk.
_MAY_DIFFER = ("output_dir", "resume", "data.root", "data.cache")


@contextlib.contextmanager
def joined_tasks(config: TrainConfig) -> Iterator[tuple[World, torch.device]]:
    """This task's place among the ranks, and its device."""
    on_a_node = max(slurm.tasks_per_node())
    if config.distributed.nproc not in (1, on_a_node):
        raise UserError(
            f"distributed.nproc is {config.distributed.nproc}, but srun started {on_a_node} task(s) on a "
            f"node, and each task is one rank. Give srun --ntasks-per-node={config.distributed.nproc}, or "
            "set distributed.nproc=1."
        )
    # There is no launcher to serve the store, so rank 0 does.
    with _environment(slurm.rank_environment() | {"TORCHELASTIC_USE_AGENT_STORE": "True"}):
        if os.environ["RANK"] == "0":
            _serve(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        hardware.limit_threads()
        # With --gpus-per-task=1, each task sees only its own device.
        index = 0 if torch.accelerator.device_count() == 1 else int(os.environ["LOCAL_RANK"])
        device = hardware.find(config.device, index)
        with hardware.borrowed(device), joined(device, config.distributed.timeout) as world:
            _require_one_config(world, config)
            yield world, device


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


@functools.cache
def _serve(address: str, port: int) -> TCPStore:
    """Serve the store until this process ends, since another task may start a script's next run first."""
    try:
        return meeting.serve(address, port)
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"distributed: rank 0 cannot listen on port {port} ({first_line(error)}). "
            "Set MASTER_PORT to a free one."
        ) from None


def _require_one_config(world: World, config: TrainConfig) -> None:
    """Tasks that were meant as separate runs, with a seed each for example, must not be averaged."""
    first, *others = world.gather(flattened(to_plain(config)))
    for other in others:
        keys = [key for key in first | other if key not in _MAY_DIFFER]
        if different := [key for key in keys if first.get(key) != other.get(key)]:
            raise UserError(
                f"The tasks of one srun are the ranks of one run, but they differ in {', '.join(different)}. "
                "For separate runs, use a job array, or an srun -n1 for each."
            )
