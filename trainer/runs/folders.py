"""A run's folder: what it holds, which one a command uses, its lock, and getting it ready for training."""

import contextlib
import errno
import itertools
import json
import logging
import os
import platform
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
from omegaconf import OmegaConf

from trainer.config import references
from trainer.config.schema import to_plain
from trainer.config.train import TrainConfig
from trainer.runtime import literals
from trainer.runtime.errors import UserError, first_line
from trainer.runtime.files import SCRATCH_PREFIX, replacing, set_aside

log = logging.getLogger(__name__)

WEIGHTS_FILE = "weights.safetensors"
LOCK_FILE = ".lock"
HOLDER_FILE = ".lock-holder"  # It is a file of its own, because Windows lets no one read a locked file.
# Until a run of experiment=auto is finished, this folder in it holds its config, trials and features.
SEARCH_FOLDER = ".search"
FOLDS_FOLDER = ".folds"  # in the folder of `data.fold=all`, with what a resume needs
REQUEST_FILE = "config.yaml"  # in either of those two: the config that the command was given
TEACHER_FOLDER = ".teacher"  # the scores of `distill.once`, so that a resume need not compute them again

# What a run needs from its earlier folder, besides checkpoints, when it continues in a new one.
_HISTORY = (
    "metrics.jsonl",
    "op_stats.json",
    "per_class.csv",
    "predictions.csv",
    "confusion_matrix.png",
    "environment.json",
    "thresholds.json",
    ".pairing",
)
RUN_FILES = (
    *("summary.json", "config.yaml", "train.log", "report.html", "curves.png"),
    *("held_out.csv", "profile.json", "trace.json", "methods.md", "oof.csv", WEIGHTS_FILE, *_HISTORY),
)

# What a save leaves when its process is killed: our scratch files, and those of safetensors.
_SCRATCH_FILES = (f"{SCRATCH_PREFIX}*", ".tmp??????")
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL)


def checkpoint_in(folder: Path, which: str) -> Path:
    """`which` is best, last, previous or overflow."""
    return folder / "checkpoints" / f"{which}.safetensors"


def of_fold(folder: Path, number: int) -> Path:
    return folder / f"fold_{number}"


def holds_folds(folder: Path) -> bool:
    """Whether this is the folder of a cross-validation that has begun."""
    return (folder / FOLDS_FOLDER / REQUEST_FILE).is_file() and (
        checkpoint_in(folder, "best").exists()
        or any(holds_a_run(each) or search_in(str(each)) for each in folder.glob("fold_*"))
    )


def is_pooled(output_dir: str | None) -> bool:
    """Whether this is the folder of a fold of `data.fold=all`."""
    folder = Path(output_dir or "")
    return folder.name.startswith("fold_") and (folder.parent / FOLDS_FOLDER / REQUEST_FILE).is_file()


def write_config(path: Path, config: TrainConfig) -> None:
    with replacing(path) as scratch:
        values = literals.escaped(references.as_written(to_plain(config), config))
        scratch.write_text(OmegaConf.to_yaml(values), encoding="utf-8")


def holds_a_run(folder: Path) -> bool:
    """A run that failed before its first step does not count, since it left nothing to lose."""
    metrics = folder / "metrics.jsonl"
    return (
        any(folder.glob("checkpoints/[!.]*.safetensors"))
        or (folder / WEIGHTS_FILE).exists()
        or (metrics.is_file() and metrics.stat().st_size > 0)
        or holds_folds(folder)
    )


def existing(output_dir: str | None) -> Path | None:
    folder = None if output_dir is None else Path(output_dir).expanduser()
    return folder if folder and folder.is_dir() else None


def search_in(output_dir: str | None) -> Path | None:
    folder = existing(output_dir)
    return folder / SEARCH_FOLDER if folder and (folder / SEARCH_FOLDER / REQUEST_FILE).is_file() else None


def resumable(output_dir: str | None) -> str | None:
    """`output_dir` if it has a checkpoint from which `resume=auto` can go on, and otherwise None."""
    if (folder := existing(output_dir)) is None or holds_folds(folder):
        return None
    if any(checkpoint_in(folder, which).exists() for which in ("last", "previous")):
        return output_dir
    has_completed = holds_a_run(folder) and summary_in(folder).get("status") == "completed"
    if has_completed or (folder / WEIGHTS_FILE).exists():
        raise UserError(
            f"resume: {folder} holds a finished run, but no checkpoint to resume. Choose a new output_dir."
        )
    return None


def summary_in(folder: Path) -> dict[str, Any]:
    """What the folder's summary.json holds, or nothing if that is missing or is not one of ours."""
    try:
        summary = json.loads((folder / "summary.json").read_bytes())
    except (OSError, ValueError):
        return {}
    return summary if isinstance(summary, dict) else {}


def for_training(output_dir: str | None, resume: str | None) -> tuple[str | None, str | None]:
    """The folder to write to, and the run to continue. A folder that holds another run is refused."""
    if resume == "auto":
        return output_dir, resumable(output_dir)
    target, source = existing(output_dir), _run_folder_of(resume) if resume else None
    continues_there = target and source and source.resolve() == target.resolve()
    if target and holds_a_run(target) and not continues_there:
        raise UserError(f"output_dir: {target} holds another run. Choose a new folder, or add resume=auto.")
    return (str(source) if source and output_dir is None else output_dir), resume


def _run_folder_of(given: str) -> Path | None:
    """From the folder itself, its checkpoints/, or a file in that."""
    path = Path(given).expanduser()
    if (path / "checkpoints").is_dir() or holds_folds(path):
        return path
    return next((each.parent for each in (path, path.parent) if each.name == "checkpoints"), None)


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


def require_free(folder: Path) -> None:
    """Refuses a folder that a live run has locked."""
    if (folder / LOCK_FILE).exists():
        with locked(folder):
            pass


def prepare(folder: Path, resumed: Path | None, last_is_damaged: bool) -> None:
    """Readies a locked folder for the first step. `resumed` is the checkpoint that the run continues."""
    last = checkpoint_in(folder, "last")
    for place, pattern in itertools.product((folder, last.parent), _SCRATCH_FILES):
        for path in filter(Path.is_file, place.glob(pattern)):
            path.unlink()
    if resumed and last.exists() and resumed.parent.samefile(last.parent) and not resumed.samefile(last):
        # Left in place, this file would become the previous checkpoint at the next save.
        last.replace(last.with_suffix(".damaged" if last_is_damaged else ".superseded"))
    if not resumed and (best := checkpoint_in(folder, "best")).exists():
        log.warning(
            f"There is no checkpoint to resume from. The earlier best weights are now {set_aside(best)}."
        )
    if resumed and resumed.parent.name == "checkpoints" and not resumed.parent.parent.samefile(folder):
        _carry_over(resumed, folder)


def _carry_over(resumed: Path, folder: Path) -> None:
    """A run that continues in a new folder brings its history and its best weights."""
    source = resumed.parent.parent
    originals = {checkpoint_in(folder, "best"): checkpoint_in(source, "best")}
    originals |= {folder / name: source / name for name in _HISTORY}
    originals[checkpoint_in(folder, "last")] = resumed
    for copy, original in originals.items():
        if original.is_file():
            with replacing(copy) as scratch:
                shutil.copyfile(original, scratch)
