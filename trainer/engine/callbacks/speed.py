"""Measures a run's steady speed, and says when it mostly waits for data."""

import logging
from typing import Any

from trainer.data.sources import FileImages
from trainer.engine.callbacks.run import Callback, Run

log = logging.getLogger(__name__)


class Speed(Callback):
    def __init__(self) -> None:
        self._images, self._seconds, self._waited = 0, 0.0, 0.0
        self._advised = False

    def on_log(self, run: Run, record: dict[str, Any]) -> None:
        progress = run.training.progress
        if run.step <= run.warm_steps:  # It serves until there is a steady step.
            progress.images_per_s = record["images_per_s"]
            return
        self._images += run.stretch.images
        self._seconds += run.stretch.seconds
        self._waited += run.stretch.data_seconds
        progress.images_per_s, share = self._images / self._seconds, self._waited / self._seconds
        uncached = type(run.training.data.train) is FileImages
        if uncached and not self._advised and self._waited > 1 and share > 0.5:
            self._advised = True
            log.warning(
                f"This run spends {share:.0%} of its time waiting for data. data.cache=true decodes each "
                "image only once, and more data.workers may help too."
            )
