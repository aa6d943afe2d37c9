"""Runs Python programs in processes of their own, without the seconds that importing torch takes.

They are forks of `tests.fork_server`, and draw no plots. A test of starting up itself, such as of what gets
imported, uses `subprocess` instead.
"""

import atexit
import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

from tests.support import ROOT

TRAIN_SCRIPT = ROOT / "tools/train.py"
_PATIENCE_SECONDS = 240
_POLL_SECONDS = 0.01


@functools.cache
def _server():
    command = [sys.executable, "-m", "tests.fork_server"]
    server = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(server.kill)
    return server


def _ask(request):
    print(json.dumps(request, default=str), file=_server().stdin, flush=True)
    return json.loads(_server().stdout.readline())


class Process(psutil.Process):
    """`python ARGUMENTS` in a session of its own, with `variables` added to its environment.

    The end of a `with` block kills what is left of the process and its descendants.
    """

    def __init__(self, *arguments, cwd=ROOT, **variables):
        # Unlike a pipe, a file never fills up, and reading it does not wait for the process's children.
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._files = {name: Path(self._folder.name, name) for name in ("stdout", "stderr")}
        # Bits are the same only at the same number of threads.
        shared = {"OMP_NUM_THREADS": str(torch.get_num_threads()), "PYTHONPATH": str(ROOT)}
        environment = {**os.environ, **shared, **variables}
        super().__init__(
            _ask({"arguments": arguments, "cwd": cwd, "environment": environment, **self._files})
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.returncode is None:
            for each in (*self.children(recursive=True), self):
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
            self.wait()

    @property
    def returncode(self):
        """None while the process runs."""
        return _ask(self.pid)

    @property
    def stdout(self):
        return self._files["stdout"].read_text(errors="replace")

    @property
    def stderr(self):
        return self._files["stderr"].read_text(errors="replace")

    def wait_until(self, condition):
        """Fails if the process ends first, or if the wait is very long."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            too_late = self.returncode is not None or time.monotonic() > deadline
            if condition():
                return
            assert not too_late, self.stdout + self.stderr
            time.sleep(_POLL_SECONDS)

    def wait_for_text(self, text):
        self.wait_until(lambda: text in self.stdout)

    def wait(self):
        """The exit code, once there is one."""
        self.wait_until(lambda: self.returncode is not None)
        return self.returncode


def run(*arguments, cwd=ROOT, **variables):
    """A `Process` that has ended."""
    with Process(*arguments, cwd=cwd, **variables) as process:
        process.wait()
    return process


def output_of(*arguments, cwd=ROOT, **variables):
    """What a program prints. The program must succeed."""
    process = run(*arguments, cwd=cwd, **variables)
    assert process.returncode == 0, process.stdout[-1500:] + process.stderr[:6000]
    return process.stdout
