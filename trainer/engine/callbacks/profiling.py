"""Records a few steps with torch.profiler, and says where their time goes."""

import collections
import contextlib
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from trainer.engine.callbacks.hook import Hook
from trainer.engine.step import untimed
from trainer.engine.training import Training
from trainer.reporting.tables import text_table
from trainer.runtime import device as hardware
from trainer.runtime.files import replacing, write_json

log = logging.getLogger(__name__)

PHASES = ("data", "forward", "backward", "optimizer")
DEFAULT_STEPS = 5


class Profile:
    """Times each phase of a step. Waiting for the device slows these steps, but changes no result."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.steps = device, 0
        self.seconds: dict[str, float] = collections.defaultdict(float)
        kinds = torch.profiler.ProfilerActivity
        activities = dict.fromkeys([kinds.CPU, getattr(kinds, device.type.upper(), kinds.CPU)])
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would print its progress as errors.
        self._profiler: Any = torch.profiler.profile(
            activities=activities, record_shapes=True, acc_events=True
        )
        self._profiler.start()

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        hardware.synchronize(self.device)
        started = time.perf_counter()
        with torch.profiler.record_function(name):
            yield
            hardware.synchronize(self.device)
        self.seconds[name] += time.perf_counter() - started

    def finish(self, folder: Path) -> None:
        self._profiler.stop()
        if not self.steps:
            return
        with replacing(folder / "trace.json") as scratch:
            # On Windows, the profiler cannot open a path with letters outside ASCII, and does not say so.
            started_in = Path.cwd()
            os.chdir(folder)
            try:
                self._profiler.export_chrome_trace(scratch.name)
            finally:
                os.chdir(started_in)
        milliseconds = {name: 1e3 * self.seconds[name] / self.steps for name in PHASES}
        write_json(folder / "profile.json", {"steps": self.steps, "ms_per_step": milliseconds})
        total = sum(milliseconds.values())
        rows = [[name, f"{ms:.1f} ms", f"{ms / total:.0%}"] for name, ms in milliseconds.items()]
        log.info(
            f"The time of a step, over {self.steps} profiled:\n{text_table(rows)}\n"
            f"The trace is {folder / 'trace.json'}. Perfetto and chrome://tracing open it."
        )


class Profiler(Hook):
    """Profiles the steps that follow the warm-up, or the last ones of a run that is too short for that."""

    def __init__(self, training: Training) -> None:
        self.training, wanted = training, training.config.profile
        count = DEFAULT_STEPS if wanted is True else int(wanted)
        start = min(training.live.warm_steps, training.total_steps - 1)
        self._steps = range(start, min(start + count, training.total_steps))
        self._profile: Profile | None = None
        training.live.warm_steps += count

    def on_start(self) -> None:
        if self.training.progress.steps in self._steps and self.training.world.leads and not self._profile:
            self._profile = Profile(self.training.device)
            self.training.step.phase = self._profile.phase

    on_pause = on_start  # Each step up to the last profiled one is followed by a pause.

    def on_step(self) -> None:
        if self._profile:
            self._profile.steps += 1
            if self.training.progress.steps not in self._steps:
                self._finish()

    def on_end(self, summary: dict[str, Any]) -> None:
        self._finish()

    def _finish(self) -> None:
        profile, self._profile, self.training.step.phase = self._profile, None, untimed
        if profile:
            profile.finish(self.training.folder)
