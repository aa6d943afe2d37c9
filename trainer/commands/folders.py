"""Chooses the folder that a command writes to, and keeps other runs out of it."""

import contextlib
import errno
import logging
import os
import platform
import secrets
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from trainer.runtime.errors import UserError, first_line

log = logging.getLogger(__name__)

LOCK_FILE = ".lock"


def holds_a_run(folder: Path) -> bool:
    """One that failed before its first step left nothing to lose."""
    metrics = folder / "metrics.jsonl"
    return (
        any(folder.glob("checkpoints/[!.]*.safetensors"))
        or (folder / "weights.safetensors").exists()
        or (metrics.is_file() and metrics.stat().st_size > 0)
    )


def make(output_dir: str | None, command: str) -> Path:
    """Exactly `output_dir` when it is given, and a new folder under outputs/ otherwise."""
    # The random ending keeps runs apart that start in the same second.
    new = f"outputs/{command}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    folder = Path(new if output_dir is None else output_dir).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=output_dir is not None)
    except OSError as error:
        raise UserError(f"output_dir: cannot make the folder ({first_line(error)}).") from None
    return folder


class FolderInUseError(UserError):
    """Another process is writing there, so not even the failure may be recorded in it."""


@contextlib.contextmanager
def locked(folder: Path, key: str = "output_dir") -> Iterator[None]:
    """The system frees the lock when its process ends, however that happens, so none is ever stale."""
    try:
        descriptor = os.open(folder / LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise UserError(f"{key}: cannot write to {folder} ({error.strerror}).") from None
    try:
        _lock(descriptor, folder, key)
        with contextlib.suppress(OSError):  # A full disk is reported by whatever is written next.
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"process {os.getpid()} on {platform.node()}".encode())
        yield
    finally:
        os.close(descriptor)


def _lock(descriptor: int, folder: Path, key: str) -> None:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            # Unlike flock, this is not inherited by loader workers, which outlive a killed run for a while.
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EAGAIN):
            log.warning(
                f"{folder} cannot be locked ({error.strerror}), so take care that no other run uses it."
            )
            return
        holder = "another process"
        with contextlib.suppress(OSError):
            holder = os.read(descriptor, 200).decode(errors="replace") or holder
        raise FolderInUseError(
            f"{key}: {folder} is in use by a live run ({holder}). Stop that run, or choose another folder."
        ) from None
