"""Lets a DDP rank that has run out of memory leave a step, so that all ranks can take that step again."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from trainer.compat.torch_private import finish_reducing
from trainer.config.train import Distributed
from trainer.distributed.replica import Replica
from trainer.distributed.world import World


class OtherRankMemoryError(MemoryError):
    """Another rank ran out of memory in this step, so the exchanged gradients are incomplete."""


class Exchange:
    """Before each update, every rank calls `require_every_rank` or, if its own pass failed, `drop_out`."""

    def __init__(self, engine: DistributedDataParallel, world: World) -> None:
        self._engine, self._world = engine, world
        # The count of buckets sent in this step. The hook is not given `self`, since torch's own C++ would
        # then hold a circle of references that Python cannot collect.
        self._sent = [0]
        engine.register_comm_hook(self._sent, _count_and_average)

    def require_every_rank(self) -> None:
        if self._any_failed(False):
            raise OtherRankMemoryError("Another rank is out of memory.")

    def drop_out(self) -> None:
        """Sends the gradients that the other ranks wait for, and tells them. DDP must then be built anew."""
        finish_reducing(self._engine, self._sent[0])
        self._any_failed(True)

    def _any_failed(self, failed: bool) -> bool:
        self._sent[0] = 0
        self._world.arrive(meeting=True)
        count = torch.tensor(int(failed))  # On the host, so that no device is waited for.
        dist.all_reduce(count)
        return bool(count.numpy())


def _count_and_average(sent: list[int], bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    averaged = allreduce_hook(dist.group.WORLD, bucket)  # type: ignore[arg-type]
    sent[0] += 1
    return averaged


def exchange_of(replica: Replica, world: World, settings: Distributed) -> Exchange | None:
    """None where layers talk to other ranks inside a pass, since no rank can leave such a pass."""
    if isinstance(replica.forward, DistributedDataParallel) and not settings.sync_batch_norm:
        return Exchange(replica.forward, world)
    return None
