"""What the text of a label means: a class's index, or its name."""

import re
import unicodedata
from collections.abc import Iterable

from trainer.data.readers.list_text import DoubtError, unquoted
from trainer.runtime.errors import suggest

MAX_CLASSES = 1_000_000
_NUMBER = re.compile(r"[+-]?\d+(\.\d*([eE][+-]\d+)?)?")


def as_number(text: str) -> int | None:
    """A whole number, also as pandas writes it (3.0) or as numpy does (3.000e+00)."""
    text = unquoted(text).strip()
    return int(float(text)) if _NUMBER.fullmatch(text) and float(text).is_integer() else None


def as_name(text: str) -> str:
    return unicodedata.normalize("NFC", unquoted(text).strip())


def is_number(name: str) -> bool:
    return _NUMBER.fullmatch(name) is not None


def is_one_name(text: str) -> bool:
    """Unquoted, `3 train` or `cat,train` is more likely two columns than a class."""
    if unquoted(text) != text:
        return bool(as_name(text)) and not re.fullmatch(r"[\d.,; ]*[.,; ][\d.,; ]*", as_name(text))
    return not re.search(r"^[+-]?[\d.]+(\s|$)|[;|\t]|,(?! [^\W\d])", text) or as_number(text) is not None


class _UnknownClassError(ValueError):
    """Finding the nearest name is slow, so that waits until the message is shown."""

    def __init__(self, name: str, known: Iterable[str]) -> None:
        self.name, self.known = name, known

    def __str__(self) -> str:
        return f"label {self.name[:80]!r} is not one of the classes.{suggest(self.name, self.known)}"


class Classes:
    """The classes in order. Unless they are `named`, their names are only their numbers."""

    def __init__(self, names: list[str], named: bool = True) -> None:
        self.names, self.named = names, named
        self.by_name: dict[str, list[int]] = {}
        self._by_value: dict[float, list[int]] = {}  # so that the label 7 finds the class 007 or 7.0
        for index, name in enumerate(names if named else ()):
            self.by_name.setdefault(unicodedata.normalize("NFC", name), []).append(index)
            if is_number(name):
                self._by_value.setdefault(float(name), []).append(index)

    def index_of_number(self, number: int, first: int) -> int:
        """`first` is the number of the first class."""
        if not 0 <= number - first < len(self.names):
            numbers = f"{first} to {first + len(self.names) - 1}"
            limit = f". Labels stay below {MAX_CLASSES:,}" if number >= MAX_CLASSES else ""
            raise ValueError(
                f"label {number} is out of range for {len(self.names)} classes ({numbers}){limit}"
            )
        return number - first

    def index_of_name(self, text: str, declared: bool, may_be_targets: bool) -> int:
        """`declared` says that the label is a cell of a table, and so cannot be several columns.

        `may_be_targets` says that the list's other labels have no digits but 0 and 1.
        """
        name = as_name(text)
        indices = self.by_name.get(name) or (self._by_value.get(float(name), []) if is_number(name) else [])
        if len(indices) == 1:
            return indices[0]
        label = f"label {name[:80]!r}"
        if indices:
            raise ValueError(
                f"{label} is the name of classes {indices[0]} and {indices[1]}. Write the number"
            )
        if may_be_targets and not declared and re.fullmatch(r"[01]([,; ]+[01])+", name):
            raise ValueError(f"{label} is not a whole number; for several labels, set data.multilabel=true")
        if not declared and not is_one_name(text):
            raise DoubtError(f"{label} is not one whole number or name")
        if not self.named:
            raise ValueError(
                f"{label} is not a whole number, as the others are. To mix both, set data.class_names"
            )
        raise _UnknownClassError(name, self.by_name)
