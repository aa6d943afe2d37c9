"""Runs each job in a process of its own, and ends that process and its descendants when its time is up."""

import contextlib
import dataclasses
import json
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from trainer.commands.check_device.jobs import Job, Outcome
from trainer.runtime import limits
from trainer.runtime.interrupts import stop_on_signals
from trainer.runtime.processes import child_environment

_POLL_SECONDS = 0.2
_LAST_LINES = 12  # of what a process printed before it crashed or hung


@dataclass(frozen=True)
class Pool:
    """`on_end` is given each job with its outcome and its seconds."""

    scratch: Path
    device: str
    deadline: float
    check_seconds: float
    on_end: Callable[[Job, Outcome, float], None]
    lacks: dict[str, str] = dataclasses.field(default_factory=dict)  # why each need cannot be met

    def run(self, jobs: Sequence[Job], at_once: int = 1) -> None:
        waiting, running = list(jobs), list[_Process]()
        threads = max(1, limits.cores() // at_once)
        with stop_on_signals() as stop, contextlib.ExitStack() as started:
            while (waiting or running) and not stop.requested:
                if waiting and len(running) < at_once:
                    job, left = waiting.pop(0), self.deadline - time.monotonic()
                    if outcome := self._without_running(job, left):
                        self.on_end(job, outcome, 0)
                    else:
                        seconds = left if job.is_timing else min(left, self.check_seconds)
                        running.append(_Process(job, self.scratch / job.name, self.device, threads, seconds))
                        started.callback(running[-1].kill)
                    continue
                time.sleep(_POLL_SECONDS)
                for process in [each for each in running if each.is_over() and not stop.requested]:
                    running.remove(process)
                    self.on_end(process.job, process.outcome(), process.seconds)
        if stop.requested:
            raise KeyboardInterrupt

    def _without_running(self, job: Job, seconds_left: float) -> Outcome | None:
        if reasons := [self.lacks[need] for need in job.needs if need in self.lacks]:
            return Outcome("skipped", reasons[0])
        if seconds_left <= job.least_seconds:
            return _out_of_time(job, "Too little time was left. Raise minutes.")
        return None


def _out_of_time(job: Job, detail: str) -> Outcome:
    """A timing that does not fit shows no fault. A check that did not end has not passed."""
    return Outcome("skipped" if job.is_timing else "timeout", detail)


class _Process:
    def __init__(self, job: Job, folder: Path, device: str, threads: int, limit: float) -> None:
        self.job, self.folder, self.limit, self._started = job, folder, limit, time.monotonic()
        self._descendants: set[psutil.Process] = set()
        folder.mkdir()
        # A crash then prints its stack, and what was printed before a kill is not lost in a buffer.
        python = [sys.executable, "-u", "-X", "faulthandler", "-X", "utf8"]
        order = json.dumps({"job": dataclasses.asdict(job), "device": device, "seconds": limit})
        with (folder / "output.txt").open("wb") as output:
            self._process = psutil.Popen(
                [*python, "-m", f"{__package__}.worker", order],
                cwd=folder,
                env={"OMP_NUM_THREADS": str(threads)} | child_environment(),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C is for this process, which ends the others.
            )

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def is_over(self) -> bool:
        # Ranks have sessions of their own, and cannot be traced to a parent that has crashed.
        with contextlib.suppress(psutil.Error):
            self._descendants.update(self._process.children(recursive=True))
        return self._process.poll() is not None or self.seconds > self.limit

    def kill(self) -> None:
        self.is_over()
        for process in (self._process, *self._descendants):
            with contextlib.suppress(psutil.Error):
                process.kill()
        # A process that is stuck inside a driver cannot be killed.
        with contextlib.suppress(psutil.TimeoutExpired):
            self._process.wait(timeout=3)

    def outcome(self) -> Outcome:
        """Ends the process, and returns what it saved, or else what became of it."""
        code = self._process.poll()
        self.kill()
        path = self.folder / "outcome.json"
        saved = Outcome(**json.loads(path.read_bytes())) if path.is_file() else Outcome()
        if saved.status and (code == 0 or saved.status == "failed"):
            return saved
        lines = (self.folder / "output.txt").read_text(encoding="utf-8", errors="replace").splitlines()
        # Python prints a crash's stack from the innermost call outwards, so its start says the most.
        start = next((at for at, line in enumerate(lines) if "fatal" in line.lower()), -_LAST_LINES)
        shown = [line[:200] for line in lines[start:][:_LAST_LINES] if line.strip()]
        if code is not None:
            cause = f"exit code {code}" if code >= 0 else signal.strsignal(-code)
            ended = Outcome("failed", "\n".join([f"Its process crashed ({cause}).", *shown]))
        elif self.job.is_timing:
            ended = _out_of_time(self.job, "The time ran out before its end. Raise minutes.")
        else:
            advice = f"It was ended after {self.limit:.0f} s. For more time, raise check_seconds and minutes."
            ended = _out_of_time(self.job, "\n".join([advice, *shown]))
        return dataclasses.replace(ended, timings=saved.timings)
