"""Runs a rank or a sweep's job. Stdin holds the config, and a job's argument is a file for its outcome."""

import contextlib
import json
import sys
import threading
from pathlib import Path

from tqdm import tqdm

from trainer import commands
from trainer.commands.cli import exit_on_user_error
from trainer.runs.folders import FolderInUseError
from trainer.runs.results import Results
from trainer.runtime.errors import UserError, first_line
from trainer.runtime.files import write_json


def main() -> None:
    # From Python 3.14, tqdm's own lock is a named semaphore, of which a rank that fails would warn.
    tqdm.set_lock(threading.RLock())
    job = json.load(sys.stdin)
    run = commands.module_of(job["command"]).main
    with exit_on_user_error(job["command"]):
        if len(sys.argv) == 1:
            run(job["values"])
            return
        outcome_path = Path(sys.argv[1])
        try:
            summary = run(job["values"])
        except (Exception, KeyboardInterrupt) as error:
            status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
            outcome = {"status": status, "error": first_line(error)}
            write_json(outcome_path, outcome)
            folder = outcome_path.parent
            if not (folder / "summary.json").exists() and not isinstance(error, FolderInUseError):
                results = Results(job["command"], str(folder), ["summary.json"])
                with contextlib.suppress(UserError), results.writing():  # The first error says more.
                    write_json(folder / "summary.json", outcome)
            raise
        write_json(outcome_path, summary)
