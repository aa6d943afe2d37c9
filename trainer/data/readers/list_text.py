"""The text of a list, a table or a file of class names: its lines, cells, quotes and headings."""

import contextlib
import csv
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

from trainer.runtime.errors import UserError
from trainer.runtime.text_files import not_text, open_text

MAX_LINE = 1_000_000  # characters
SAMPLED_LINES = 20  # from which a file's layout is worked out
MARKS = ",\t;|"
DELIMITERS = MARKS + " "
SEPARATORS = DELIMITERS + "\u00a0\u3000"  # with the no-break space and the wide space of East Asian text

PATH_HEADING = re.compile(r"(image|img|file)?[ _-]?(file[ _-]?)?(path|name|file)s?|(image|img)s?", re.I)
LABEL_HEADING = re.compile(r"(label|class|category|target|tag)(e?s)?([ _-]?(name|id|idx|index)s?)?", re.I)
QUOTED = re.compile(r'"((?:[^"]|"")*)"|' + r"'([^']*)'")

_NAME_THE_ENCODING = (
    "Or name its encoding: data.encoding=cp1252 for Western Windows, data.encoding=gbk for Chinese."
)


class Record(NamedTuple):
    path: str
    labels: list[str]  # the cell of each label column
    group: str | None = None  # None if the list has no such column
    side: str = "train"


class DoubtError(ValueError):
    """A line could be read in more than one way, which `data.columns` would settle."""


class MendableError(ValueError):
    """What is wrong with a line, and a sentence that ends in the keys which mend every such line."""

    def __init__(self, problem: str, advice: str) -> None:
        super().__init__(problem)
        self.advice = advice


@dataclass
class ListFile:
    path: Path
    key: str  # the key below `data` that names the file
    encoding: str | None

    def raw_lines(self) -> Iterator[str]:
        with self._opened() as file:
            for number, line in enumerate(iter(functools.partial(file.readline, MAX_LINE + 2), ""), 1):
                yield self._checked(number, line.lstrip("\ufeff") if number == 1 else line)

    def text(self) -> str:
        """The whole text, however long the lines are."""
        with self._opened() as file:
            return file.read().lstrip("\ufeff")

    @contextlib.contextmanager
    def _opened(self) -> Iterator[IO[str]]:
        if not self.path.is_file():
            raise UserError(f"data.{self.key}: there is no file {self.path}.")
        try:
            with open_text(self.path, self.encoding) as file:
                yield file
        except UnicodeError:
            if self.encoding:
                raise UserError(f"data.encoding: {self.path} is not {self.encoding} text.") from None
            raise UserError(f"{not_text(self.path)} {_NAME_THE_ENCODING}") from None
        except OSError as error:
            raise UserError(f"data.{self.key}: cannot read {self.path} ({error.strerror}).") from None

    def _checked(self, number: int, line: str) -> str:
        if len(line) > MAX_LINE + 1:
            raise UserError(f"{self.path}, line {number}: a line may have {MAX_LINE:,} characters at most.")
        if "\0" in line:
            raise UnicodeError
        # Neither character can be seen, so a label with one would become a second class of the same name.
        if "\x1a" in line or "\ufeff" in line:
            stray = "a Ctrl-Z" if "\x1a" in line else "a byte-order mark, as where two files were joined"
            raise UserError(f"{self.path}, line {number}: this line has {stray}. Remove that character.")
        return line

    def lines(self) -> Iterator[tuple[int, str]]:
        """The number and the stripped text of each line that is not blank."""
        return ((number, text) for number, line in enumerate(self.raw_lines(), 1) if (text := line.strip()))


def cells(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:
        return []


def guess_delimiter(lines: Sequence[str], among: str, *scores: Callable[[list[str]], int]) -> str:
    """The delimiter whose rows of cells have the highest total score. Each further score breaks ties."""

    def totals(delimiter: str) -> list[int]:
        rows = [cells(line, delimiter) for line in lines]
        return [sum(map(score, rows)) for score in scores]

    return max(among, key=totals)


def quoted(text: str) -> str:
    """A label is kept in quotes where it is sure to be one cell, so that its spaces raise no doubt."""
    return '"' + text.replace('"', '""') + '"'


def unquoted(text: str) -> str:
    found = QUOTED.fullmatch(text)
    if not found:
        return text
    return found[2] if found[1] is None else found[1].replace('""', '"')
