"""Runs a classifier over images and scores its answers."""

import contextlib
import tempfile
from collections.abc import Generator, Iterator

import torch
from torch import Tensor, nn

from trainer.config.train import TrainConfig
from trainer.data.loading.batches import Batch, load_batches, worth_starting
from trainer.data.loading.order import in_order
from trainer.data.loading.prefetch import on_device
from trainer.data.sources import FileImages, Images
from trainer.data.transforms.pipeline import Pipeline
from trainer.distributed.world import ALONE, World
from trainer.evaluation.tally import Scores, Tally
from trainer.evaluation.thresholds import Thresholds
from trainer.models.classifier import Classifier
from trainer.runtime import device as hardware
from trainer.runtime.errors import UserError, listing
from trainer.runtime.interrupts import StopRequest
from trainer.runtime.user_code import TargetError

_BLOCK = 2**20  # outputs that are held at once
_SPOOLED_IN_MEMORY = 2**25  # bytes


def batches_for(
    classifier: Classifier,
    images: Images,
    config: TrainConfig,
    batch_size: int,
    workers: int | None,
    world: World = ALONE,
) -> Generator[Batch, None, None]:
    """This rank's share of the images, in order, prepared for evaluation and on the classifier's device."""
    loaded = load_batches(
        images,
        Pipeline(config.data.eval_transforms, classifier.preprocessing),
        in_order(len(images), batch_size, world.rank, world.size),
        workers and worth_starting(workers, len(images) // world.size),
        classifier.device,
        strict=False,
    )
    with contextlib.closing(loaded):
        yield from on_device(loaded, classifier.device)


def evaluate(
    classifier: Classifier,
    images: Images,
    loss: nn.Module | None,
    config: TrainConfig,
    world: World = ALONE,
    stop: StopRequest | None = None,
    thresholds: Thresholds | None = None,
) -> Scores:
    """Every image is scored, or all that cannot be read are named. `stop` ends it in KeyboardInterrupt."""
    classifier.model.eval()
    batches = batches_for(classifier, images, config, config.eval_batch_size, config.data.workers, world)
    exchange = _Exchange(batches, classifier, world, stop or StopRequest())
    with contextlib.closing(batches), tempfile.SpooledTemporaryFile(_SPOOLED_IN_MEMORY) as spool:
        tally = Tally(config, loss, classifier.device, len(images), spool, thresholds)
        for outputs, labels in exchange.blocks(len(images), config.eval_batch_size):
            tally.add(outputs, labels)
        return tally.scores(images.groups if isinstance(images, FileImages) else None)


class _Exchange:
    """Gives every rank the outputs of all, in blocks that do not depend on the number of ranks."""

    def __init__(
        self, batches: Iterator[Batch], classifier: Classifier, world: World, stop: StopRequest
    ) -> None:
        self.batches, self.classifier, self.world, self.stop = batches, classifier, world, stop
        self.device = classifier.device
        self.unreadable: dict[int, str] = {}
        self.failure: TargetError | None = None

    @torch.no_grad()
    def _next(self) -> tuple[int, Tensor, Tensor] | None:
        """The first index, the fp32 outputs and the labels of this rank's next batch, on the host."""
        try:
            if self.stop.requested or (batch := next(self.batches, None)) is None:
                return None
            output = self.classifier(batch.pixels).float()
        except TargetError as error:  # Every rank raises it, so that they can save together.
            self.failure = error
            return None
        pinned = hardware.can_pin_memory(self.device)
        self.unreadable |= batch.unreadable
        output, labels = (each.to("cpu", non_blocking=pinned) for each in (output, batch.labels))
        return batch.request.indices[0], output, labels

    def blocks(self, images: int, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        coming = self._next()
        classes = max(self.world.gather(coming[1].shape[1] if coming else 1))
        rows = batch_size * max(1, _BLOCK // (batch_size * classes))
        for first in range(0, images, rows):
            own, block = [], []
            while coming and coming[0] < first + rows:
                own.append(coming)
                coming = self._next()
            hardware.synchronize(self.device)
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
