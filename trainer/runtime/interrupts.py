"""Turns Ctrl-C, SIGTERM, a closed terminal and a scheduler's warning into a request to stop between steps."""

import contextlib
import signal
import subprocess
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trainer.runtime.processes import STOP_SIGNALS

# A scheduler's warning signals that arrived while our handler had replaced the caller's.
_withheld: list[int] = []


@dataclass
class StopRequest:
    requested: bool = False


@contextlib.contextmanager
def stop_on_signals(forward_to: Sequence[subprocess.Popen[str]] = ()) -> Iterator[StopRequest]:
    """Record stop signals, and pass them on to `forward_to`. A second Ctrl-C interrupts at once."""
    stop, received = StopRequest(), set()

    def handle(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.add(number)
        stop.requested = True
        for process in forward_to:
            process.terminate()

    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    # Under nohup, a closed terminal is to be ignored.
    numbers = tuple(n for n in numbers if n.name != "SIGHUP" or signal.getsignal(n) is not signal.SIG_IGN)
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
            if number in received and number.name.startswith("SIGUSR") and callable(handler):
                _withheld.append(number)


@contextlib.contextmanager
def warnings_passed_on() -> Iterator[None]:
    """Gives the caller's handler a scheduler's warning once the block has saved its run and cleaned up.

    submitit's handler is what puts the job back in the queue, and it ends the process.
    """
    try:
        yield
    finally:
        while _withheld:
            signal.raise_signal(_withheld.pop())
