"""`train.minutes`: times the run as it goes, and sets its length so that it ends on time."""

import bisect
import logging
import time

from trainer.engine import announcing
from trainer.engine.callbacks.hook import Hook
from trainer.engine.norm_statistics import IMAGES as NORM_IMAGES
from trainer.engine.training import Training

log = logging.getLogger(__name__)

_TOLERANCE = 0.02  # of the whole time: a plan that ends this near to it is left alone
_MEMORY = 0.8  # the weight that earlier timings keep at each new one
_SECONDS_TO_CLOSE = 2.5  # for the report, the plots, and the start and the end of Python
# These two serve until an evaluation has been timed.
_FORWARD_SHARE = 0.4  # of the time that training takes for an image
_PARAMETERS_SAVED_PER_SECOND = 15e6


class Pacer(Hook):
    """It comes after the hooks that save, so that it times them too. The leading rank's clock decides."""

    def __init__(self, training: Training) -> None:
        self.training, self.progress = training, training.progress
        self._seconds = self._steps = 0.0  # of the latest steps, without their pauses
        self._evaluation: float | None = None  # the seconds of one, with its checkpoints
        parameters = sum(param.numel() for param in training.step.classifier.model.parameters())
        self._save = parameters / _PARAMETERS_SAVED_PER_SECOND
        self._data_wait = 0.0
        self._has_evaluated = self._has_announced = False

    def on_start(self) -> None:
        self._resumed, self._step = time.perf_counter(), self.progress.steps
        self._paused = self._resumed

    def on_log(self, record: dict[str, float]) -> None:
        self._paused, self._data_wait = time.perf_counter(), record["data_wait"]
        if self.progress.steps > self.training.live.warm_steps:
            self._seconds = self._seconds * _MEMORY + self._paused - self._resumed
            self._steps = self._steps * _MEMORY + self.progress.steps - self._step

    def on_evaluation(self, scores: object) -> None:
        self._has_evaluated = True

    def on_pause(self) -> None:
        training, pause = self.training, time.perf_counter() - self._paused
        if self._has_evaluated:
            self._evaluation = pause if self._evaluation is None else (self._evaluation + pause) / 2
        elif training.live.save_due:
            self._save = pause
        if 0 < self.progress.steps < training.total_steps:
            self._follow(training.world.gather(self._length() if training.world.leads else None)[0])
        self._has_evaluated = False
        self.on_start()

    def on_finish(self) -> None:
        minutes = self.training.config.train.minutes
        if minutes and (seconds := self.training.seconds_spent) > 66 * minutes:
            log.warning(
                f"train.minutes: the run took {seconds / 60:.2g} minutes, not {minutes:g}. It cannot be "
                "shorter than its start, two steps and one evaluation."
            )

    def _follow(self, length: int) -> None:
        training, steps = self.training, self.progress.steps
        if length != training.total_steps:
            training.end_at(length)
            if training.world.leads:
                announcing.write_settings(training)
        if self._steps and not self._has_announced:
            self._has_announced = True
            epochs = length / training.steps_per_epoch
            log.info(f"train.minutes: there is time for about {length} steps, or {epochs:.3g} epochs.")
        # The first timings are rough, and a mistake near the end cannot be made up for.
        timed = steps - training.live.warm_steps
        training.live.next_log_step = steps + max(1, min(timed, (length - steps) // 3))

    def _length(self) -> int:
        """How many steps the run should have in all."""
        training, steps = self.training, self.progress.steps
        left = training.seconds_left
        if not self._steps:  # A step that warms up says little about the others.
            return training.total_steps if left > self._paused - self._resumed else steps + 1
        leeway = _TOLERANCE * 60 * (training.config.train.minutes or 0)
        if abs(self._seconds_until(training.total_steps) - left) < leeway:
            return training.total_steps
        lengths = range(steps + 1, training.most_steps + 1)
        fitting = bisect.bisect_right(lengths, left + leeway / 2, key=self._seconds_until)
        return lengths[max(0, fitting - 1)]

    def _seconds_until(self, length: int) -> float:
        """The time from now to the end of the command, if the run has that length."""
        training, steps, step = self.training, self.progress.steps, self._seconds / self._steps

        def times(every: int | None) -> int:
            return (length - 1) // every - steps // every if every else 0

        save = self._save
        evaluation = self._evaluation or self._guessed_evaluation(step) + 1.5 * save
        evaluations = times(training.steps_per_epoch * training.config.eval.every)
        saves = times(training.steps_per_epoch) - evaluations + times(training.config.train.checkpoint_every)
        closing = evaluation + save / 2 + _SECONDS_TO_CLOSE
        return (length - steps) * step + evaluations * evaluation + saves * save + closing

    def _guessed_evaluation(self, step_seconds: float) -> float:
        training = self.training
        images = len(training.data.val) + min(NORM_IMAGES, len(training.data.train)) * training.world.size
        steps = images * training.steps_per_epoch / len(training.data.train) * (2 if training.step.ema else 1)
        # An evaluation computes less than training, but loads its images just as slowly.
        return steps * step_seconds * min(1, _FORWARD_SHARE + self._data_wait)
