"""Which images each batch holds, and the loader that fetches them."""

import itertools
import os
import signal
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from trainer import device as hardware
from trainer.data.pipeline import Pipeline
from trainer.data.sources import Images
from trainer.errors import UserError


class Request(NamedTuple):
    indices: list[int]
    seeds: list[int]
    weight: float = 1.0  # this batch's share of the images in its optimizer step
    ends_step: bool = True

    @property
    def seed(self) -> int:
        """For what is drawn once a batch. It is apart from the seed of any image."""
        return self.seeds[0] // 2 + 1


class Batch(NamedTuple):
    pixels: Tensor
    labels: Tensor
    request: Request
    unreadable: dict[int, str]


@dataclass(frozen=True)
class TrainingOrder:
    """The batches of any step follow from the seed alone, so a run can continue anywhere."""

    images: int
    batch_size: int
    accumulate: int
    drop_last: bool
    seed: int
    rank: int = 0
    ranks: int = 1

    def _edges(self) -> list[int]:
        """Where each batch of an epoch starts, and where the last one ends."""
        edges = list(range(0, self.images + 1, self.batch_size * self.ranks))
        left_over = self.images - edges[-1]
        if len(edges) == 1:
            return [0, self.images]
        if self.drop_last or not left_over:
            return edges
        # Batch norm cannot train on one image, so a single one joins the batch before it.
        return [*(edges[:-1] if left_over == 1 else edges), self.images]

    @property
    def steps_per_epoch(self) -> int:
        return -(-(len(self._edges()) - 1) // self.accumulate)

    def requests(self, first_step: int, total_steps: int) -> Iterator[Request]:
        edges, steps_per_epoch = self._edges(), self.steps_per_epoch
        for step in range(first_step, total_steps):
            epoch, within = divmod(step, steps_per_epoch)
            if step == first_step or within == 0:
                generator = np.random.RandomState([self.seed, epoch])
                order, seeds = generator.permutation(self.images), generator.randint(2**63, size=self.images)
            bounds = edges[within * self.accumulate : (within + 1) * self.accumulate + 1]
            for start, end in itertools.pairwise(bounds):
                own = np.array_split(np.arange(start, end), self.ranks)[self.rank]
                # Gradients are averaged over the ranks, whose shares of a short batch differ.
                weight = self.ranks * len(own) / (bounds[-1] - bounds[0])
                if self.ranks > 1 and len(own) < min(2, self.batch_size):
                    # Every rank must take part, and batch norm needs two images. Repeats change no mean.
                    own = np.repeat(own if len(own) else start, 2)
                yield Request(order[own].tolist(), seeds[own].tolist(), weight, end == bounds[-1])


def in_order(images: int, batch_size: int, rank: int = 0, ranks: int = 1) -> Iterator[Request]:
    """Ranks take whole batches in turn, so the batches are those of one process."""
    for start in range(rank * batch_size, images, ranks * batch_size):
        indices = list(range(start, min(start + batch_size, images)))
        yield Request(indices, [0] * len(indices))


@dataclass
class _Fetcher(torch.utils.data.Dataset):
    images: Images
    pipeline: Pipeline

    def __getitem__(self, request: Request) -> Batch:
        pixels, unreadable = self.pipeline(self.images, request.indices, request.seeds)
        return Batch(pixels, self.images.labels[request.indices], request, unreadable)


def _as_is(item: Any) -> Any:
    return item


def _leave_interrupts_to_the_parent(_worker: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def load_batches(
    images: Images,
    pipeline: Pipeline,
    requests: Iterable[Request],
    workers: int | None,
    device: torch.device,
    strict: bool = True,
) -> Generator[Batch, None, None]:
    """With `strict`, an image that cannot be read is an error that names it."""
    if workers is None:
        workers = 0 if pipeline.works_on_batches(images) else _default_workers(device)
    loader = DataLoader(
        _Fetcher(images, pipeline),
        batch_size=None,
        sampler=requests,
        num_workers=workers,
        collate_fn=_as_is,
        pin_memory=hardware.can_pin_memory(device),
        worker_init_fn=_leave_interrupts_to_the_parent,
        generator=torch.Generator(),
    )
    for batch in loader:
        # Raised in a worker, the error would come back wrapped in a traceback.
        if strict and batch.unreadable:
            raise UserError("\n".join(batch.unreadable.values()))
        yield batch


def _default_workers(device: torch.device) -> int:
    """On a CPU, workers take their cores from the model."""
    cores = max(1, hardware.cpu_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    return min(8, cores // 4 if device.type == "cpu" else cores - 1)
