"""Splits the lines of a plain list into paths and labels. A table with declared columns is in table.py."""

import csv
import itertools
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from trainer.data.images import EXTENSIONS
from trainer.runtime import shell
from trainer.runtime.errors import UserError
from trainer.runtime.literals import for_override
from trainer.runtime.text_files import not_text, open_text

log = logging.getLogger(__name__)

MAX_LINE = 1_000_000  # characters
SEPARATORS = ",;|\t \u00a0\u3000"
_MOST_HEADING_LINES = 20

_UP_TO_EXTENSION = re.compile(rf"(?i).*(?:{'|'.join(map(re.escape, EXTENSIONS))})(?=[{SEPARATORS}]|$)")
_GAP = re.compile(f"[{SEPARATORS}]+")
_FILE_NAME = re.compile(
    rf"[^{SEPARATORS}]+\.[A-Za-z]\w{{1,4}}[{SEPARATORS}]+([^{SEPARATORS}]+|[\d.{SEPARATORS}]+)"
)
_TARGET = re.compile(r"[01]([.,]\d*)?|")
_QUOTED = re.compile(r'"((?:[^"]|"")*)"|' + r"'([^']*)'")
PATH_HEADING = re.compile(r"(?i)(image|img|file)?[ _-]?(file[ _-]?)?(path|name|file)s?|(image|img)s?")
LABEL_HEADING = re.compile(r"(?i)(label|class|category|target|tag)(e?s)?([ _-]?(name|id|idx|index)s?)?")


class Record(NamedTuple):
    path: str
    labels: list[str]  # the cell of each label column
    group: str = ""
    side: str = "train"


class DoubtError(ValueError):
    """A line could be read in more than one way, which `data.columns` would settle."""


def raw_lines(path: Path, key: str, encoding: str | None) -> Iterator[str]:
    if not path.is_file():
        raise UserError(f"data.{key}: there is no file {path}.")
    try:
        with open_text(path, encoding) as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 2), ""), 1):
                if len(line) > MAX_LINE + 1:
                    raise UserError(
                        f"{path}, line {number}: a line may have {MAX_LINE:,} characters at most."
                    )
                if "\0" in line:
                    raise UnicodeError
                # Joined files have a byte-order mark in the middle, and DOS tools end one with Ctrl-Z.
                yield line.strip("\ufeff\x1a")
    except UnicodeError:
        if encoding:
            raise UserError(f"data.encoding: {path} is not {encoding} text.") from None
        way_out = (
            "Or name its encoding: data.encoding=cp1252 for Western Windows, data.encoding=gbk for Chinese."
        )
        raise UserError(f"{not_text(path)} {way_out}") from None
    except OSError as error:
        raise UserError(f"data.{key}: cannot read {path} ({error.strerror}).") from None


def numbered_lines(path: Path, key: str, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """The lines that are not blank."""
    numbered = enumerate(raw_lines(path, key, encoding), 1)
    return ((number, text) for number, line in numbered if (text := line.strip()))


def quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def unquoted(text: str) -> str:
    found = _QUOTED.fullmatch(text)
    if not found:
        return text
    return found[2] if found[1] is None else found[1].replace('""', '"')


class ListLines:
    """The records of one list file. `exists` says whether a path names a file, which settles most doubts."""

    def __init__(
        self,
        path: Path,
        key: str,
        delimiter: str | None,
        multilabel: bool,
        exists: Callable[[str], bool],
        encoding: str | None = None,
    ) -> None:
        self.delimiter, self.multilabel, self.exists = delimiter, multilabel, exists
        self._padding = SEPARATORS + (delimiter if delimiter and len(delimiter) == 1 else "")
        self._known_labels = {""}  # so that a list of names does not ask the disk about every line
        self._columns: tuple[str, int, int] | None = None
        self.column_names: list[str] = []  # from a multi-label list's header
        lines = (
            entry for entry in numbered_lines(path, key, encoding) if entry[1].strip(self._padding + '"')
        )
        start = list(itertools.islice(lines, _MOST_HEADING_LINES + 1))
        # If no record is found, each line is reported for what is wrong with it.
        first = next((index for index, (_, line) in enumerate(start) if self._may_be_record(line)), 0)
        self.headings = dict(start[:first])
        self._headings = set(self.headings.values())
        for number, line in start[:first]:
            log.info(f"{path}, line {number} is taken as a heading: {line[:80]!r}")
        self.doubt = ""  # why the headings make every line doubtful
        self._header_between, self.names_every_column = "", False
        self.words_after_path = 0  # in a header with only spaces between its columns
        self.first_record = start[first][1] if start else ""
        if first:
            self._read_header([line for _, line in start[:first]], start[first][1])
        self._lines = itertools.chain(start[first:], lines)

    def __iter__(self) -> Iterator[tuple[int, str]]:
        for number, line in self._lines:
            if line not in self._headings and not (line[0] == "#" and not self._names_a_file(line)):
                yield number, line

    def records(self) -> Iterator[tuple[int, Record | ValueError]]:
        for number, line in self:
            try:
                path, label = self.split(line)
                if self.doubt:
                    raise DoubtError(self.doubt)
                if self.multilabel and not self._columns:
                    _require_whole_row(line, label)
                elif (
                    self._header_between
                    and self._header_between not in label
                    and self._header_between in line
                ):
                    label = quoted(
                        unquoted(label)
                    )  # It is the second of two columns, whatever else it holds.
                yield number, Record(path, [label])
            except ValueError as error:
                yield number, error

    def split(self, line: str) -> tuple[str, str]:
        """The path, and the label with its quotes. Raises ValueError if the line has not both."""
        if self._columns:
            between, *wanted = self._columns
            row = cells(line, between)
            path, label = (row[index] if index < len(row) else "" for index in wanted)
            label = label and quoted(label)
        else:
            path, label = self._split_freely(line.rstrip(self._padding))
        if not path or not label:
            between = repr(self.delimiter) if self.delimiter else "a space, tab, comma or semicolon"
            raise ValueError(f"expected a path and a label with {between} between them")
        return path.replace("\\", "/"), label

    def _split_freely(self, line: str) -> tuple[str, str]:
        if line[0] in "\"'" and (found := _QUOTED.match(line)):
            rest = line[found.end() :]
            if not rest and found[0][1:-1].strip(self._padding):
                # A spreadsheet that held the whole line in one cell.
                return self._split_bare(unquoted(line).strip(self._padding))
            if rest and (rest[0] in self._padding or rest.startswith(self.delimiter or "\0")):
                return unquoted(found[0]).strip(), rest.removeprefix(self.delimiter or "").lstrip(
                    self._padding
                )
        return self._split_bare(line)

    def _split_bare(self, line: str) -> tuple[str, str]:
        if self.delimiter and (self.delimiter not in SEPARATORS or self.delimiter not in line):
            return self._split_at_end(line)
        if self.multilabel:
            return self._split_before_targets(line)
        if found := _UP_TO_EXTENSION.match(line):
            path, label = found[0], line[found.end() :].lstrip(self._padding)
            # What follows an extension may still be part of the path, as in `a.jpg (copy) 3`.
            if label.isdecimal() or label in self._known_labels:
                return path, label
            if self.exists(path.replace("\\", "/")):
                self._known_labels.add(label)
                return path, label
            at_end = self._split_at_end(line)
            return at_end if self.exists(at_end[0].replace("\\", "/")) else (path, label)
        return self._split_at_end(line)

    def _split_at_end(self, line: str) -> tuple[str, str]:
        """The label is last, so a path may hold spaces or the delimiter."""
        if self.delimiter:
            between = self.delimiter
        elif "\t" in line:
            between = "\t"
        else:
            between = max(SEPARATORS, key=line.rfind)
        path, _, label = line.rpartition(between)
        return path.rstrip(self._padding), label.strip()

    def _split_before_targets(self, line: str) -> tuple[str, str]:
        """The targets are the numbers at the end, unless the path that exists ends in a number too."""
        start = len(line.rstrip(f"0123456789.e-[]\"'{SEPARATORS}"))
        cuts = [found.span() for found in itertools.islice(_GAP.finditer(line, start), 4)]
        splits = [(line[:before], line[after:]) for before, after in cuts] or [self._split_at_end(line)]
        if len(splits) == 1 or splits[0][0].lower().endswith(EXTENSIONS):
            return splits[0]
        return next((each for each in splits if self.exists(each[0].replace("\\", "/"))), splits[0])

    def _names_a_file(self, line: str) -> bool:
        try:
            return self.exists(self.split(line)[0])
        except ValueError:
            return False

    def _may_be_record(self, line: str) -> bool:
        """A heading names no image. A line such as `img7 3` is a record, even if its file is missing."""
        if self._names_a_file(line):
            return True
        if line.startswith("#"):
            return False
        bare = line.replace('"', " ").replace("'", " ")
        if _UP_TO_EXTENSION.match(bare) or _FILE_NAME.fullmatch(bare.strip(self._padding)):
            return True
        first, *rest = re.split(f"[{re.escape(self._padding)}]+", line.strip(self._padding))
        return bool(rest) and all(map(str.isdecimal, rest)) and not PATH_HEADING.fullmatch(first)

    def _read_header(self, headings: list[str], record: str) -> None:
        """A header can put the path and the label among other columns, or name a column for each class."""
        header = headings[-1].lstrip("# ").rstrip(self._padding)
        between = self.delimiter or max(",;\t|", key=header.count)
        if self.multilabel:
            self.column_names = _classes_after_the_path(header)
        if len(between) != 1 or between not in header or between == " ":
            self.words_after_path = _words_after_the_path(header)
        if len(between) != 1 or between not in header:
            return
        names, row = cells(header, between), cells(record, between)
        paths, labels = (
            [index for index, name in enumerate(names) if heading.fullmatch(name)]
            for heading in (PATH_HEADING, LABEL_HEADING)
        )
        # One of several classes may be called label.
        others = [cell for place, cell in enumerate(row[: len(names)]) if names[place] and [place] != paths]
        all_targets = self.multilabel and len(others) > 1 and all(map(_TARGET.fullmatch, others))
        if len(paths) == len(labels) == 1 and (len(names) > 2 or labels < paths) and not all_targets:
            self._columns, self.column_names = (between, paths[0], labels[0]), []
            if sides := [name for name in names if name.lower() == "split"]:
                log.warning(
                    f"The column {sides[0]!r} is not used. To follow it, add "
                    + shell.quote(f"data.columns.split={for_override(sides[0])}")
                )
        elif self.multilabel and len(names) > 2:
            self.column_names = self.column_names or names[1:]
            self.names_every_column = paths == [0]
            above = cells(headings[-2].rstrip(self._padding), between) if headings[1:] else []
            if len(above) == len(names) and PATH_HEADING.fullmatch(above[0]) and not paths:
                self.doubt = f"two lines could name the classes. Remove one, such as {header[:80]!r}"
        elif 2 < len(names) <= len(row) and paths:
            self.doubt = f"the header has {len(names)} columns, and it is not clear which is the label"
        elif len(names) == 2 and paths == [0] and labels == [1]:
            self._header_between = between


def _words_after_the_path(header: str) -> int:
    """Of `file name class id`, the first two are the path's, and the rest names one column."""
    words = header.split()
    taken = next(
        (count for count in (3, 2, 1) if PATH_HEADING.fullmatch(" ".join(words[:count]))), len(words)
    )
    return 1 if LABEL_HEADING.fullmatch(" ".join(words[taken:])) else len(words[taken:])


def _classes_after_the_path(header: str) -> list[str]:
    """For a header that is laid out like its lines, as in `path<TAB>cat,dog` or `path cat dog`."""
    first, *rest = re.split(r"[,;|\t]+" if re.search(r"[,;|\t]", header) else " +", header)
    if not PATH_HEADING.fullmatch(first.strip()):
        first, *before = first.split(" ", 1)
        rest = before + rest
    plain = PATH_HEADING.fullmatch(first.strip()) and len(rest) > 1 and '"' not in header
    mixed = len(set(re.findall(r"[,;|\t]", header))) != 1 or not re.match(r"[^,;|\t ]+[,;|\t]", header)
    return (
        [name.strip() for name in rest]
        if plain and mixed and not PATH_HEADING.fullmatch(f"{first} {rest[0]}")
        else []
    )


def _require_whole_row(line: str, targets: str) -> None:
    """Closing up a blank cell, or splitting at a decimal comma, would shift the classes."""
    if marks := [mark for mark in ",;|\t" if mark in targets]:
        before = line[: line.rfind(targets)].rstrip("\"' ")
        if re.search(rf"[{marks[0]}]\s*(\"\"\s*)?[{marks[0]}]", before[-3:] + targets):
            raise DoubtError("a cell is blank. Write 0 there")
    if re.search(r"\d,\d", targets) and re.search(r"\d\"?(\s+|\s*[;|]\s*)\"?\d", targets):
        raise DoubtError(f"{targets[:80]!r} may have decimal commas. Write a fraction as 0.5")


def cells(line: str, between: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=between, skipinitialspace=True))]
    except csv.Error:
        return []
