"""Turns Ctrl-C, SIGTERM and a closed terminal into a request that the loop honours between steps."""

import contextlib
import signal
import subprocess
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trainer.runtime.processes import STOP_SIGNALS


@dataclass
class StopRequest:
    requested: bool = False


@contextlib.contextmanager
def stop_on_signals(forward_to: Sequence[subprocess.Popen[str]] = ()) -> Iterator[StopRequest]:
    """A second Ctrl-C interrupts at once."""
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
