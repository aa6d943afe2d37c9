"""The labels of a multi-label list: a number for each class, or tags."""

import math
import re

import numpy as np

from trainer.data.readers.list_text import SEPARATORS, DoubtError, MendableError
from trainer.runtime import shell

_BETWEEN_TARGETS = re.compile(rf"[{SEPARATORS}\"'\[\]]+")
_WORDS = {"": 0.0, "false": 0.0, "true": 1.0}


def in_one_cell(text: str) -> list[float]:
    """The numbers in a text such as `0,1,0`."""
    try:
        targets = [float(part) for part in _BETWEEN_TARGETS.split(text) if part]
    except ValueError:
        targets = []
    if not targets or math.isnan(sum(targets)) or min(targets) < 0 or max(targets) > 1:
        raise DoubtError(f"expected a 0 or 1 for each class, such as 0,1,0, but got {text[:80]!r}")
    if ";" in text and "," in text:
        raise DoubtError(f"{text[:80]!r} may have decimal commas. Write a fraction as 0.5")
    if re.search(r"(^|[,;|])\s*[,;|]", text.strip("\"'[] ").rstrip(",;| ")):
        raise DoubtError("a cell is blank. Write 0 there")
    return targets


def _cell_value(cell: str) -> float:
    """A blank is 0, and other text is NaN. In a cell of its own, a comma can only be a decimal one."""
    try:
        return _WORDS[cell.lower()] if cell.lower() in _WORDS else float(cell.replace(",", "."))
    except ValueError:
        return math.nan


def is_target(cell: str) -> bool:
    return 0 <= _cell_value(cell) <= 1


def in_columns(cells: list[str]) -> list[float]:
    targets = list(map(_cell_value, cells))
    for cell, target in zip(cells, targets, strict=True):
        if not 0 <= target <= 1:
            raise ValueError(
                f"expected a number from 0 to 1 for each class, but got {cell[:80]!r}. "
                "data.label_map can give it one"
            )
    return targets


def as_rows(texts: list[str]) -> np.ndarray | None:
    """The cells of a label column as rows of equally many numbers, or None if the cells hold tags."""
    try:
        rows = [in_one_cell(text) for text in texts]
    except ValueError:
        return None
    return np.array(rows, dtype=np.float32) if len(set(map(len, rows))) == 1 else None


def tags_in(text: str, separator: str | None) -> list[str]:
    if text[:1] + text[-1:] == "[]":  # a list, as Python or JSON writes it
        return [tag for part in text[1:-1].split(separator or ",") if (tag := part.strip(" \"'"))]
    if separator is None and (mark := re.search("[,;|]", text)):
        override = shell.quote(f"data.tag_separator={mark[0]}")
        raise MendableError("its tags are not separated by spaces", f"To divide them there, add: {override}")
    return [tag for part in text.split(separator) if (tag := part.strip())]
