"""The loader that fetches batches, in this process or in workers."""

import dataclasses
import multiprocessing
import os
import signal
import threading
from collections.abc import Generator, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from trainer import device as hardware
from trainer.data.order import Request, Size, TrainingOrder, in_order
from trainer.data.pipeline import Pipeline
from trainer.data.sources import Images
from trainer.errors import UserError
from trainer.processes import STOP_SIGNALS, stop_signals_held

__all__ = ["Batch", "Request", "TrainingOrder", "in_order", "load_batches", "without_unreadable"]


class Batch(NamedTuple):
    pixels: Tensor
    labels: Tensor
    request: Request
    unreadable: dict[int, str]


def without_unreadable(batch: Batch) -> Batch:
    """The images that could be read. No other image takes the place of one that could not."""
    if not batch.unreadable:
        return batch
    kept = [row for row, index in enumerate(batch.request.indices) if index not in batch.unreadable]
    if not kept:
        return batch._replace(request=batch.request._replace(weight=0.0))
    kept *= 2 if len(kept) == 1 else 1  # Batch norm needs two images. Repeats change no mean.
    return batch._replace(pixels=batch.pixels[kept], labels=batch.labels[kept])


@dataclass
class _Fetcher(torch.utils.data.Dataset):
    images: Images
    pipeline: Pipeline
    resized: dict[Size, Pipeline] = field(default_factory=dict)

    def __getitem__(self, request: Request) -> Batch:
        pixels, unreadable = self._at(request.size)(self.images, request.indices, request.seeds)
        return Batch(pixels, self.images.labels[request.indices], request, unreadable)

    def _at(self, size: Size | None) -> Pipeline:
        if size is None:
            return self.pipeline
        if size not in self.resized:
            wanted = dataclasses.replace(self.pipeline.wanted, size=size)
            self.resized[size] = Pipeline(self.pipeline.steps, wanted, self.pipeline.fast_decode)
        return self.resized[size]


def _as_is(item: Any) -> Any:
    return item


def _follow_the_parent(_worker: int) -> None:
    # Terminals and schedulers signal every process of a job, but the run needs its batch in order to save.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    # torch's own watch misses a parent that is killed while the worker starts.
    threading.Thread(target=_end_with_the_parent, daemon=True).start()


def _end_with_the_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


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
        worker_init_fn=_follow_the_parent,
        generator=torch.Generator(),
    )
    with stop_signals_held():
        batches = iter(loader)
    try:
        for batch in batches:
            # Raised in a worker, the error would come back wrapped in a traceback.
            if strict and batch.unreadable:
                raise UserError("\n".join(batch.unreadable.values()))
            yield batch
    finally:
        # A traceback that keeps this frame would keep the workers, and Python waits for them at exit.
        if workers:
            batches._shutdown_workers()  # type: ignore[attr-defined]


def _default_workers(device: torch.device) -> int:
    """On a CPU, workers take their cores from the model."""
    cores = max(1, hardware.cpu_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    return min(8, cores // 4 if device.type == "cpu" else cores - 1)
