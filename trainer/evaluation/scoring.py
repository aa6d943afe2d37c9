"""Runs a classifier over images and scores its answers."""

import contextlib
import functools
import tempfile
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from trainer.config.train import TrainConfig
from trainer.data.loading.batches import Batch, KeptWorkers, load_batches, worth_starting
from trainer.data.loading.order import in_order
from trainer.data.loading.prefetch import on_device
from trainer.data.sources import FileImages, Images
from trainer.data.transforms.pipeline import Pipeline
from trainer.distributed.world import ALONE, World
from trainer.evaluation import units
from trainer.evaluation.tally import Scores, Tally
from trainer.evaluation.thresholds import Thresholds
from trainer.models.classifier import Classifier
from trainer.runtime.errors import UserError, listing
from trainer.runtime.interrupts import StopRequest
from trainer.runtime.user_code import TargetError

_BLOCK = 2**20  # outputs that are held at once
_SPOOLED_IN_MEMORY = 2**25  # bytes

_Blocks = Iterable[tuple[Tensor, Tensor]]  # of outputs and labels


def batches_for(
    classifier: Classifier,
    images: Images,
    config: TrainConfig,
    batch_size: int,
    workers: int | None,
    world: World = ALONE,
    kept: KeptWorkers | None = None,
) -> Generator[Batch, None, None]:
    """This rank's share of the images, in order, prepared for evaluation and on the classifier's device."""
    load = kept.load if kept else functools.partial(load_batches, strict=False)
    loaded = load(
        images,
        Pipeline(config.data.eval_transforms, classifier.preprocessing),
        in_order(len(images), batch_size, world.rank, world.size),
        workers and worth_starting(workers, len(images) // world.size),
        classifier.device,
    )
    return _closed_after(loaded, classifier.device)


def _closed_after(loaded: Generator[Batch, None, None], device: torch.device) -> Generator[Batch, None, None]:
    with contextlib.closing(loaded):
        yield from on_device(loaded, device)


def evaluate(
    classifier: Classifier,
    images: Images,
    loss: nn.Module | None,
    config: TrainConfig,
    world: World = ALONE,
    stop: StopRequest | None = None,
    thresholds: Thresholds | None = None,
    kept: KeptWorkers | None = None,
) -> Scores:
    """Every image is scored, or all that cannot be read are named. `stop` ends it in KeyboardInterrupt."""
    classifier.model.eval()
    batches = batches_for(
        classifier, images, config, config.eval_batch_size, config.data.workers, world, kept
    )
    exchange = _Exchange(batches, classifier, world, stop or StopRequest())
    with contextlib.closing(batches):
        blocks = exchange.blocks(len(images), config.eval_batch_size)
        return _Scorer(config, classifier.classes, loss, classifier.device, thresholds)(blocks, images)


def of_outputs(
    outputs: Tensor,
    images: Images,
    loss: nn.Module | None,
    config: TrainConfig,
    classes: list[str],
    device: torch.device | None = None,
) -> Scores:
    """As `evaluate`, from the outputs that one kept. `device` is that of the loss."""
    blocks = _in_blocks(outputs, images.labels, config)
    return _Scorer(config, classes, loss, device or outputs.device, None)(blocks, images)


def _block_rows(batch_size: int, classes: int) -> int:
    return batch_size * max(1, _BLOCK // (batch_size * classes))


def _in_blocks(outputs: Tensor, labels: Tensor, config: TrainConfig) -> _Blocks:
    rows = _block_rows(config.eval_batch_size, outputs.shape[1])
    return zip(outputs.split(rows), labels.split(rows), strict=True)


@dataclass
class _Scorer:
    config: TrainConfig
    classes: list[str]
    loss: nn.Module | None
    device: torch.device
    thresholds: Thresholds | None

    def __call__(self, blocks: _Blocks, images: Images) -> Scores:
        config, groups = self.config, images.groups if isinstance(images, FileImages) else None
        merged, is_needed_later = units.of(images, config), config.data.folds or config.eval.by
        if not (merged or is_needed_later or config.eval.calibrate):
            return self._tallied(blocks, len(images), groups)
        held = list(blocks)
        outputs, labels = (torch.cat([part.cpu() for part in parts]) for parts in zip(*held, strict=True))
        scores = self._tallied(held, len(images), groups)
        if merged:
            groups = None if groups is None else groups[merged.firsts]
            of_units = _in_blocks(merged.merged(outputs, config), labels[merged.firsts], config)
            whole = self._tallied(of_units, len(merged.keys), groups)
            scores = replace(whole, of_images=scores.answers, overflowed=scores.overflowed)
        return replace(scores, outputs=outputs)

    def _tallied(self, blocks: _Blocks, count: int, groups: np.ndarray | None) -> Scores:
        with tempfile.SpooledTemporaryFile(_SPOOLED_IN_MEMORY) as spool:
            tally = Tally(self.config, self.loss, self.device, count, spool, self.thresholds, self.classes)
            for outputs, labels in blocks:
                tally.add(outputs, labels)
            return tally.scores(groups)


class _Exchange:
    """Gives every rank the outputs of all, in blocks that do not depend on the number of ranks."""

    def __init__(
        self, batches: Iterator[Batch], classifier: Classifier, world: World, stop: StopRequest
    ) -> None:
        self.batches, self.classifier, self.world, self.stop = batches, classifier, world, stop
        self.unreadable: dict[int, str] = {}
        self.failure: TargetError | None = None

    @torch.no_grad()
    def _next(self) -> tuple[int, Tensor, Tensor] | None:
        """The first index, the fp32 outputs and the labels of this rank's next batch. It does not wait."""
        try:
            if self.stop.requested or (batch := next(self.batches, None)) is None:
                return None
            output = self.classifier(batch.pixels).float()
        except TargetError as error:  # Every rank raises it, so that they can save together.
            self.failure = error
            return None
        self.unreadable |= batch.unreadable
        return batch.request.indices[0], output, batch.labels

    def blocks(self, images: int, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        coming = self._next()
        classes = max(self.world.gather(coming[1].shape[1] if coming else 1))
        rows = _block_rows(batch_size, classes)
        for first in range(0, images, rows):
            own, block = [], []
            while coming and coming[0] < first + rows:
                own.append(coming)
                coming = self._next()
            if self.world.size > 1:  # A pickled tensor would arrive on the sender's GPU.
                own = [(index, outputs.cpu(), labels.cpu()) for index, outputs, labels in own]
            for theirs, unreadable, failure in self.world.gather((own, self.unreadable, self.failure)):
                if failure:
                    raise failure
                block += theirs
                self.unreadable |= unreadable
            block.sort(key=lambda part: part[0])
            if sum(len(labels) for _, _, labels in block) < min(rows, images - first):
                raise KeyboardInterrupt  # A rank was asked to stop, and left its batches out.
            if not self.unreadable:
                yield torch.cat([part[1] for part in block]), torch.cat([part[2] for part in block])
        if self.unreadable:
            raise UserError(listing([self.unreadable[index] for index in sorted(self.unreadable)]))
