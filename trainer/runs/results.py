"""Writes a command's results, and records which command and which model each file came from."""

import contextlib
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainer.runs import folders
from trainer.runtime.errors import UserError
from trainer.runtime.files import set_aside, write_json

log = logging.getLogger(__name__)

OWNERS_FILE = ".ampclas.json"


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
            if owner["command"] == self.command and owner["model"] != self.model and name not in self.files:
                raise _refusal(f"{folder / name} is of another model, whose files would mix with this one's")

    @contextlib.contextmanager
    def writing(self) -> Iterator[Path]:
        """Yields the folder, which is made only now. The files that the block writes are recorded as ours."""
        self.require_room()
        folder = folders.make(self.output_dir, self.command)
        before, kept = self._versions(folder), {}
        try:
            for name in self._of_the_user(folder):
                kept[name] = set_aside(folder / name)
            yield folder
        finally:
            now = self._versions(folder)
            self._record(folder, [name for name in now if now[name] != before.get(name)])
            for name, place in kept.items():
                if name in now:
                    _say_moved(folder / name, place)
                else:  # Nothing took its name after all.
                    place.replace(folder / name)

    def claim(self, folder: Path) -> None:
        """In place of `writing`, for a run, which writes its files over a long time and may be killed."""
        if not folders.holds_a_run(folder):
            for name in self._of_the_user(folder):
                _say_moved(folder / name, set_aside(folder / name))
            self._record(folder, self.files)

    def _of_the_user(self, folder: Path) -> list[str]:
        """The files that have the names of ours, but that no command is known to have written."""
        return sorted(self._versions(folder).keys() - _owners(folder).keys())

    def _versions(self, folder: Path) -> dict[str, tuple[int, int]]:
        found = {name: (folder / name).stat() for name in self.files if (folder / name).is_file()}
        return {name: (status.st_ino, status.st_mtime_ns) for name, status in found.items()}

    def _record(self, folder: Path, names: Sequence[str]) -> None:
        if names:
            owner = {"command": self.command, "model": self.model}
            write_json(folder / OWNERS_FILE, _owners(folder) | dict.fromkeys(names, owner))


def _say_moved(path: Path, place: Path) -> None:
    log.warning(f"{path} is needed for the results, so the file that was there is now {place}.")


def _refusal(reason: str) -> UserError:
    return UserError(f"output_dir: {reason}. Choose another folder.")


def _owners(folder: Path) -> dict[str, dict[str, str | None]]:
    """The command and the model of each recorded file that is still in the folder."""
    try:
        recorded = json.loads((folder / OWNERS_FILE).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return {name: owner for name, owner in recorded.items() if (folder / name).exists()}
