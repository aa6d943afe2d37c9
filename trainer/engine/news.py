"""What one rank learns and all must act on: a signal to stop, unreadable images, and callbacks' wishes."""

from collections.abc import Iterator

from trainer.data.loading.batches import Batch
from trainer.engine.training import Training
from trainer.runtime.interrupts import StopRequest
from trainer.runtime.user_code import TargetError


class News:
    """Every rank calls each method at the same point, and gets the same answer."""

    def __init__(self, training: Training, stop: StopRequest) -> None:
        self.training, self.world, self.stop = training, training.world, stop
        self.failure: TargetError | None = None  # of a user's callback on any rank
        self._unreadable: dict[int, str] = {}
        # A host runs ahead of its accelerator, so the other ranks may be a few steps away.
        self._lag = 1 if training.device.type == "cpu" else 3

    def watching(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Passes the batches on, and notes the images that could not be read."""
        for batch in batches:
            self._unreadable |= batch.unreadable
            yield batch

    def must_stop(self, pausing: bool) -> bool:
        """Unless the run is `pausing` anyway, the answer is a few steps old, so that no rank waits for it."""
        has_news, skipped = self.stop.requested or bool(self._unreadable), self.training.skipped_images
        if not self.world.any_earlier(has_news, 0 if pausing else self._lag):
            return False
        news, self._unreadable = self.world.gather((self.stop.requested, self._unreadable)), {}
        for _, unreadable in news:
            skipped.add(unreadable)
        return any(requested for requested, _ in news) or skipped.too_many

    def hear_callbacks(self) -> None:
        """Learns whether a callback on any rank has failed, or wants the run to stop."""
        training, live = self.training, self.training.live
        news = [(live.stop_requested, live.callback_failure)]
        if training.config.callbacks:  # The trainer's own hooks decide alike on every rank.
            news = self.world.gather(news[0])
        live.stopped_early = any(stop for stop, _ in news) and training.progress.steps < training.total_steps
        self.failure = live.callback_failure or next((error for _, error in news if error), None)
