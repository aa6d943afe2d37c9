"""Heals a step that runs out of memory: halves the micro-batch, and takes the step again."""

import gc
import logging
from collections.abc import Callable, Generator, Iterator, Sequence

from torch import Tensor

from trainer.data.loading.batches import Batch
from trainer.distributed import restarts
from trainer.distributed.exchange import OtherRankMemoryError
from trainer.engine.callbacks.hook import Hook
from trainer.engine.counting import CountedSteps
from trainer.engine.micro_batches import describe_parts, halved
from trainer.engine.training import Training
from trainer.runtime.errors import is_out_of_memory

log = logging.getLogger(__name__)


class Reloading(Iterator[Batch]):
    """The batches that `load` gives. They are loaded anew, from their start, whenever the run is rebuilt."""

    def __init__(self, training: Training, load: Callable[[], Generator[Batch, None, None]]) -> None:
        self._training, self._load = training, load
        self._order, self._batches = training.order, load()

    def __next__(self) -> Batch:
        if self._order is not self._training.order:
            self.close()
            self._order, self._batches = self._training.order, self._load()
        return next(self._batches)

    def close(self) -> None:
        self._batches.close()


class MemoryHealer:
    """It is called as a `TrainingStep` is, with `Reloading` batches."""

    def __init__(self, training: Training, hooks: Sequence[Hook], take_step: CountedSteps) -> None:
        self.training, self.hooks, self.take_step = training, hooks, take_step

    def __call__(self, index: int, batches: Iterator[Batch], rate_of: int = 0) -> tuple[Tensor, int]:
        training = self.training
        while True:
            try:
                return self.take_step(index, batches, rate_of)
            except Exception as error:
                if not (is_out_of_memory(error) and self._can_heal()):
                    raise
                if training.world.watchdog and not training.step.exchange:
                    # The other ranks wait inside a layer, so only new processes can go on.
                    restarts.ask_for_micro_batch(halved(training), training.world.watchdog.store)
                    raise
                failed_here = not isinstance(error, OtherRankMemoryError)
            # The error's traceback has held the failed pass's activations until now.
            gc.collect()
            if training.step.exchange and failed_here:
                training.step.exchange.drop_out()
            self._heal(index)

    def _can_heal(self) -> bool:
        step, loop = self.training.step, self.training.config.train
        can_shrink = halved(self.training) < loop.images_per_pass or self._has_graphs()
        return loop.on_out_of_memory == "heal" and can_shrink and not step.is_updating

    def _has_graphs(self) -> bool:
        graphs = self.training.step.graphs
        return graphs is not None and graphs.hold_memory

    def _heal(self, index: int) -> None:
        training = self.training
        training.step.abandon()
        if self._has_graphs():  # Giving these up changes nothing that is learnt, so they go first.
            training.rebuild(cuda_graphs=False)
            cure = "The run goes on without CUDA graphs, which keep memory of their own."
        else:
            smaller = halved(training)
            training.rebuild(micro_batch=smaller)
            cure = (
                f"{describe_parts(training)} To start the next run this way, add: train.micro_batch={smaller}"
            )
        log.warning(f"Step {index + 1} ran out of memory, and is taken again. {cure}")
        for hook in self.hooks:
            hook.on_new_settings()
