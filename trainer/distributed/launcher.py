"""Starts the ranks of `distributed.nproc` on this machine, and sees that none outlives the job."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from torch.distributed import PrefixStore

from trainer.distributed import meeting, restarts, watchdog
from trainer.runtime import limits
from trainer.runtime.errors import UserError
from trainer.runtime.interrupts import stop_on_signals
from trainer.runtime.processes import CHILD_MODULE, child_environment
from trainer.runtime.slurm import LOOPBACK

_INTERRUPTED = 130  # the exit code of a rank that saved and stopped on a signal
_PREFIX = "ampclas"  # of our keys in the store


def launch(values: dict[str, Any], ranks: int) -> dict[str, Any]:
    """Train the config `values` in `ranks` new processes, and return the run's summary."""
    # The launcher serves the store, so that it still answers when a rank dies or hangs.
    server = meeting.serve(LOOPBACK, 0)
    store = PrefixStore(_PREFIX, server)
    defaults = {"OMP_NUM_THREADS": str(max(1, limits.cores() // ranks))}
    defaults["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    shared = {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(server.port), "WORLD_SIZE": str(ranks)}
    shared["LOCAL_WORLD_SIZE"] = str(ranks)
    shared |= {"TORCHELASTIC_USE_AGENT_STORE": "True", watchdog.SUPERVISED: _PREFIX}
    processes: list[subprocess.Popen[str]] = []
    try:
        for rank in map(str, range(ranks)):
            environment = defaults | child_environment() | shared | {"RANK": rank, "LOCAL_RANK": rank}
            command = [sys.executable, "-m", CHILD_MODULE]
            # In a group of its own, a rank can be ended together with its loader's workers.
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, env=environment, text=True, start_new_session=True
            )
            processes.append(process)
            with process.stdin or contextlib.nullcontext() as pipe:
                json.dump({"command": "train", "values": values}, pipe)  # type: ignore[arg-type]
        with stop_on_signals(forward_to=processes) as stop:
            failure = _wait(processes)
        if failure and stop.requested and not store.check([watchdog.FOLDER_KEY]):
            raise KeyboardInterrupt  # The ranks were still starting.
        failure = failure and watchdog.declare_failure(store, failure)
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    folder = Path(store.get(watchdog.FOLDER_KEY).decode()) if store.check([watchdog.FOLDER_KEY]) else None
    if failure or folder is None:
        if folder:
            watchdog.mark_failed(folder, str(failure))
            if store.check([restarts.MICRO_BATCH_KEY]):
                micro_batch = int(store.get(restarts.MICRO_BATCH_KEY))
                raise restarts.SmallerBatchError(str(failure), folder, micro_batch)
        raise UserError(failure)
    if processes[0].returncode == _INTERRUPTED:
        raise KeyboardInterrupt
    return json.loads((folder / "summary.json").read_text(encoding="utf-8"))


def _wait(processes: list[subprocess.Popen[str]]) -> str | None:
    """Wait for the ranks. Returns None if all end well, or a sentence about the first that fails."""
    while True:
        codes = [process.poll() for process in processes]
        # A rank that a signal killed comes first, since the others fail because of it.
        for rank, code in sorted(enumerate(codes), key=lambda entry: entry[1] or 0):
            if code and code < 0:
                hint = " The usual cause is running out of memory." if code == -signal.SIGKILL else ""
                return f"Rank {rank} was killed by {signal.Signals(-code).name}.{hint}"
            if code and code != _INTERRUPTED:
                return f"Rank {rank} exited with code {code}."
        if None not in codes:
            return None
        time.sleep(0.05)
