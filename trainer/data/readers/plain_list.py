"""Splits the lines of a plain list into paths and labels. A table with declared columns is in table.py."""

import itertools
import logging
import re
from collections.abc import Callable, Collection, Iterator

from trainer.config.data import ListData
from trainer.data.images import EXTENSIONS, has_image_extension
from trainer.data.readers import list_text
from trainer.data.readers.labels import as_name
from trainer.data.readers.list_text import (
    LABEL_HEADING,
    MARKS,
    PATH_HEADING,
    SEPARATORS,
    DoubtError,
    Record,
    cells,
    quoted,
    unquoted,
)
from trainer.data.splits import SIDES

log = logging.getLogger(__name__)

_UP_TO_EXTENSION = re.compile(rf"(?i).*(?:{'|'.join(map(re.escape, EXTENSIONS))})(?=[{SEPARATORS}]|$)")
_GAP = re.compile(f"[{SEPARATORS}]+")
_WORD = f"[^{SEPARATORS}]+"
_ANY_FILE_AND_LABEL = re.compile(rf"{_WORD}\.[A-Za-z]\w{{1,4}}{_GAP.pattern}({_WORD}|[\d.{SEPARATORS}]+)")
_TARGET = re.compile(r"[01]([.,]\d*)?|")


class PlainList:
    """The records of one list. `exists` says whether a path names an image, which settles most doubts."""

    def __init__(self, file: list_text.ListFile, config: ListData, exists: Callable[[str], bool]) -> None:
        self.delimiter = config.between or ""
        self.multilabel = config.multilabel
        self.exists = exists
        self.column_names: list[str] = []  # the classes that the header of a multi-label list names
        self.names_every_column = False  # whether that header is sure to name nothing else
        self._padding = SEPARATORS + (self.delimiter if len(self.delimiter) == 1 else "")
        self._known_labels = {""}  # so that a list of names does not ask the disk about every line
        self._columns: tuple[str, int, int] | None = None  # the header's delimiter, path and label
        self._between_two_columns = ""  # the delimiter of a header that has only a path and a label
        self._columns_after_path = 0  # in a header with only spaces between its columns
        self._header_doubt = ""

        lines = (entry for entry in file.lines() if entry[1].strip(self._padding + '"'))
        start = list(itertools.islice(lines, list_text.SAMPLED_LINES + 1))
        # If no record is found, each line is reported for what is wrong with it.
        first = next((index for index, (_, line) in enumerate(start) if self._may_be_record(line)), 0)
        self._headings = dict(start[:first])
        self._first_record = start[first][1] if start else ""
        for number, line in self._headings.items():
            log.info(f"{file.path}, line {number} is taken as a heading: {line[:80]!r}")
        if self._headings:
            self._read_header(list(self._headings.values()))
        self.rows = (
            (number, line)
            for number, line in itertools.chain(start[first:], lines)
            if line[0] != "#" or self._names_a_file(line)
        )

    def record(self, line: str) -> Record:
        """The record on a line of `rows`. A ValueError says what is wrong with the line."""
        path, label = self._split(line)
        if self._header_doubt:
            raise DoubtError(self._header_doubt)
        between = self._between_two_columns
        if self.multilabel and not self._columns:
            _require_whole_row(line, label)
        elif between and between in line and between not in label:
            label = quoted(unquoted(label))
        return Record(path, [label])

    def paths_in_headings(self, labels: Collection[str]) -> Iterator[tuple[int, str]]:
        """A heading that ends in one of `labels` is a record whose file is missing. Yields line and path."""
        for number, heading in self._headings.items():
            try:
                path, label = self._split(heading)
            except ValueError:
                continue
            has_label = as_name(label) in map(as_name, labels) and not LABEL_HEADING.fullmatch(as_name(label))
            if has_label and heading[0] != "#" and " " not in path and not PATH_HEADING.fullmatch(path):
                yield number, path

    def may_be_two_columns(self, labels: list[str]) -> bool:
        """Whether the list's distinct labels all look like a class and a further column."""
        words = [re.split(r"[,\s]+", label) for label in labels]
        fewest = min(map(len, words), default=0)
        if fewest < 2 or any(unquoted(label) != label for label in labels):
            return False
        follows_a_comma = self._first_record.rpartition(labels[0])[0].rstrip().endswith(",")
        return (
            all(each[-1].lower() in SIDES for each in words)
            or 2 <= self._columns_after_path <= fewest
            or (follows_a_comma and all("," in label for label in labels))
        )

    def _split(self, line: str) -> tuple[str, str]:
        """The path, and the label with its quotes. Raises ValueError if either is missing."""
        if self._columns:
            between, *places = self._columns
            row = cells(line, between)
            path, label = (row[place] if place < len(row) else "" for place in places)
            label = quoted(label) if label else ""
        else:
            path, label = self._split_quoted(line.rstrip(self._padding))
        if not path or not label:
            between = repr(self.delimiter) if self.delimiter else "a space, tab, comma or semicolon"
            raise ValueError(f"expected a path and a label with {between} between them")
        return path.replace("\\", "/"), label

    def _split_quoted(self, line: str) -> tuple[str, str]:
        if line[0] in "\"'" and (found := list_text.QUOTED.match(line)):
            rest = line[found.end() :]
            if not rest and found[0][1:-1].strip(self._padding):
                # A spreadsheet held the whole line in one cell.
                return self._split_bare(unquoted(line).strip(self._padding))
            if rest and (rest[0] in self._padding or (self.delimiter and rest.startswith(self.delimiter))):
                return unquoted(found[0]).strip(), rest.removeprefix(self.delimiter).lstrip(self._padding)
        return self._split_bare(line)

    def _split_bare(self, line: str) -> tuple[str, str]:
        if self.delimiter and (self.delimiter not in SEPARATORS or self.delimiter not in line):
            return self._split_at_end(line)
        if self.multilabel:
            return self._split_before_targets(line)
        if not (found := _UP_TO_EXTENSION.match(line)):
            return self._split_at_end(line)
        path, label = found[0], line[found.end() :].lstrip(self._padding)
        if label.isdecimal() or label in self._known_labels:
            return path, label
        if self.exists(path):
            self._known_labels.add(label)
            return path, label
        # What follows an extension may still be part of the path, as in `a.jpg (copy) 3`.
        at_end = self._split_at_end(line)
        return at_end if self.exists(at_end[0]) else (path, label)

    def _split_at_end(self, line: str) -> tuple[str, str]:
        """The label is last, so a path may hold spaces or the delimiter."""
        between = self.delimiter or ("\t" if "\t" in line else max(SEPARATORS, key=line.rfind))
        path, _, label = line.rpartition(between)
        return path.rstrip(self._padding), label.strip()

    def _split_before_targets(self, line: str) -> tuple[str, str]:
        """The targets are the numbers at the end, unless the path that exists ends in a number too."""
        start = len(line.rstrip(f"0123456789.e-[]\"'{SEPARATORS}"))
        gaps = itertools.islice(_GAP.finditer(line, start), 4)
        splits = [(line[: gap.start()], line[gap.end() :]) for gap in gaps] or [self._split_at_end(line)]
        if len(splits) == 1 or has_image_extension(splits[0][0]):
            return splits[0]
        return next((each for each in splits if self.exists(each[0])), splits[0])

    def _names_a_file(self, line: str) -> bool:
        try:
            return self.exists(self._split(line)[0])
        except ValueError:
            return False

    def _may_be_record(self, line: str) -> bool:
        """A heading names no image. A line such as `img7 3` is a record, even if its file is missing."""
        if self._names_a_file(line):
            return True
        if line.startswith("#"):
            return False
        bare = line.replace('"', " ").replace("'", " ")
        if _UP_TO_EXTENSION.match(bare) or _ANY_FILE_AND_LABEL.fullmatch(bare.strip(self._padding)):
            return True
        first, *rest = re.split(f"[{re.escape(self._padding)}]+", line.strip(self._padding))
        return bool(rest) and all(map(str.isdecimal, rest)) and not PATH_HEADING.fullmatch(first)

    def _read_header(self, headings: list[str]) -> None:
        """The last heading can put the path and the label among other columns, or name each class."""
        header = headings[-1].lstrip("# ").rstrip(self._padding)
        between = self.delimiter or list_text.guess_delimiter([header], MARKS, len)
        has_columns = len(between) == 1 and between in header
        if self.multilabel:
            self.column_names = _classes_after_the_path(header)
        if not has_columns or between == " ":
            self._columns_after_path = _columns_after_the_path(header)
        if not has_columns:
            return
        names, row = cells(header, between), cells(self._first_record, between)
        paths = [place for place, name in enumerate(names) if PATH_HEADING.fullmatch(name)]
        labels = [place for place, name in enumerate(names) if LABEL_HEADING.fullmatch(name)]
        # Where each class has a column, one of the classes may be called "label".
        others = [cell for place, cell in enumerate(row[: len(names)]) if names[place] and [place] != paths]
        all_targets = self.multilabel and len(others) > 1 and all(map(_TARGET.fullmatch, others))
        if len(paths) == len(labels) == 1 and (len(names) > 2 or labels < paths) and not all_targets:
            self._columns = between, paths[0], labels[0]
            self.column_names = []
        elif self.multilabel and len(names) > 2:
            self.column_names = self.column_names or names[1:]
            self.names_every_column = paths == [0]
            above = cells(headings[-2].rstrip(self._padding), between) if headings[1:] else []
            if len(above) == len(names) and PATH_HEADING.fullmatch(above[0]) and not paths:
                self._header_doubt = f"two lines could name the classes. Remove one, such as {header[:80]!r}"
        elif 2 < len(names) <= len(row) and paths:
            self._header_doubt = (
                f"the header has {len(names)} columns, and it is not clear which is the label"
            )
        elif len(names) == 2 and paths == [0] and labels == [1]:
            self._between_two_columns = between


def _columns_after_the_path(header: str) -> int:
    """In `file name class id`, two words name the path's column, and the other two name one more column."""
    words = header.split()
    for count in (3, 2, 1):
        if PATH_HEADING.fullmatch(" ".join(words[:count])):
            return 1 if LABEL_HEADING.fullmatch(" ".join(words[count:])) else len(words[count:])
    return 0


def _classes_after_the_path(header: str) -> list[str]:
    """The classes in a header that is not plain CSV, such as `path<TAB>cat,dog` or `path cat dog`."""
    marks = set(header) & set(MARKS)
    if '"' in header or (len(marks) == 1 and re.match(f"[^{MARKS} ]+[{MARKS}]", header)):
        return []
    first, *rest = re.split(f"[{MARKS}]+" if marks else " +", header)
    if not PATH_HEADING.fullmatch(first.strip()):
        first, *rest = first.split(" ", 1) + rest
    if len(rest) < 2 or PATH_HEADING.fullmatch(f"{first} {rest[0]}"):
        return []
    return [name.strip() for name in rest] if PATH_HEADING.fullmatch(first.strip()) else []


def _require_whole_row(line: str, targets: str) -> None:
    """Closing up a blank cell, or splitting at a decimal comma, would shift the classes."""
    if mark := next((mark for mark in ",;|\t" if mark in targets), None):
        before = line[: line.rfind(targets)].rstrip("\"' ")
        if re.search(rf"[{mark}]\s*(\"\"\s*)?[{mark}]", before[-3:] + targets):
            raise DoubtError("a cell is blank. Write 0 there")
    if re.search(r"\d,\d", targets) and re.search(r"\d\"?(\s+|\s*[;|]\s*)\"?\d", targets):
        raise DoubtError(f"{targets[:80]!r} may have decimal commas. Write a fraction as 0.5")
