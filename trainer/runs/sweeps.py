"""A sweep's folder: which job each of its run folders belongs to, whatever order the jobs come in."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock

from trainer.config.schema import flattened
from trainer.reporting import sweep_table
from trainer.runtime import environment
from trainer.runtime.files import write_json

_FILE = ".sweep.json"
_LOCK_FILE = ".jobs-lock"
_NO_SETTINGS = ("output_dir", "overridden", "targets")
# These say where and how fast a job runs. A sweep may go on with other values, unless it sweeps over them.
_OF_THE_MACHINE = """
    device data.workers distributed.timeout train.log_every train.checkpoint_every train.tensorboard
    train.keep_freed_memory
""".split()
_LENGTHS = ("train.epochs", "train.max_steps")  # With a higher value, a sweep extends its jobs.


@dataclass(frozen=True)
class Sweep:
    """What one command tells its jobs, which may run on other machines."""

    folder: Path
    command_id: str | None = None  # tells this command's jobs from those of earlier ones in the folder
    swept: list[str] = field(default_factory=list)  # the keys that take several values
    direction: str | None = None  # in which an optimizing sweeper seeks: minimize or maximize

    def save(self) -> None:
        write_json(self.folder / _FILE, {k: v for k, v in dataclasses.asdict(self).items() if k != "folder"})

    @classmethod
    def load(cls, folder: Path) -> "Sweep":
        try:
            return cls(folder, **json.loads((folder / _FILE).read_bytes()))
        except FileNotFoundError:
            return cls(folder)

    def claim(
        self, values: dict[str, Any], overrides: list[str], offered: Path, order: int
    ) -> dict[str, Any]:
        """Finds the job's folder, marks it as taken, and returns the job's record so far.

        That is the folder of an earlier job with the same config `values`, or else an empty one. `offered`
        and `order` are the folder and the number that Hydra gave the job.
        """
        settings = {key: value for key, value in flattened(values).items() if key not in _NO_SETTINGS}
        if settings.get("resume") in (None, "auto"):
            settings.pop("resume", None)
        # Pretrained weights fill in the keys of the data and the model that were not stated.
        stated = {key for key in settings.pop("stated", ()) if key.startswith(("data", "model"))}
        if settings.get("model.pretrained") or settings.get("distill.model.pretrained"):
            settings["stated"] = sorted(stated.difference(_OF_THE_MACHINE))
        # A logger's token may be renewed while a sweep goes on.
        settings["callbacks"] = environment.scrubbed(
            json.dumps(settings.get("callbacks"), ensure_ascii=False)
        )
        typed = dict(override.lstrip("+").partition("=")[::2] for override in overrides)
        typed.pop("output_dir", None)
        job = {
            "command_id": self.command_id,
            "order": order,
            "overrides": typed,
            "machine": {key: settings.pop(key, None) for key in _OF_THE_MACHINE},
            "lengths": {key: settings.pop(key, None) for key in _LENGTHS},
            "settings": _digest(settings),
            # A saved run brings a loss of its own.
            "loss_settings": _digest(flattened({key: values.get(key) for key in ("loss", "checkpoint")})),
        }
        with filelock.FileLock(self.folder / _LOCK_FILE):
            folder = self._folder_of(job) or self._empty_folder(offered)
            number = int(folder.name) if folder.name.isdecimal() else order
            job = sweep_table.job_of({"status": "running"}, typed, folder, number) | job
            write_json(folder / sweep_table.JOB_FILE, job)
        return job

    def _folder_of(self, job: dict[str, Any]) -> Path | None:
        recorded = sweep_table.jobs_in(self.folder)
        ours = [each for each in recorded if self.command_id and each.get("command_id") == self.command_id]
        # Slurm starts a job once for each of its tasks, and again when it requeues the job.
        again = [each for each in ours if each["order"] == job["order"]]
        earlier = [each for each in recorded if each not in ours and self._is_same(each, job)]
        earlier.sort(key=lambda each: each.get("lengths") != job["lengths"])
        return next((Path(each["folder"]).absolute() for each in (*again, *earlier)), None)

    def _is_same(self, earlier: dict[str, Any], job: dict[str, Any]) -> bool:
        if "settings" in earlier:
            swept = [key for key in _OF_THE_MACHINE if key in self.swept]
            alike = all(earlier["machine"].get(key) == job["machine"][key] for key in swept)
            lengths = (
                self._may_become(key, earlier["lengths"][key], job["lengths"][key]) for key in _LENGTHS
            )
            return alike and all(lengths) and earlier["settings"] == job["settings"]
        # Earlier releases recorded only the overrides.
        ignored = {"resume", *_OF_THE_MACHINE, *_LENGTHS} - {*self.swept}
        before, now = (
            {key: _as_number(value) for key, value in each["overrides"].items() if key not in ignored}
            for each in (earlier, job)
        )
        return before == now

    def _may_become(self, key: str, before: object, now: object) -> bool:
        """Whether a job of one length may go on to another."""
        is_longer = isinstance(before, int) and isinstance(now, int) and now > before
        return before == now or (is_longer and key not in self.swept)

    def _empty_folder(self, offered: Path) -> Path:
        numbered = (self.folder.absolute() / str(number) for number in itertools.count())
        return next(filter(_is_free, itertools.chain([offered], numbered)))


def _is_free(folder: Path) -> bool:
    """Hydra may have left its hidden folder there."""
    return not folder.is_file() and not any(folder.glob("[!.]*"))


def _digest(settings: dict[str, Any]) -> str:
    """It is the same whether a number was written as 1 or as 1.0."""
    plain = json.loads(json.dumps(settings), parse_float=_as_number)
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()[:16]


def _as_number(text: str) -> int | float | str:
    with contextlib.suppress(ValueError):
        return int(text)
    try:
        number = float(text)
    except ValueError:
        return text
    return int(number) if number.is_integer() else number
