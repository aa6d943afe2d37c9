"""The training loop: steps and evaluations. Hooks do the logging, the saving and all else."""

import contextlib
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple, Protocol

from trainer.data.loading.batches import Batch
from trainer.engine import validation
from trainer.engine.callbacks.hook import Hook
from trainer.engine.healing.memory import MemoryHealer, Reloading
from trainer.engine.log_window import LogWindow, Outcome
from trainer.engine.news import News
from trainer.engine.training import Training
from trainer.evaluation.tally import Scores
from trainer.runtime.errors import UserError
from trainer.runtime.interrupts import StopRequest


class Healer(Protocol):
    """Watches for overflow. Each method returns whether it healed the run, or raises to end the run."""

    def after_steps(self, outcomes: Sequence[Outcome], regular: bool) -> bool: ...

    def after_evaluation(self, scores: dict[str, Scores]) -> bool: ...


class _Due(NamedTuple):
    """What follows the latest step."""

    log_line: bool
    checkpoint: bool
    evaluation: bool


class Loop:
    def __init__(
        self, training: Training, hooks: Sequence[Hook], step: MemoryHealer, healer: Healer, stop: StopRequest
    ) -> None:
        self.training, self.hooks, self.step, self.healer, self.stop = training, hooks, step, healer, stop
        self.progress, self.live = training.progress, training.live
        self.window, self.news = LogWindow(training), News(training, stop)

    def run(self) -> bool:
        """Returns False if a signal stopped it before the end. The last checkpoint is current either way."""
        training, progress = self.training, self.progress
        batches = Reloading(training, self._batches)
        with validation.workers_kept(training), contextlib.closing(batches):
            for hook in self.hooks:
                hook.on_start()
            self.news.hear_callbacks()
            if progress.evaluation_due or self.news.failure:
                self._pause(evaluating=not self.news.failure, saving=False)
            training.step.enter_training_mode()
            self.window.open()
            while progress.steps < training.total_steps and not self.live.stopped_early:
                stopping = self.advance(batches)
                if stopping and (progress.steps < training.total_steps or progress.evaluation_due):
                    return False
        for hook in self.hooks:
            hook.on_finish()
        return True

    def _batches(self) -> Generator[Batch, None, None]:
        with contextlib.closing(self.training.remaining_batches()) as loaded:
            yield from self.news.watching(self.window.timed(loaded))

    def advance(self, batches: Iterator[Batch]) -> bool:
        """Takes one step, and does what is due after it. Returns whether the run must stop."""
        settings = self.training.config
        self._take_step(batches)
        due = self._due()
        adapted = self.training.config is not settings  # A resumed run must learn of the change.
        stopping = self.news.must_stop(pausing=any(due) or adapted)
        if any(due) or adapted or stopping:
            healed = self._log(due)
            self.news.hear_callbacks()
            self.progress.evaluation_due = due.evaluation or self.live.stopped_early
            evaluating = self.progress.evaluation_due and not (stopping or self.news.failure)
            self._pause(evaluating, saving=due.checkpoint or healed or adapted or stopping)
            self.window.open()
        self.training.skipped_images.check()
        return stopping

    def _take_step(self, batches: Iterator[Batch]) -> None:
        self.window.before_step()
        self.window.after_step(*self.step(self.progress.steps, batches))
        self.progress.steps += 1
        for hook in self.hooks:
            hook.on_step()

    def _due(self) -> _Due:
        config, steps = self.training.config, self.progress.steps
        epoch, within = divmod(steps, self.training.steps_per_epoch)
        is_last, every = steps == self.training.total_steps, config.train.checkpoint_every
        is_timed = steps <= self.live.warm_steps or steps == self.live.next_log_step
        return _Due(
            log_line=steps % config.train.log_every == 0 or is_timed,
            checkpoint=is_last or within == 0 or (every is not None and steps % every == 0),
            evaluation=is_last or (within == 0 and epoch % config.eval.every == 0),
        )

    def _log(self, due: _Due) -> bool:
        """Makes a log line of the latest steps, and shows them to the healer. Returns whether it healed."""
        record, outcomes = self.window.close()
        for hook in self.hooks:
            hook.on_log(record)
        # The lines of warm-up steps, and of a signal, would not come in a run that was never interrupted.
        regular = due.checkpoint or self.progress.steps % self.training.config.train.log_every == 0
        return self.healer.after_steps(outcomes, regular)

    def _pause(self, evaluating: bool, saving: bool) -> None:
        if evaluating:
            self._evaluate()
            self.news.hear_callbacks()
        unsaved = self.live.saved_step < self.progress.steps
        self.live.save_due = evaluating or saving or (unsaved and self.news.failure is not None)
        for hook in self.hooks:
            hook.on_pause()
        if self.news.failure:
            raise self.news.failure

    def _evaluate(self) -> None:
        try:
            scores = validation.scores(self.training, self.stop)
            while self.healer.after_evaluation(scores):
                scores = validation.scores(self.training, self.stop)
        except (Exception, KeyboardInterrupt) as error:
            # The epoch is kept, and a resumed run starts with this evaluation. Saving needs every rank.
            on_every_rank = self.training.world.size == 1 or isinstance(error, UserError | KeyboardInterrupt)
            if on_every_rank and self.live.saved_step < self.progress.steps:
                self._pause(evaluating=False, saving=True)
            raise
        self.training.step.enter_training_mode()
        self.progress.evaluation_due = False
        self.progress.last = {which: each.metrics for which, each in scores.items()}
        for hook in self.hooks:
            hook.on_evaluation(scores)
