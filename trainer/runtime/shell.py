"""Quotes what a user is told to type, for the shell of this system."""

import re
import shlex
import sys
from collections.abc import Iterable

ON_WINDOWS = sys.platform == "win32"


def quote(argument: str) -> str:
    """One quoted argument. On Windows it suits cmd.exe, and PowerShell unless it has `"`, `$` or two `%`."""
    if not ON_WINDOWS:
        return shlex.quote(argument)
    if re.fullmatch(r"[\w=+:./\\-]+", argument):
        return argument
    # cmd.exe expands %NAME% even in quotes, so those signs get a caret outside them.
    pieces = argument.split("%") if argument.count("%") > 1 else [argument]
    # Backslashes are special only before a quote.
    escaped = (re.sub(r'(\\+)(?="|\Z)', r"\1\1", piece).replace('"', '""') for piece in pieces)
    return "^%".join(f'"{piece}"' for piece in escaped)


def join(arguments: Iterable[str]) -> str:
    return " ".join(map(quote, arguments))
