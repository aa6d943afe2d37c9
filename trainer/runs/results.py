"""Writes a command's results, and records which command and which model each file came from."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainer.runs import folders
from trainer.runtime.errors import UserError
from trainer.runtime.files import write_json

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
        before = self._versions(folder)
        try:
            yield folder
        finally:
            written = [
                name for name, version in self._versions(folder).items() if version != before.get(name)
            ]
            if written:
                owner = {"command": self.command, "model": self.model}
                write_json(folder / OWNERS_FILE, _owners(folder) | dict.fromkeys(written, owner))

    def _versions(self, folder: Path) -> dict[str, tuple[int, int]]:
        found = {name: (folder / name).stat() for name in self.files if (folder / name).is_file()}
        return {name: (status.st_ino, status.st_mtime_ns) for name, status in found.items()}


def _refusal(reason: str) -> UserError:
    return UserError(f"output_dir: {reason}. Choose another folder.")


def _owners(folder: Path) -> dict[str, dict[str, str | None]]:
    """The command and the model of each recorded file that is still in the folder."""
    try:
        recorded = json.loads((folder / OWNERS_FILE).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return {name: owner for name, owner in recorded.items() if (folder / name).exists()}
