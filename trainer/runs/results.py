"""Writes a command's results, and records which command and which model each file came from.

A file is ours only while its content is what we wrote. Any other is set aside before its name is taken.
"""

import contextlib
import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.runs import folders
from trainer.runtime.errors import UserError
from trainer.runtime.files import hashed, remove, set_aside, watched, write_json

log = logging.getLogger(__name__)

OWNERS_FILE = ".ampclas.json"
_APPENDED = ("train.log", "metrics.jsonl")  # These grow line by line, so they have no one content.


@dataclass(frozen=True)
class Results:
    """The `files` that a command may write to `output_dir`, about the `model` with that identity."""

    command: str
    output_dir: str | None
    files: Sequence[str]
    model: str | None = None

    def require_room(self) -> None:
        """Call it before the work. It refuses a folder whose results would be lost or mixed with these."""
        if (folder := folders.existing(self.output_dir)) is None:
            return
        if self.command != "train" and folders.holds_a_run(folder):
            for name in self.files:
                if name in folders.RUN_FILES:
                    raise _refusal(f"{folder} holds a run, whose {name} this would replace")
        for name, owner in _owners(folder).items():
            if owner["command"] != self.command and name in self.files:
                raise _refusal(
                    f"{folder / name} was written by {owner['command']}, and this would replace it"
                )
            is_of_another_model = owner["command"] == self.command and owner["model"] != self.model
            if is_of_another_model and name not in self.files and not is_the_users(folder / name):
                raise _refusal(f"{folder / name} is of another model, whose files would mix with this one's")

    @contextlib.contextmanager
    def writing(self) -> Iterator[Path]:
        """Yields the folder, which is made only now. The files that the block writes are recorded as ours."""
        self.require_room()
        folder = folders.make(self.output_dir, self.command)
        before, kept, owners = self._versions(folder), {}, _owners(folder)
        of_another_model = {name for name in before if name in owners and owners[name]["model"] != self.model}
        try:
            for name in self._of_the_user(folder):
                kept[name] = set_aside(folder / name)
            yield folder
            for name, version in self._versions(folder).items():
                if name in of_another_model and version == before[name]:
                    remove(folder / name)
        finally:
            now = self._versions(folder)
            written = [name for name in now if now[name] != before.get(name)]
            self._record(folder, {name: [_checksum(folder / name)] for name in written})
            for name, place in kept.items():
                if name in now or name in of_another_model:
                    _say_moved(folder / name, place)
                else:  # Nothing took its name after all.
                    place.replace(folder / name)

    @contextlib.contextmanager
    def claimed(self, folder: Path) -> Iterator[None]:
        """In place of `writing`, for a run, which writes its files over a long time and may be killed."""
        if not folders.holds_a_run(folder):
            for name in self._of_the_user(folder):
                _say_moved(folder / name, set_aside(folder / name))
        elif not any(owner["command"] == self.command for owner in _owners(folder).values()):
            found = [name for name in self._versions(folder) if not _is_an_edited_config(folder / name)]
            self._record(folder, {name: [_checksum(folder / name)] for name in found})
        self._record(folder, {name: [] for name in _APPENDED})
        with watched(folder, self._before_change):
            yield

    def _before_change(self, path: Path, replacement: Path | None) -> None:
        """Both contents are recorded, since a kill may leave either."""
        if path.name not in self.files or path.name in _APPENDED:
            return
        if is_the_users(path):
            _say_moved(path, set_aside(path))
        if replacement:
            contents = [_checksum(each) for each in (path, replacement) if each.is_file()]
            self._record(path.parent, {path.name: contents})

    def _of_the_user(self, folder: Path) -> list[str]:
        return sorted(name for name in self._versions(folder) if is_the_users(folder / name))

    def _versions(self, folder: Path) -> dict[str, tuple[int, int]]:
        found = {name: (folder / name).stat() for name in self.files if (folder / name).is_file()}
        return {name: (status.st_ino, status.st_mtime_ns) for name, status in found.items()}

    def _record(self, folder: Path, checksums: dict[str, list[str]]) -> None:
        if checksums:
            owner = {"command": self.command, "model": self.model}
            entries = {name: owner | {"checksums": each} for name, each in checksums.items()}
            write_json(folder / OWNERS_FILE, _recorded(folder) | entries)


def is_the_users(path: Path) -> bool:
    """Whether this is a file that no command is known to have written as it is."""
    if not path.is_file() or (owner := _recorded(path.parent).get(path.name)) is None:
        return path.is_file()
    return path.name not in _APPENDED and _checksum(path) not in owner.get("checksums", [])


def _is_an_edited_config(path: Path) -> bool:
    """For a run without a record of its files. It wrote its config before its log's last line."""
    log_file = path.with_name("train.log")
    return (
        path.name == "config.yaml" and log_file.exists() and path.stat().st_mtime > log_file.stat().st_mtime
    )


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashed(file, hashlib.blake2b(digest_size=8))


def _say_moved(path: Path, place: Path) -> None:
    log.warning(f"{path} is needed for the results, so the file that was there is now {place}.")


def _refusal(reason: str) -> UserError:
    return UserError(f"output_dir: {reason}. Choose another folder.")


def _recorded(folder: Path) -> dict[str, dict[str, Any]]:
    try:
        return dict(json.loads((folder / OWNERS_FILE).read_bytes()))
    except (FileNotFoundError, ValueError):
        return {}


def _owners(folder: Path) -> dict[str, dict[str, Any]]:
    """The command, the model and the checksums of each recorded file that is still in the folder."""
    return {name: owner for name, owner in _recorded(folder).items() if (folder / name).exists()}
