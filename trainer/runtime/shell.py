"""Quotes what a user is told to type, for the shell of this system."""

import re
import shlex
import sys
from collections.abc import Iterable

import mslex

ON_WINDOWS = sys.platform == "win32"


def quote(argument: str) -> str:
    """On Windows the result is for cmd.exe. PowerShell reads it too, unless it holds one of `"%!$`."""
    if not ON_WINDOWS:
        return shlex.quote(argument)
    if re.fullmatch(r"[\w=+:./\\-]+", argument):
        return argument
    if re.search(r'["%!]', argument):
        return mslex.quote(argument)
    # mslex prefers carets to quotes, and PowerShell would pass those on as part of a path.
    return '"' + re.sub(r"\\+$", r"\g<0>\g<0>", argument) + '"'


def join(arguments: Iterable[str]) -> str:
    return " ".join(map(quote, arguments))
