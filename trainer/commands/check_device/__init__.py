"""`ampclas check_device`. This process never loads torch, so nothing that a device does can end it."""

import dataclasses
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.commands import Command
from trainer.commands.check_device import jobs
from trainer.commands.check_device.pool import Pool
from trainer.commands.check_device.report import Report
from trainer.config.patterns import matching
from trainer.config.schema import Count, Positive, parse
from trainer.runtime import limits
from trainer.runtime.errors import UserError, suggest

COMMAND = Command("test this GPU or CPU against known answers, and time it", batch_size_key="batch_size")

_MOST_AT_ONCE = 6
_BYTES_PER_CHECK = 2 * 2**30  # of the host's memory, and at most that of the device's
_SPARE_SHARE = 0.05  # of the time, for starting this process and for ending the last check


@dataclass(frozen=True)
class CheckDeviceConfig:
    device: str = "auto"
    output_dir: str | None = None
    checks: str | tuple[str, ...] = "*"
    minutes: Positive = 5.0
    check_seconds: Positive = 150.0
    at_once: Count | None = None
    batch_size: Count | None = None


def main(values: dict[str, Any]) -> dict[str, Any]:
    request = parse(CheckDeviceConfig, values)
    deadline = time.monotonic() + request.minutes * 60 * (1 - _SPARE_SHARE)
    patterns = _patterns(request.checks)
    report = Report(request.output_dir)
    with tempfile.TemporaryDirectory(prefix="ampclas-", ignore_cleanup_errors=True) as scratch:
        pool = Pool(Path(scratch), request.device, deadline, request.check_seconds, report.add)
        pool.run([jobs.PROBE])
        if machine := report.machine:
            pool = dataclasses.replace(pool, device=machine["name"], lacks=machine["lacks"])
            checks = [job for job in jobs.CHECKS if matching([job.name], patterns)]
            pool.run(checks, request.at_once or _room_for_checks(machine))
            timings = jobs.timings(machine["dtype"], request.batch_size, machine["name"] == "cpu")
            pool.run([job for job in timings if matching([job.name], patterns)])
    report.finish()
    if report.failures:
        raise UserError(f"These checks did not pass: {', '.join(report.failures)}.")
    return {"status": "completed"}


def _patterns(checks: str | tuple[str, ...]) -> tuple[str, ...]:
    patterns = (checks,) if isinstance(checks, str) else checks
    names = [job.name for job in (jobs.PROBE, *jobs.CHECKS, *jobs.timings("bfloat16", None))]
    for pattern in patterns:
        if not matching(names, [pattern]):
            way_out = suggest(pattern, names) or f" The checks are: {', '.join(names)}."
            raise UserError(f"checks: {pattern!r} matches no check.{way_out}")
    return patterns


def _room_for_checks(machine: dict[str, Any]) -> int:
    """How many checks may run side by side. Most of a check's time goes on imports and compiling."""
    if machine["exclusive"]:
        return 1
    memory = min(limits.memory_bytes(), machine["free_memory_bytes"])
    return max(1, min(_MOST_AT_ONCE, limits.cores(), int(memory // _BYTES_PER_CHECK)))
