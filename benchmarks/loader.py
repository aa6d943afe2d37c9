"""One loader process alone: training crops of 224 px from JPEG files, against torchvision's ImageFolder."""

import dataclasses
import functools
from collections.abc import Iterable
from pathlib import Path

import torch
import torchvision
from torch.utils.data import DataLoader

from benchmarks import jpegs
from benchmarks.peers import tutorial_transform
from benchmarks.report import Bench, ratio
from trainer.config import transforms
from trainer.config.data import FolderData
from trainer.data.loading.batches import load_batches
from trainer.data.loading.order import TrainingOrder
from trainer.data.loading.reductions import attach_cache
from trainer.data.sources import Images
from trainer.data.transforms.pipeline import Pipeline, Preprocessing
from trainer.runtime.timing import sample_seconds

CPU = torch.device("cpu")
CROP = transforms.RandomResizedCrop()
PEER = "ImageFolder, left as uint8"  # Our loader does not normalise either.
PHOTOS = {(500, 375): 256, (1600, 1200): 64, (4000, 3000): 16}  # files of each size; the first is ImageNet's


def _drain(batches: Iterable[object]) -> None:
    for _ in batches:
        pass


def _images_per_second(bench: Bench, root: Path, size: int) -> dict[str, list[float]]:
    data = FolderData(root=str(root)).build()
    count, wanted = len(data.train), Preprocessing(3, (size, size), data.mean, data.std)
    order = TrainingOrder(count, 32, 1, False, seed=0)
    starts = iter(range(0, 10**6, order.steps_per_epoch))

    def ours(pipeline: Pipeline, images: Images = data.train) -> None:
        start = next(starts)
        _drain(load_batches(images, pipeline, order.requests(start, start + order.steps_per_epoch), 0, CPU))

    def theirs(transform: object) -> None:
        _drain(DataLoader(torchvision.datasets.ImageFolder(root / "train", transform), 32, shuffle=True))

    usual = tutorial_transform(size, CROP.scale)
    as_bytes = torchvision.transforms.Compose([*usual.transforms[:2], torchvision.transforms.PILToTensor()])
    steps = (CROP, transforms.Flip())
    cached = dataclasses.replace(data)
    attach_cache(
        cached, FolderData(root=str(root), cache=str(root / "cache"), train_transforms=steps), wanted, ()
    )
    ours(Pipeline(steps, wanted), cached.train)  # which fills it
    contenders = {
        "ours, data.cache=true": functools.partial(ours, Pipeline(steps, wanted, True), cached.train),
        "ours": functools.partial(ours, Pipeline(steps, wanted, fast_decode=True)),
        "ours, data.fast_decode=false": functools.partial(ours, Pipeline(steps, wanted)),
        "ImageFolder": functools.partial(theirs, usual),
        PEER: functools.partial(theirs, as_bytes),
    }
    seconds = sample_seconds(contenders, bench.size(5), CPU, warmup=bench.size(1, 0))
    return {name: [count / each for each in values] for name, values in seconds.items()}


def run(bench: Bench) -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in a worker
    try:
        for (width, height), count in PHOTOS.items():
            shrunk = (width // 10, height // 10) if bench.tiny else (width, height)
            root = jpegs.write_classes(
                bench.scratch / f"photos{width}", bench.size(count), shrunk, distinct=4
            )
            samples = _images_per_second(bench, root, bench.size(224, 16))
            bench.table(f"The loader on JPEG files of {width}x{height}", samples, "img/s", PEER)
            speed_up = ratio(samples["ours"], samples[PEER])
            bench.target(f"loader, {width}x{height}: over {PEER}", speed_up, at_least=1.3)
        speed_up = ratio(samples["ours, data.cache=true"], samples["ours"])
        bench.target(f"loader, {width}x{height}: the cache over none", speed_up, at_least=10)
    finally:
        torch.set_num_threads(threads)
