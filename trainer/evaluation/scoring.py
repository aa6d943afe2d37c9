"""Runs a classifier over images and scores its answers."""

import contextlib
import tempfile
from collections.abc import Generator, Iterator

import torch
from torch import Tensor, nn

from trainer.config.train import TrainConfig
from trainer.data.loading.batches import Batch, in_order, load_batches, worth_starting
from trainer.data.loading.prefetch import on_device
from trainer.data.sources import Images
from trainer.data.transforms.pipeline import Pipeline
from trainer.distributed.world import ALONE, World
from trainer.evaluation.tally import THRESHOLD, Scores, Tally, probabilities
from trainer.evaluation.thresholds import Thresholds
from trainer.models.classifier import Classifier
from trainer.runtime import device as hardware
from trainer.runtime.errors import UserError, listing
from trainer.runtime.interrupts import StopRequest
from trainer.runtime.user_code import TargetError

__all__ = ["THRESHOLD", "Scores", "evaluate", "predict", "probabilities", "ranked"]

_BLOCK = 2**20  # outputs that are held at once
_SPOOLED_IN_MEMORY = 2**25  # bytes


@torch.no_grad()
def predict(
    classifier: Classifier,
    images: Images,
    config: TrainConfig,
    batch_size: int,
    workers: int | None,
    strict: bool = True,
    world: World = ALONE,
) -> Generator[tuple[Batch, Tensor], None, None]:
    """Each batch in order, with the model's output in fp32."""
    classifier.model.eval()
    pipeline = Pipeline(config.data.eval_transforms, classifier.preprocessing)
    loaded = load_batches(
        images,
        pipeline,
        in_order(len(images), batch_size, world.rank, world.size),
        workers and worth_starting(workers, len(images) // world.size),
        classifier.device,
        strict,
    )
    with contextlib.closing(loaded):
        for batch in on_device(loaded, classifier.device):
            yield batch, classifier(batch.pixels).float()


def ranked(outputs: Tensor) -> Tensor:
    """Classes from best to worst. Ties, which 16 bits make common, go to the lower index."""
    return outputs.sort(dim=1, descending=True, stable=True).indices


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
    batch_size = config.eval.batch_size or config.train.batch_size
    batches = predict(classifier, images, config, batch_size, config.data.workers, False, world)
    with contextlib.closing(batches), tempfile.SpooledTemporaryFile(_SPOOLED_IN_MEMORY) as spool:
        tally = Tally(config, loss, classifier.device, len(images), spool, thresholds)
        for outputs, labels in _Exchange(batches, classifier.device, world, stop).blocks(
            len(images), batch_size
        ):
            tally.add(outputs, labels)
        return tally.scores()


class _Exchange:
    """Gives every rank the outputs of all, in blocks that do not depend on the number of ranks."""

    def __init__(
        self,
        batches: Iterator[tuple[Batch, Tensor]],
        device: torch.device,
        world: World,
        stop: StopRequest | None,
    ) -> None:
        self.batches, self.device, self.world, self.stop = batches, device, world, stop or StopRequest()
        self.unreadable: dict[int, str] = {}
        self.failure: TargetError | None = None

    def _next(self) -> tuple[int, Tensor, Tensor] | None:
        try:
            if self.stop.requested or (found := next(self.batches, None)) is None:
                return None
        except TargetError as error:  # Every rank raises it, so that they can save together.
            self.failure = error
            return None
        (batch, output), pinned = found, hardware.can_pin_memory(self.device)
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
                raise KeyboardInterrupt
            if not self.unreadable:
                yield torch.cat([part[1] for part in block]), torch.cat([part[2] for part in block])
        if self.unreadable:
            raise UserError(listing([self.unreadable[index] for index in sorted(self.unreadable)]))
