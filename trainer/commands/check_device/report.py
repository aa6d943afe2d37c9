"""Prints each result as it comes, and keeps device.json current. Neither names a user, a host or a folder."""

import contextlib
import getpass
import platform
import re
import sys
import tempfile
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trainer.commands.check_device.jobs import Job, Outcome
from trainer.reporting.tables import text_table
from trainer.runs.results import Results
from trainer.runtime.files import write_json
from trainer.runtime.processes import SOURCE_FOLDER

Row = dict[str, Any]

AUTOCAST = "torch.autocast"
TARGETS = {"eager": 1.25, "compiled": 1.0}  # our fastest step's speed over autocast's, on an H100
_FILE = "device.json"


class Report:
    def __init__(self, output_dir: str | None) -> None:
        self.machine: dict[str, Any] = {}
        self.checks: list[Row] = []
        self.timings: list[Row] = []
        self._output_dir = output_dir
        self._save(finished=False)

    @property
    def failures(self) -> list[str]:
        return [check["name"] for check in self.checks if check["status"] in ("failed", "timeout")]

    def add(self, job: Job, outcome: Outcome, seconds: float) -> None:
        if outcome.machine:
            self.machine = outcome.machine
            for section in ("versions", "details"):
                print(", ".join(f"{key} {value}" for key, value in self.machine[section].items()))
        detail = anonymous(outcome.detail)
        check = {"name": job.name, "status": outcome.status, "detail": detail, "seconds": round(seconds, 1)}
        self.checks.append(check)
        self.timings += outcome.timings
        self._save(finished=False)
        print(f"{outcome.status:8}{job.name} ({seconds:.0f} s)")
        print(textwrap.indent(detail, " " * 8), flush=True)

    def finish(self) -> None:
        folder = self._save(finished=True)
        if self.timings:
            print(f"\nA training step at O2, in ms\n{table_of(self.timings)}")
        for target in self._targets():
            print("{work}: {speed_up:.2f}x. The target on an H100 is {target:g}x.".format(**target))
        passed = sum(check["status"] == "passed" for check in self.checks)
        skipped = len(self.checks) - passed - len(self.failures)
        print(f"\n{passed} passed, {skipped} skipped, {len(self.failures)} failed.")
        print(f"The report is {anonymous(str(folder / _FILE))}", flush=True)

    def _targets(self) -> list[Row]:
        return list(targets(self.timings)) if self.machine.get("name", "").startswith("cuda") else []

    def _save(self, finished: bool) -> Path:
        content = {
            "device": self.machine.get("description"),
            "passed": finished and not self.failures,
            "finished": finished,
            "versions": self.machine.get("versions", {}),
            "machine": self.machine.get("details", {}),
            "checks": self.checks,
            "timings": self.timings,
            "targets": self._targets(),
        }
        with Results("check_device", self._output_dir, [_FILE]).writing() as folder:
            write_json(folder / _FILE, content)
        self._output_dir = str(folder)
        return folder


def table_of(timings: Sequence[Row]) -> str:
    keys = ["model", "dtype", "batch_size", "image_size", "mode", "ms", "peer", "peer_ms", "speed_up"]
    return text_table([keys, *([str(row[key]) for key in keys] for row in timings)])


def targets(timings: Sequence[Row]) -> Iterator[Row]:
    """For each model and dtype, our fastest mode against eager and against compiled autocast."""
    for model, dtype in dict.fromkeys((row["model"], row["dtype"]) for row in timings):
        rows = [row for row in timings if (row["model"], row["dtype"]) == (model, dtype)]
        best = min(rows, key=lambda row: row["ms"])
        for row in rows:
            if row["peer"] == AUTOCAST and row["mode"] in TARGETS:
                work = f"{model} in {dtype}, ours {best['mode']} over {row['mode']} {AUTOCAST}"
                speed_up = round(row["peer_ms"] / best["ms"], 2)
                yield {"work": work, "speed_up": speed_up, "target": TARGETS[row["mode"]]}


def anonymous(text: str) -> str:
    """The text without user names, host names and addresses, and with only the last part of each path."""
    folders, names = [SOURCE_FOLDER, sys.prefix, sys.base_prefix, tempfile.gettempdir()], [platform.node()]
    with contextlib.suppress(OSError, KeyError, RuntimeError):  # A container's user may have no name or home.
        folders += [str(Path.cwd()), str(Path.home())]
        names += [platform.node().partition(".")[0], getpass.getuser()]
    # These may hold spaces, at which the pattern for any other path stops.
    for folder in sorted((each for each in folders if Path(each).name), key=len, reverse=True):
        for spelling in (folder, folder.replace("\\", "\\\\")):
            text = re.sub(rf"(?<![\w.]){re.escape(spelling)}(?![\w-])", "/...", text)
    text = re.sub(r"""(?<![\w.])(?:[A-Za-z]:)?[/\\]+(?:[^\s"'/\\]+[/\\]+)+""", ".../", text)
    text = re.sub(r"(?<![\w.])\d{1,3}(\.\d{1,3}){3}(?!\.?\d)", "ADDRESS", text)
    for name in filter(None, names):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", "NAME", text)
    return text
