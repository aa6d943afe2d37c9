"""Errors that the user can mend, and the wording that they share."""

import difflib
import functools
import importlib.util
import logging
import os
import shlex
from collections.abc import Iterable
from pathlib import Path


class UserError(ValueError):
    """A mistake in the user's input. Commands print its message without a traceback."""


def suggest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that names the nearest known words, or an empty string."""
    nearest = difflib.get_close_matches(word, list(known), n=3, cutoff=cutoff)
    likeness = {near: difflib.SequenceMatcher(None, word, near).ratio() for near in nearest}
    nearest = [near for near in nearest if likeness[near] > likeness[nearest[0]] - 0.05]
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def command_line(command: str, arguments: Iterable[str]) -> str:
    """How to run another of our commands, in the way that this one was started."""
    started_by = Path(os.environ.get("AMPCLAS_STARTED_BY", "ampclas"))
    script = started_by.with_name(f"{command}.py")
    program = (
        ["python", str(script)] if started_by.suffix == ".py" and script.is_file() else ["ampclas", command]
    )
    return shlex.join([*program, *arguments])


@functools.cache
def log_once(message: str, level: int = logging.WARNING) -> None:
    logging.getLogger("trainer").log(level, message)


def require_extra(extra: str, key: str, *modules: str) -> None:
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise UserError(f'{key} needs {", ".join(missing)}. In a checkout, run: pip install ".[{extra}]"')
