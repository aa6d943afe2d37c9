"""Takes a run's steps. The first under each policy has its operator calls counted, and then compiles."""

import logging
from collections.abc import Iterator, Sequence

from torch import Tensor

from trainer import amp
from trainer.data.loading.batches import Batch
from trainer.engine.callbacks.hook import Hook
from trainer.engine.step import of_one_step
from trainer.engine.training import Training

log = logging.getLogger(__name__)


class CountedSteps:
    """It is called as a `TrainingStep` is."""

    def __init__(self, training: Training, hooks: Sequence[Hook]) -> None:
        self.training, self.hooks = training, hooks
        self._counted: amp.Policy | None = None

    def __call__(self, index: int, batches: Iterator[Batch], rate_of: int = 0) -> tuple[Tensor, int]:
        training, step = self.training, self.training.step
        if self._counted is training.policy:
            return step(index, batches, rate_of)
        # Calls can be counted only in eager mode, which rounds differently from compiled code. So that a
        # resumed run keeps its bits, it counts in a rehearsal, and then takes the step compiled.
        compiling = training.config.train.compile
        rehearsed = of_one_step(batches) if compiling and training.progress.steps else []
        with amp.collect_operator_stats() as stats:
            if rehearsed:
                step.rehearse(index, rehearsed)
            else:
                result = step(index, batches, rate_of)
        self._counted, training.progress.promote_decided = training.policy, stats.promote_decided
        for hook in self.hooks:
            hook.on_count(stats)
        if compiling:
            log.info("The calls were counted in an eager step. Compiling the rest.")
            usual = training.order.usual_lengths
            step.compile(lambda batch: len(batch.labels) == usual[batch.request.size])
        return step(index, iter(rehearsed), rate_of) if rehearsed else result
