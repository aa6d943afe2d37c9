"""Writes CSV files in which users' text stays text."""

import csv
import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from trainer.runtime.files import finite, replacing

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?(e[+-]?\d+)?")
_NUMBER_OR_DATE = re.compile(r"[\s.,$+-]*\d[\d\s.,:/%eE+-]*")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
_OTHER_VALUE = re.compile(
    r"(?i)\s*(true|false|#[a-z/0]+[!?]?|\([\d.,]+\)|\d[\d\s:]*([ap]m|\s[ap])"
    rf"|[\d\s.,/-]*{_MONTH}[\s.,/-]*\d[\d\s.,/-]*|[\d\s./-]+{_MONTH})\s*"
)
_PLAIN_NUMBER = re.compile(r"0|[1-9]\d{0,10}")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with (
        replacing(path) as scratch,
        scratch.open("w", newline="", encoding="utf-8", errors="replace") as file,
    ):
        csv.writer(file).writerows([_cell(value) for value in row] for row in itertools.chain([header], rows))


def _cell(value: Any) -> Any:
    """Text that starts like a formula gets an apostrophe, or a spreadsheet would run it."""
    formula = isinstance(value, str) and _FORMULA.match(value) and not _NEGATIVE_NUMBER.fullmatch(value)
    return f"'{value}" if formula else finite(value)


def as_text(name: str) -> str:
    """The name, with an apostrophe if a spreadsheet would change it, as it does 007, 1e5, Mar-1 or TRUE."""
    changes = _NUMBER_OR_DATE.fullmatch(name) or _OTHER_VALUE.fullmatch(name)
    return f"'{name}" if changes and not _PLAIN_NUMBER.fullmatch(name) else name
