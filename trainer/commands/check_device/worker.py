"""The main module of a job's process. It saves the job's outcome in the working folder."""

import dataclasses
import faulthandler
import json
import pkgutil
import sys
import traceback
from pathlib import Path

import torch

from trainer.commands.check_device.jobs import (
    PROBE,
    CheckFailedError,
    Job,
    NotApplicableError,
    Outcome,
    require,
)
from trainer.kernels import first_use
from trainer.runtime.errors import UserError
from trainer.runtime.files import write_json

_GRACE_SECONDS = 30  # past its limit, after which a process ends itself, since the command must be gone


def run(job: Job, device_name: str) -> Outcome:
    """The device is not opened here, since a GPU that serves one process must stay free for a job's ranks."""
    outcome = Outcome()
    try:
        function = pkgutil.resolve_name(f"{__package__}.{job.function}")
        if job.name == PROBE.name:
            outcome.machine, warning = function(device_name)
            require(not warning, warning)
            outcome.detail = outcome.machine["description"]
        elif job.is_timing:
            for row in function(torch.device(device_name), **job.arguments):
                outcome.timings.append(row)
                _save(outcome)
            outcome.detail = f"Timed at batch {row['batch_size']}."
        else:
            outcome.detail = function(torch.device(device_name), **job.arguments)
        refused = [str(key) for key, trusted in first_use.verdicts.items() if not trusted]
        require(not refused, f"{outcome.detail} But the portable path ran in place of: {', '.join(refused)}")
        outcome.status = "passed"
    except NotApplicableError as reason:
        outcome.status, outcome.detail = "skipped", str(reason)
    except (CheckFailedError, UserError) as problem:
        outcome.status, outcome.detail = "failed", str(problem)
    except Exception:
        outcome.status, outcome.detail = "failed", traceback.format_exc(limit=-4)[-2000:].strip()
    _save(outcome)
    return outcome


def _save(outcome: Outcome) -> None:
    write_json(Path("outcome.json"), dataclasses.asdict(outcome))


if __name__ == "__main__":
    order = json.loads(sys.argv[1])
    faulthandler.dump_traceback_later(order["seconds"] + _GRACE_SECONDS, exit=True)
    run(Job(**order["job"]), order["device"])
