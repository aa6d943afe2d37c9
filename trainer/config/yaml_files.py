"""Reads YAML files that may be wrong, or built to exhaust a parser."""

import re
from pathlib import Path
from typing import Any

import yaml

from trainer.runtime.errors import UserError, first_line
from trainer.runtime.text_files import not_text, open_text

MAX_BYTES = 1_000_000
MAX_VALUES = 50_000  # with every alias expanded
MAX_DEPTH = 40

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def read_yaml(path: Path) -> Any:
    """Plain values, as YAML 1.1 reads them: `1e-8` is a string. Aliases share one object."""
    try:
        return yaml.load(checked_text(path), _Loader)
    except (yaml.YAMLError, ValueError) as error:
        raise error if isinstance(error, UserError) else UserError(describe(error, path)) from None


def checked_text(path: Path) -> str:
    """The text of a file that is well-formed YAML and within the limits."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path}: a config may have {MAX_BYTES:,} bytes at most. Is this the right file?")
        with open_text(path) as file:
            text = file.read()
        # Text pasted from a web page is indented with no-break spaces, which YAML takes as part of a key.
        text = re.sub(r"(?m)^[ \u00a0]+|(?<=:)\u00a0+", lambda found: " " * len(found[0]), text)
        _check_expansion(text, path)
    except OSError as error:
        raise UserError(f"{path}: cannot read this file ({error.strerror}).") from None
    except UnicodeError:
        raise UserError(not_text(path)) from None
    except yaml.YAMLError as error:
        raise UserError(describe(error, path, text)) from None
    return text


def describe(error: Exception, path: Path, text: str = "") -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return f"{path}: this is not valid YAML ({first_line(error)})."
    index = error.problem_mark.line
    line, hint = "".join(text.split("\n")[index : index + 1]), ""
    if "\t" in line:
        hint = " Use spaces, not tabs."
    elif "escape" in str(error.problem) or "escape" in str(error.context) or ('"' in line and "\\" in line):
        hint = " Put a path with backslashes in 'single quotes'."
    return f"{path}, line {index + 1}: {error.problem}.{hint}"


def _check_expansion(text: str, path: Path) -> None:
    """Count the values from the parser's events, so that nothing is built before it is known to be small."""
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    total = 0
    event: Any
    for event in yaml.parse(text, _Loader):
        problem = None
        if isinstance(event, yaml.AliasEvent):
            total += sizes.get(event.anchor, 0)
            if any(anchor == event.anchor for anchor, _ in opened):
                problem = f"*{event.anchor} stands inside the value that it names"
        elif isinstance(event, yaml.ScalarEvent):
            size = 1 + len(event.value) // 100
            total += size
            if event.anchor:
                sizes[event.anchor] = size
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            if anchor:
                sizes[anchor] = total - before
        if total > MAX_VALUES:
            problem = f"a config may hold {MAX_VALUES:,} values at most, with its aliases expanded"
        elif len(opened) > MAX_DEPTH:
            problem = f"a config may be nested {MAX_DEPTH} deep at most"
        if problem:
            raise UserError(f"{path}, line {event.start_mark.line + 1}: {problem}.")
