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
from trainer.data.loading.order import Request, Size, balanced_shares
from trainer.data.sources import Images
from trainer.data.transforms.pipeline import Pipeline
from trainer.runtime.errors import UserError
from trainer.runtime.user_code import TargetError

# A spawned worker first imports torch, which takes seconds.
_IMAGES_WORTH_A_SPAWN = 250


class Batch(NamedTuple):
    pixels: Tensor
    labels: Tensor
    request: Request
    unreadable: dict[int, str]  # the reason, by the image's index


def sampling_shares(config: DataConfig, images: Images) -> np.ndarray | None:
    return balanced_shares(images.labels.numpy()) if config.sampler == "balanced" else None


def without_unreadable(batch: Batch) -> Batch:
    """The batch without its unreadable images. No other image takes their place."""
    if not batch.unreadable:
        return batch
    kept = [row for row, index in enumerate(batch.request.indices) if index not in batch.unreadable]
    if not kept:
        return batch._replace(request=batch.request._replace(weight=0.0))
    if len(kept) == 1:
        kept *= 2  # Batch norm needs two images, and a repeat changes no mean.
    request = batch.request._replace(indices=[batch.request.indices[row] for row in kept])
    return batch._replace(pixels=batch.pixels[kept], labels=batch.labels[kept], request=request)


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
    batches = worker_processes.fetch(_Fetcher(images, pipeline), requests, workers, device)
    with contextlib.closing(batches):
        for batch in map(_raised_here, batches):
            if strict and batch.unreadable:
                raise UserError("\n".join(batch.unreadable.values()))
            yield batch


def _raised_here(batch: Batch | TargetError) -> Batch:
    """Raised in a worker, an error would come back wrapped in a traceback."""
    if isinstance(batch, TargetError):
        raise batch
    return batch


class KeptWorkers:
    """Loads one set of images again and again, with workers that stay until `close`.

    The workers are given the requests in an endless cycle, so each pass finds its first batches ready.
    """

    def __init__(self) -> None:
        self._requests: list[Request] = []
        self._cycle: Generator[Batch | TargetError, None, None] | None = None

    def load(
        self,
        images: Images,
        pipeline: Pipeline,
        requests: Iterable[Request],
        workers: int | None,
        device: torch.device,
    ) -> Generator[Batch, None, None]:
        """One pass, as from `load_batches` without `strict`. Workers that are not running start now."""
        requests = list(requests)
        if self._cycle is None or requests != self._requests:
            self.close()
            count = default_workers(images, pipeline, requests, device)[0] if workers is None else workers
            cycle = itertools.cycle(requests)
            self._cycle = worker_processes.fetch(_Fetcher(images, pipeline), cycle, count, device)
            self._requests = requests
        return self._pass(itertools.islice(self._cycle, len(requests)))

    def _pass(self, batches: Iterable[Batch | TargetError]) -> Generator[Batch, None, None]:
        try:
            yield from map(_raised_here, batches)
        except BaseException:  # The next pass could not start in the middle of this one.
            self.close()
            raise

    def close(self) -> None:
        if self._cycle:
            self._cycle.close()
        self._cycle = None


def default_workers(
    images: Images, pipeline: Pipeline, requests: Iterable[Request], device: torch.device
) -> tuple[int, Iterable[Request]]:
    """The number of workers to start, and all the requests again, since this takes the first few."""
    requests = iter(requests)
    if pipeline.works_on_batches(images) or (first := next(requests, None)) is None:
        return 0, requests
    image_bytes = pipeline.wanted.channels * math.prod(first.size or pipeline.wanted.size)
    count = worker_processes.default_count(device, len(first.indices) * image_bytes)
    enough = count * math.ceil(_IMAGES_WORTH_A_SPAWN / len(first.indices))
    ahead = [first, *itertools.islice(requests, enough)]
    count = worth_starting(count, sum(len(request.indices) for request in ahead))
    # A worker without a batch is no use, and nor is one that has the only batch.
    return min(count, len(ahead)) if ahead[1:] else 0, itertools.chain(ahead, requests)


def worth_starting(workers: int, images: int) -> int:
    """How many of these workers would repay their start over so many images."""
    spawned = worker_processes.start_method() == "spawn"
    return min(workers, images // _IMAGES_WORTH_A_SPAWN) if spawned else workers
