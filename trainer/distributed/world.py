"""The processes of a run, and what they exchange apart from gradients."""

import contextlib
import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from trainer.distributed import meeting
from trainer.distributed.watchdog import SUPERVISED, Watchdog
from trainer.runtime import device as hardware
from trainer.runtime import slurm
from trainer.runtime.errors import UserError, first_line


@dataclass(frozen=True)
class World:
    """This process's place among the ranks. The default is a run of one process."""

    rank: int = 0
    size: int = 1
    watchdog: Watchdog | None = None
    _polls: deque[tuple[Any, torch.Tensor]] = field(default_factory=deque, compare=False, repr=False)

    @property
    def leads(self) -> bool:
        """Only the leader writes files and talks to the user."""
        return self.rank == 0

    def arrive(self, meeting: bool = False) -> None:
        """Advance this rank's position, so that the watchdog can see which rank is behind.

        A meeting is a collective that every rank joins. The high bits count meetings, and the low 32 count
        layers since the last meeting, because ranks may run different numbers of layers.
        """
        if self.watchdog:
            position = self.watchdog.position
            self.watchdog.position = (position | 0xFFFFFFFF) + 1 if meeting else position + 1

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            self.arrive(meeting=True)
            dist.all_gather_object(values, value)
        return values

    def any(self, flag: bool) -> bool:
        return self.any_earlier(flag, 0)

    def any_earlier(self, flag: bool, lag: int) -> bool:
        """Whether any rank's flag was set `lag` calls ago. That answer has arrived, so no rank waits."""
        if self.size == 1:
            return flag
        self.arrive(meeting=True)
        count = torch.tensor(int(flag))  # On the host, so that no device is waited for.
        self._polls.append((dist.all_reduce(count, async_op=True), count))
        answer = False
        while len(self._polls) > lag:
            exchange, count = self._polls.popleft()
            exchange.wait()
            answer = bool(count.numpy())
        return answer


ALONE = World()


@contextlib.contextmanager
def joined(device: torch.device, timeout: float) -> Iterator[World]:
    """Join the ranks that the environment describes, as torchrun and our own launcher set it."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    # torch must time out later than the watchdog, which can name the rank at fault.
    patience = timedelta(seconds=timeout + 60)
    store, prefix = _meet(rank, size, patience)
    dist.init_process_group(
        hardware.collective_backend(device),
        store=dist.PrefixStore(f"{prefix}/group", store),
        rank=rank,
        world_size=size,
        timeout=patience,
    )
    # A connection of its own, which no waiting call of the main thread can hold up.
    with Watchdog(dist.PrefixStore(prefix, meeting.connect(patience)), rank, size, timeout) as watchdog:
        world = World(rank, size, watchdog)
        interrupted = False
        try:
            yield world
        except KeyboardInterrupt:
            interrupted = True
        world.any(False)  # No rank leaves while another is still writing.
    dist.destroy_process_group()
    if interrupted:
        raise KeyboardInterrupt


def _meet(rank: int, size: int, patience: timedelta) -> tuple[dist.Store, str]:
    """The store, and the prefix of the keys in it that belong to these ranks alone."""
    try:
        store, _, _ = next(dist.rendezvous("env://", timeout=patience))
        if SUPERVISED in os.environ:
            return store, os.environ[SUPERVISED]
        # Should two SLURM steps pick one port, the tasks of one must not join the other.
        job = f"ampclas/{os.environ.get(slurm.STEP, '')}"
        attempt = meeting.agree_on_attempt(dist.PrefixStore(job, store), rank, size, patience.total_seconds())
    except dist.DistError as error:
        raise UserError(
            f"distributed: rank {rank} could not meet the others at {os.environ['MASTER_ADDR']}, port "
            f"{os.environ['MASTER_PORT']} ({first_line(error)}). Every process of the job must run this "
            "command, and be able to reach that address."
        ) from None
    return store, f"{job}/{attempt}"
