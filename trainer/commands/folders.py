"""Chooses the folder that a command writes to, and keeps other runs out of it."""

import contextlib
import errno
import logging
import os
import platform
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from trainer.runtime.errors import UserError, first_line

log = logging.getLogger(__name__)

LOCK_FILE = ".lock"
HOLDER_FILE = ".lock-holder"  # It is a file of its own, because Windows lets no one read a locked file.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL)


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
    lock = filelock.FileLock(
        folder / LOCK_FILE, blocking=False, fallback_to_soft=False, preserve_lock_file=True
    )
    holder = folder / HOLDER_FILE
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(lock)
        except filelock.Timeout:
            who = "another process"
            with contextlib.suppress(OSError):
                who = holder.read_text(encoding="utf-8", errors="replace")[:200] or who
            raise FolderInUseError(
                f"{key}: {folder} is in use by a live run ({who}). Stop that run, or choose another folder."
            ) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise UserError(f"{key}: cannot write to {folder} ({error.strerror}).") from None
            log.warning(
                f"{folder} cannot be locked ({error.strerror}), so take care that no other run uses it."
            )
        with contextlib.suppress(OSError):  # A full disk is reported by whatever is written next.
            holder.write_text(f"process {os.getpid()} on {platform.node()}", encoding="utf-8")
        yield
