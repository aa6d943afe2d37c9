"""The loader that fetches batches, in this process or in workers."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Generator, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.config.data import DataConfig
from trainer.data.loading import workers as worker_processes
from trainer.data.loading.order import Request, Size, TrainingOrder, balanced_shares, in_order
from trainer.data.sources import Images
from trainer.data.transforms.pipeline import Pipeline
from trainer.runtime.errors import UserError
from trainer.runtime.user_code import TargetError

__all__ = ["Batch", "Request", "TrainingOrder", "in_order", "load_batches", "without_unreadable"]

# A spawned worker first imports torch, for seconds, and each evaluation starts workers of its own.
_IMAGES_WORTH_A_SPAWN = 250


class Batch(NamedTuple):
    pixels: Tensor
    labels: Tensor
    request: Request
    unreadable: dict[int, str]


def sampling_shares(config: DataConfig, images: Images) -> np.ndarray | None:
    return balanced_shares(images.labels.numpy()) if config.sampler == "balanced" else None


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

    def __getitem__(self, request: Request) -> Batch | TargetError:
        try:
            pixels, unreadable = self._at(request.size)(self.images, request.indices, request.seeds)
            return Batch(pixels, self.images.labels_of(request.indices), request, unreadable)
        except TargetError as error:
            return error

    def _at(self, size: Size | None) -> Pipeline:
        if size is None:
            return self.pipeline
        if size not in self.resized:
            wanted = dataclasses.replace(self.pipeline.wanted, size=size)
            self.resized[size] = Pipeline(self.pipeline.steps, wanted, self.pipeline.fast_decode)
        return self.resized[size]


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
        workers, requests = default_workers(images, pipeline, requests, device)
    with contextlib.closing(
        worker_processes.fetch(_Fetcher(images, pipeline), requests, workers, device)
    ) as batches:
        for batch in batches:
            # Raised in a worker, an error would come back wrapped in a traceback.
            if isinstance(batch, TargetError):
                raise batch
            if strict and batch.unreadable:
                raise UserError("\n".join(batch.unreadable.values()))
            yield batch


def default_workers(
    images: Images, pipeline: Pipeline, requests: Iterable[Request], device: torch.device
) -> tuple[int, Iterable[Request]]:
    """Their count, and the requests, of which it has looked at the first few."""
    requests = iter(requests)
    if pipeline.works_on_batches(images) or (first := next(requests, None)) is None:
        return 0, requests
    batch_bytes = (
        len(first.indices) * pipeline.wanted.channels * math.prod(first.size or pipeline.wanted.size)
    )
    count = worker_processes.default_count(device, batch_bytes)
    enough = count * math.ceil(_IMAGES_WORTH_A_SPAWN / len(first.indices))
    ahead = [first, *itertools.islice(requests, enough)]
    count = worth_starting(count, sum(len(request.indices) for request in ahead))
    # A worker without a batch is no use, and nor is one that has the only batch.
    return min(count, len(ahead)) if ahead[1:] else 0, itertools.chain(ahead, requests)


def worth_starting(workers: int, images: int) -> int:
    """How many of these workers would repay their start over so many images."""
    spawned = worker_processes.start_method() == "spawn"
    return min(workers, images // _IMAGES_WORTH_A_SPAWN) if spawned else workers
