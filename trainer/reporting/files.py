"""Writes result files so that a reader never meets half of one."""

import contextlib
import csv
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from trainer.errors import UserError, first_line

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?(e[+-]?\d+)?")
_NUMBER_OR_DATE = re.compile(r"[\s.,$+-]*\d[\d\s.,:/%eE+-]*")
_PLAIN_NUMBER = re.compile(r"0|[1-9]\d{0,10}")


@contextlib.contextmanager
def replacing(path: Path, previous: Path | None = None) -> Iterator[Path]:
    """Yields a scratch path, which replaces `path` if the block succeeds. The old file becomes `previous`."""
    scratch = path.with_name(f".partial-{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        if previous and path.exists():
            previous.unlink(missing_ok=True)
            try:
                os.link(path, previous)  # so that there is no moment without `path`
            except OSError:
                path.replace(previous)
        scratch.replace(path)
        _sync_folder(path.parent)
    except OSError as error:
        raise cannot_write(path, error) from None
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()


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


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, in which NaN and inf are null."""
    return json.dumps(_finite(value), indent=indent) + "\n"


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as scratch:
        scratch.write_text(to_json(value, indent=2), encoding="utf-8")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with (
        replacing(path) as scratch,
        scratch.open("w", newline="", encoding="utf-8", errors="replace") as file,
    ):
        csv.writer(file).writerows([_cell(value) for value in row] for row in (header, *rows))


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    formula = isinstance(value, str) and _FORMULA.match(value) and not _NEGATIVE_NUMBER.fullmatch(value)
    return f"'{value}" if formula else _finite(value)


def as_text(name: str) -> str:
    """A name for a CSV cell. A spreadsheet would turn one such as 007, 1e5 or 3-4 into a number or a date."""
    return f"'{name}" if _NUMBER_OR_DATE.fullmatch(name) and not _PLAIN_NUMBER.fullmatch(name) else name
