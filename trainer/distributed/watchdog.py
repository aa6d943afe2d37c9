"""Ends a job in which a rank has failed, frozen or hung, and says which rank it was."""

import json
import os
import sys
import threading
import time
import traceback
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

from trainer.runtime.errors import UserError, first_line
from trainer.runtime.files import write_json

FOLDER_KEY = "folder"
_FAILURE_KEY = "failure"
# Our launcher sets this to the prefix of the run's keys. The launcher then reports failures, not the ranks.
SUPERVISED = "AMPCLAS_SUPERVISED"
_MAX_SILENT_SECONDS = 60.0  # A rank without a pulse for this long is dead or frozen.
_BEAT_SECONDS = 0.5


def declare_failure(store: Any, message: str) -> str:
    """Record a failure, and return the first one that any rank recorded, since that caused the others."""
    return store.compare_set(_FAILURE_KEY, "", message).decode()


def mark_failed(folder: Path, message: str) -> None:
    path = folder / "summary.json"
    summary = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    write_json(path, {**summary, "status": "failed", "error": message.splitlines()[0]})
    with (folder / "train.log").open("a", encoding="utf-8") as file:
        print(f"{time.strftime('%Y-%m-%d %H:%M:%S')} ERROR {message}", file=file)


class Watchdog:
    """A thread in each rank that posts its pulse and position to the store, and reads the next rank's.

    A frozen process has no pulse. A hung one has a pulse, but stays behind the others.
    """

    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        self.store, self.rank, self.timeout = store, rank, timeout
        self.position = 0
        self.folder: Path | None = None
        self._next = (rank + 1) % size
        self._done, self._ending = threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def reports_to(self, folder: Path) -> None:
        self.folder = folder
        self.store.set(FOLDER_KEY, str(folder))

    def __enter__(self) -> "Watchdog":
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is None:
            self._done.set()
            self._thread.join()
            return
        if isinstance(error, UserError):
            self._end(f"Rank {self.rank}: {error}")
        details = "".join(traceback.format_exception(error)).rstrip()
        cause = f"Rank {self.rank} raised {type(error).__name__}: {first_line(error)}"
        if any(sign in str(error) for sign in ("gloo", "NCCL", "Connection")):
            # Another rank may have died. Wait, so that a rank which knows the cause can report it first.
            time.sleep(2)
            cause += "\nThe ranks could not communicate. Another may have died, if this names no other cause."
        self._end(f"{cause}\n{details}")

    def _watch(self) -> None:
        pulse, seen = 0, (-1, 0)  # `seen` is the next rank's pulse and position.
        last_pulse = last_progress = time.monotonic()
        silence = min(self.timeout, _MAX_SILENT_SECONDS)
        while not self._done.wait(_BEAT_SECONDS):
            pulse, before = pulse + 1, seen
            try:
                self.store.set(f"pulse/{self.rank}", f"{pulse} {self.position}")
                failure = self.store.compare_set(_FAILURE_KEY, "", "").decode()
                if self.store.check([key := f"pulse/{self._next}"]):
                    beat, position = self.store.get(key).split()
                    seen = int(beat), int(position)
            except RuntimeError:
                failure = f"Rank {self.rank} lost contact with the launcher, or with rank 0."
            if failure and not self._done.is_set():
                self._end(failure)
            now = time.monotonic()
            if seen[0] != before[0]:
                last_pulse = now
            if seen[1] >= self.position or seen[1] != before[1]:
                last_progress = now
            if now - last_pulse > silence:
                reason = f"it gave no sign of life for {silence:g} seconds"
                self._end(f"Rank {self._next} died or froze: {reason}.")
            if now - last_progress > self.timeout + 2 * _BEAT_SECONDS:
                self._end(
                    f"Rank {self._next} hangs: the others waited {self.timeout:g} seconds for it. "
                    "If it was only slow, raise distributed.timeout."
                )

    def _end(self, message: str) -> NoReturn:
        """The main thread may be blocked in a collective, so the process leaves at once."""
        with self._ending:
            try:
                try:
                    message = declare_failure(self.store, message)
                    reported_elsewhere = SUPERVISED in os.environ
                except RuntimeError:
                    reported_elsewhere = False
                if not reported_elsewhere:
                    if self.folder:
                        mark_failed(self.folder, message)
                    print(f"Error: {message}", file=sys.stderr, flush=True)
                    # The others must read the failure, and the store may be ours.
                    time.sleep(2 * _BEAT_SECONDS)
            finally:
                os._exit(1)
