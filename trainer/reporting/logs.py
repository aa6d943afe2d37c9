"""Sends the `trainer` logger to the console and to a run's log file."""

import contextlib
import logging
import logging.handlers
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from trainer.runtime import environment
from trainer.runtime.errors import log_once
from trainer.runtime.progress import in_a_notebook

log = logging.getLogger("trainer")


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "console", True):
            warning = record.levelno >= logging.WARNING
            # A notebook shows stderr in red blocks, apart from the lines around them.
            stream = sys.stderr if warning and not in_a_notebook() else sys.stdout
            line = ("Warning: " if warning else "") + record.getMessage()
            # The stream may be a caller's, whose handling of errors is not ours to change.
            encoding = getattr(stream, "encoding", None) or "utf-8"
            with contextlib.suppress(OSError):  # A closed terminal is no reason to lose a run.
                tqdm.write(line.encode(encoding, "backslashreplace").decode(encoding), file=stream)
                stream.flush()


class _File(logging.FileHandler):
    """A full disk is reported once, by the save that fails, and not by a traceback for each line."""

    def format(self, record: logging.LogRecord) -> str:
        return environment.scrubbed(super().format(record))

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exc_info()[1], OSError):
            super().handleError(record)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            super().close()


class Logs:
    """Lines logged before the run has a folder are kept, and open its log."""

    def __init__(self) -> None:
        self._early = logging.handlers.MemoryHandler(sys.maxsize, flushLevel=sys.maxsize)
        self.handlers: list[logging.Handler] = [_Console(), self._early]

    def write_to(self, path: Path) -> None:
        file = _File(path, encoding="utf-8", errors="backslashreplace")
        file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        self._early.setTarget(file)
        self._early.flush()
        log.removeHandler(self._early)
        log.addHandler(file)
        self.handlers.append(file)


@contextlib.contextmanager
def logging_to_console(silent: bool = False) -> Iterator[Logs]:
    logs, level, propagate, show = Logs(), log.level, log.propagate, warnings.showwarning

    def show_warning(message: Warning | str, category: type[Warning], *rest: Any, **named: Any) -> None:
        if category.__module__.startswith("trainer."):
            log.warning(message)
        else:
            show(message, category, *rest, **named)

    for handler in logs.handlers:
        log.addHandler(handler)
    log.setLevel(logging.CRITICAL if silent else logging.INFO)
    log.propagate, warnings.showwarning = False, show_warning
    try:
        yield logs
    finally:
        log.setLevel(level)
        log.propagate, warnings.showwarning = propagate, show
        for handler in logs.handlers:
            log.removeHandler(handler)
            handler.close()


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """For work that is done again later, and should speak only then."""
    level = log.level
    log.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        log.setLevel(level)
        log_once.cache_clear()
