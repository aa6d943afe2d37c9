"""Writes files so that a reader never meets half of one."""

import contextlib
import itertools
import json
import math
import os
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from trainer.runtime.errors import UserError, first_line

SCRATCH_PREFIX = ".partial-"
_PAUSES = (0.01, 0.1, 0.4, 1.5, 3, 5)  # in seconds, between the tries at a file that is in use
_IN_USE = (5, 32, 1224)  # Windows's codes for denied access, for a sharing violation and for a mapped file


# Called with a file that is about to be replaced or removed, and with its replacement if it has one.
Watcher = Callable[[Path, Path | None], None]
_watchers: dict[Path, Watcher] = {}


class FileInUseError(UserError):
    """Windows does not replace or remove a file while another program has it open."""


@contextlib.contextmanager
def replacing(path: Path, previous: Path | None = None, *, cached: bool = False) -> Iterator[Path]:
    """Yields a scratch path, which replaces `path` if the block succeeds. The old file becomes `previous`.

    A `cached` file may be written by several processes at once, and need not outlast a power cut.
    """
    scratch = path.with_name(f"{SCRATCH_PREFIX}{uuid.uuid4().hex if cached else path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        if cached:
            scratch.replace(path)
        else:
            _put_in_place(scratch, path, previous)
    except OSError as error:
        raise cannot_write(path, error) from None
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()


@contextlib.contextmanager
def replacing_in(folder: Path) -> Iterator[Path]:
    """Yields a scratch folder, whose contents move into `folder` if the block succeeds."""
    with tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=folder) as scratch:
        yield Path(scratch)
        for written in list(Path(scratch).iterdir()):
            if written.is_file():
                _put_in_place(written, folder / written.name, None)
            elif not (folder / written.name).exists():  # Another rank may have been quicker.
                written.replace(folder / written.name)


@contextlib.contextmanager
def watched(folder: Path, watcher: Watcher) -> Iterator[None]:
    """The watcher is asked before this module changes any file of the folder."""
    _watchers[folder] = watcher
    try:
        yield
    finally:
        del _watchers[folder]


def _put_in_place(scratch: Path, path: Path, previous: Path | None) -> None:
    if watcher := _watchers.get(path.parent):
        watcher(path, scratch)
    with scratch.open("rb+") as file:
        os.fsync(file.fileno())
    if previous and path.exists():
        remove(previous)
        try:
            os.link(path, previous)  # so that there is no moment without `path`
        except OSError:
            _once_free(path, lambda: path.replace(previous))
    _once_free(path, lambda: scratch.replace(path))
    _sync_folder(path.parent)


def hashed(file: IO[bytes], digest: Any) -> str:
    """The hex digest of the rest of an open file, under one of hashlib's objects."""
    while block := file.read(2**20):
        digest.update(block)
    return digest.hexdigest()


def set_aside(path: Path) -> Path:
    """Renames a file such as config.yaml to config.original.yaml, or to the next such name that is free."""
    endings = (f"original{number or ''}" for number in itertools.count())
    names = (path.with_stem(f"{path.stem}.{ending}") for ending in endings)
    free = next(name for name in names if not name.exists())
    _once_free(path, lambda: path.replace(free))
    return free


def remove(path: Path) -> None:
    if watcher := _watchers.get(path.parent):
        watcher(path, None)
    _once_free(path, lambda: path.unlink(missing_ok=True))


def _once_free(path: Path, change: Callable[[], object]) -> None:
    """Virus scanners, previews and our own readers each hold a file for a moment, so this tries again."""
    for pause in (0, *_PAUSES):
        time.sleep(pause)
        try:
            change()
            return
        except OSError as error:
            if getattr(error, "winerror", None) not in _IN_USE:
                raise
    raise FileInUseError(f"Cannot change {path}: it is open in another program, or is read-only.")


def cannot_write(path: Path, error: OSError) -> UserError:
    return UserError(f"Cannot write {path} ({first_line(error)}). Is the disk full or read-only?")


def _sync_folder(folder: Path) -> None:
    """Makes a rename outlast a power cut, where the system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def finite(value: Any) -> Any:
    """A copy of plain values, with None in place of each NaN and inf."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, in which NaN and inf are null."""
    return json.dumps(finite(value), indent=indent) + "\n"


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as scratch:
        scratch.write_text(to_json(value, indent=2), encoding="utf-8")
