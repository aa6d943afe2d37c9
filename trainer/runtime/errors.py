"""Errors that the user can fix, and the wording that they share."""

import difflib
import errno
import functools
import importlib.util
import json
import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from trainer.runtime import environment, shell

LISTED_PROBLEMS = 10
_OUT_OF_MEMORY = (
    *("can't allocate memory", "Cannot allocate memory", "Unable to allocate", "std::bad_alloc"),
    *("out of memory", "Storage size calculation overflowed", "_STATUS_ALLOC_FAILED"),
    # These come from Windows, whose error 1455 means that the paging file is full.
    *("not enough memory", "bad allocation", "[WinError 8]", "[WinError 1455]", "error code: <1455>"),
)


class UserError(ValueError):
    """A mistake in the user's input. Commands print its message without a traceback."""


def suggest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that names the nearest known words, or an empty string."""
    nearest = difflib.get_close_matches(word, list(known), n=3, cutoff=cutoff)
    likeness = {near: difflib.SequenceMatcher(None, word, near).ratio() for near in nearest}
    nearest = [near for near in nearest if likeness[near] > likeness[nearest[0]] - 0.05]
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""


def listing(problems: Sequence[str], count: int | None = None) -> str:
    """The first few of `count` problems, a line each."""
    shown = list(problems[:LISTED_PROBLEMS])
    more = (len(problems) if count is None else count) - len(shown)
    return "\n".join([*shown, f"... and {more} more."] if more > 0 else shown)


def first_few(words: Sequence[str], most: int = LISTED_PROBLEMS) -> str:
    """The first words on one line, with an ellipsis if there are more."""
    return ", ".join([*words[:most], "..."] if len(words) > most else words)


def first_line(error: BaseException) -> str:
    """What an error says, in short. It may end up in a file, so it holds no value of a variable."""
    lines = environment.scrubbed(str(error)).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def command_line(command: str, arguments: Iterable[str]) -> str:
    """How to run another of our commands, in the way that this one was started."""
    started_by = Path(os.environ.get("AMPCLAS_STARTED_BY", "ampclas"))
    script = started_by.with_name(f"{command}.py")
    program = (
        ["python", str(script)] if started_by.suffix == ".py" and script.is_file() else ["ampclas", command]
    )
    return shell.join([*program, *arguments])


def typed_command() -> str | None:
    """The command line that started this run, or that would do what a call from Python did."""
    arguments = os.environ.get("AMPCLAS_ARGUMENTS") or os.environ.get("AMPCLAS_OVERRIDES")
    return None if arguments is None else command_line(running_command(), json.loads(arguments))


def running_command() -> str:
    return os.environ.get("AMPCLAS_COMMAND", "train")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed."""
    # The text must be read too: torch's CPU allocator and a loader's workers raise plain RuntimeErrors.
    return (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or any(sign in str(error) for sign in _OUT_OF_MEMORY)
    )


def exhausted(error: BaseException, advice: str) -> UserError | None:
    """A `UserError` if memory or disk space ran out, or else None. `advice` says how to save memory."""
    text = str(error)
    if "insufficient shared memory" in text or "out of shared memory" in text or "</torch_" in text:
        return UserError("data.workers: shared memory (/dev/shm) is full. Enlarge it, or use fewer workers.")
    if "DataLoader worker" in text and ("killed by signal" in text or "exited unexpectedly" in text):
        return UserError(
            f"A loader worker was killed, most likely for lack of memory. Lower data.workers. {advice}"
        )
    if is_out_of_memory(error):
        return UserError(f"Out of memory. {advice}")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return UserError(f"The disk is full ({first_line(error)}). Free some space.")
    return None


@functools.cache
def log_once(message: str, level: int = logging.WARNING) -> None:
    logging.getLogger("trainer").log(level, message)


def require_extra(extra: str, key: str, *modules: str) -> None:
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise UserError(f'{key} needs {", ".join(missing)}. In a checkout, run: pip install ".[{extra}]"')
