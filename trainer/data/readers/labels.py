"""What the text of a label means: a class's index, or its name."""

import re
import unicodedata
from collections.abc import Mapping

from trainer.data.readers.list_lines import DoubtError, unquoted
from trainer.runtime.errors import suggest

MAX_CLASSES = 1_000_000
_NUMBER = re.compile(r"[+-]?\d+(\.\d*([eE][+-]\d+)?)?")


def as_number(text: str) -> int | None:
    """pandas writes 3.0 when a column has gaps, and numpy writes 3.000e+00."""
    text = unquoted(text).strip()
    return int(float(text)) if _NUMBER.fullmatch(text) and float(text).is_integer() else None


def as_name(text: str) -> str:
    return unicodedata.normalize("NFC", unquoted(text).strip())


def is_one_name(text: str) -> bool:
    """Unquoted, `3 train` or `cat,train` is more likely two columns than a class."""
    if unquoted(text) != text:
        return bool(as_name(text)) and not re.fullmatch(r"[\d.,; ]*[.,; ][\d.,; ]*", as_name(text))
    return not re.search(r"^[+-]?[\d.]+(\s|$)|[;|\t]|,(?! [^\W\d])", text) or as_number(text) is not None


def as_value(name: str) -> str | None:
    """One spelling for each number, since 7, 007 and 7.0 are one class."""
    return repr(float(name)) if _NUMBER.fullmatch(name) else None


def meaning(
    text: str,
    classes: int,
    by_name: Mapping[str, list[int]] | None,
    first: int | None,
    explain: bool,
    declared: bool,
) -> int:
    """`first` is the number of the first class, or None if a number is a name."""
    number = None if first is None else as_number(text)
    if number is not None and first is not None:
        if not 0 <= number - first < MAX_CLASSES:
            raise ValueError(
                f"label {number} is out of range: labels count from {first}, and stay below {MAX_CLASSES:,}"
            )
        if number - first >= classes:
            raise ValueError(
                f"label {number} is out of range for {classes} classes ({first} to {first + classes - 1})"
            )
        return number - first
    name, known = as_name(text), by_name or {}
    indices = known.get(name) or known.get(f"={as_value(name)}", [])
    if len(indices) == 1:
        return indices[0]
    shown = repr(name[:80])
    if indices:
        raise ValueError(
            f"label {shown} is the name of classes {indices[0]} and {indices[1]}. Write the number"
        )
    if not declared and re.fullmatch(r"[01]([,; ]+[01])+", name):
        raise ValueError(f"label {shown} is not a whole number; for several labels, set data.multilabel=true")
    if not declared and not is_one_name(text):
        raise DoubtError(f"label {shown} is not one whole number or name")
    if by_name is None:
        raise ValueError(
            f"label {shown} is not a whole number, as the others are. To mix both, set data.class_names"
        )
    way_out = suggest(name, (each for each in by_name if each[:1] != "=")) if explain else ""
    raise ValueError(f"label {shown} is not one of the classes.{way_out}".rstrip("."))
