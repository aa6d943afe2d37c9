"""The file in which a run keeps a table that came from Python.

Its name holds a hash of its content. So it never replaces another table, and any file of that name will do
when the run has been moved.
"""

import hashlib
import re
import shutil
from pathlib import Path
from typing import Any

from trainer.runtime.files import replacing

_AT_THE_END_OF_A_PATH = re.compile(r"(?<=[/\\])table-[0-9a-f]{16}\.jsonl$")


def name_for(content: bytes) -> str:
    return f"table-{hashlib.sha256(content).hexdigest()[:16]}.jsonl"


def name_in(path: object) -> str | None:
    """The file's name, if `path` is that of a stored table on any system."""
    found = _AT_THE_END_OF_A_PATH.search(str(path))
    return found[0] if found else None


def found_again(data: dict[str, Any], folder: Path) -> str | None:
    """The stored table of a run's `data` section, if that is in the run's `folder` or in one around it."""
    name, folder = name_in(data.get("train_list")), folder.resolve()
    places = [each / name for each in (folder, *folder.parents)] if name else []
    return next((str(each) for each in places if each.is_file()), None)


def copy_to(folder: Path, data: dict[str, Any]) -> None:
    """For a run that took its `data` section from another run, which may later be deleted."""
    if (name := name_in(data.get("train_list"))) and not (folder / name).exists():
        with replacing(folder / name) as scratch:
            shutil.copyfile(data["train_list"], scratch)
