"""Takes a run's steps. The first of a newly built step has its operator calls counted, and then compiles."""

import contextlib
import logging
import time
import weakref
from collections.abc import Iterator, Sequence

from torch import Tensor

from trainer import amp
from trainer.data.loading.batches import Batch
from trainer.engine import auto_compile
from trainer.engine.callbacks.hook import Hook
from trainer.engine.step import TrainingStep, of_one_step
from trainer.engine.training import Training
from trainer.runtime import device as hardware

log = logging.getLogger(__name__)


class CountedSteps:
    """It is called as a `TrainingStep` is."""

    def __init__(self, training: Training, hooks: Sequence[Hook]) -> None:
        self.training, self.hooks = training, hooks
        self._counted: weakref.ref[TrainingStep] | None = None
        self._first_step = auto_compile.FirstStep(0, 0.0)

    def __call__(self, index: int, batches: Iterator[Batch], rate_of: int = 0) -> tuple[Tensor, int]:
        training = self.training
        if self._counted is None or self._counted() is not training.step:
            if not (training.config.train.compile and training.progress.steps):
                with self._counting():
                    return training.step(index, batches, rate_of)
            # Calls can be counted only in eager mode, which rounds differently from compiled code. So that a
            # resumed run keeps its bits, it counts in a rehearsal, and then takes the step compiled.
            batches = iter(loaded := of_one_step(batches))
            with self._counting():
                training.step.rehearse(index, loaded)
        if training.config.train.compile == "auto":
            batches = iter(loaded := of_one_step(batches))
            auto_compile.settle(training, self._first_step, index, loaded)
            self._counted = weakref.ref(training.step)
            for hook in self.hooks:
                hook.on_new_settings()
        if training.config.train.compile and not training.step.is_compiled:
            log.info("The calls were counted in an eager step. Compiling the rest.")
            training.step.compile(training.order.usual_shapes)
        return training.step(index, batches, rate_of)

    @contextlib.contextmanager
    def _counting(self) -> Iterator[None]:
        training, started = self.training, time.perf_counter()
        with amp.collect_operator_stats() as stats:
            yield
        if training.config.train.compile == "auto":
            hardware.synchronize(training.device)
            self._first_step = auto_compile.FirstStep.of(stats, time.perf_counter() - started)
        self._counted, training.progress.promote_decided = weakref.ref(training.step), stats.promote_decided
        for hook in self.hooks:
            hook.on_count(stats)
