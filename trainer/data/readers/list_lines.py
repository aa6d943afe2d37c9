"""Splits the lines of a list file into paths and labels, however the file was saved."""

import csv
import itertools
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from trainer.data.images import EXTENSIONS
from trainer.runtime.errors import UserError
from trainer.runtime.text_files import not_text, open_text

log = logging.getLogger(__name__)

MAX_LINE = 1_000_000  # characters
SEPARATORS = ",;|\t \u00a0\u3000"
_MOST_HEADING_LINES = 20

_UP_TO_EXTENSION = re.compile(rf"(?i).*(?:{'|'.join(map(re.escape, EXTENSIONS))})(?=[{SEPARATORS}]|$)")
_GAP = re.compile(f"[{SEPARATORS}]+")
_QUOTED = re.compile(r'"((?:[^"]|"")*)"|' + r"'([^']*)'")
_PATH_HEADING = re.compile(r"(?i)(image|img|file)?[ _-]?(file[ _-]?)?(path|name|file)s?|(image|img)s?")
LABEL_HEADING = re.compile(r"(?i)(label|class|category|target|tag)(e?s)?([ _-]?(name|id|idx|index)s?)?")


def numbered_lines(path: Path, key: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank."""
    if not path.is_file():
        raise UserError(f"data.{key}: there is no file {path}.")
    try:
        with open_text(path) as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 2), ""), 1):
                if len(line) > MAX_LINE + 1:
                    raise UserError(
                        f"{path}, line {number}: a line may have {MAX_LINE:,} characters at most."
                    )
                if "\0" in line:
                    raise UnicodeError
                # Joined files have a byte-order mark in the middle, and DOS tools end one with Ctrl-Z.
                if text := line.strip("\ufeff\x1a").strip():
                    yield number, text
    except UnicodeError:
        raise UserError(not_text(path)) from None
    except OSError as error:
        raise UserError(f"data.{key}: cannot read {path} ({error.strerror}).") from None


def unquoted(text: str) -> str:
    found = _QUOTED.fullmatch(text)
    if not found:
        return text
    return found[2] if found[1] is None else found[1].replace('""', '"')


class ListLines:
    """The records of one list file. `exists` says whether a path names a file, which settles most doubts."""

    def __init__(
        self, path: Path, key: str, delimiter: str | None, multilabel: bool, exists: Callable[[str], bool]
    ) -> None:
        self.delimiter, self.multilabel, self.exists = delimiter, multilabel, exists
        self._padding = SEPARATORS + (delimiter if delimiter and len(delimiter) == 1 else "")
        self._known_labels = {""}  # so that a list of names does not ask the disk about every line
        self._columns: tuple[str, int, int] | None = None
        self.column_names: list[str] = []  # from a multi-label list's header
        lines = (entry for entry in numbered_lines(path, key) if entry[1].strip(self._padding + '"'))
        start = list(itertools.islice(lines, _MOST_HEADING_LINES + 1))
        # If no record is found, each line is reported for what is wrong with it.
        first = next((index for index, (_, line) in enumerate(start) if self._may_be_record(line)), 0)
        self._headings = {line for _, line in start[:first]}
        for number, line in start[:first]:
            log.info(f"{path}, line {number} is taken as a heading: {line[:80]!r}")
        if first:
            self._read_header(start[first - 1][1])
        self._lines = itertools.chain(start[first:], lines)

    def __iter__(self) -> Iterator[tuple[int, str]]:
        for number, line in self._lines:
            if line not in self._headings and not (line[0] == "#" and not self._names_a_file(line)):
                yield number, line

    def split(self, line: str) -> tuple[str, str]:
        """The path, and the label with its quotes. Raises ValueError if the line has not both."""
        if self._columns:
            between, *wanted = self._columns
            row = cells(line, between)
            path, label = (row[index] if index < len(row) else "" for index in wanted)
            label = label and '"' + label.replace('"', '""') + '"'
        else:
            path, label = self._split_freely(line.rstrip(self._padding))
        if not path or not label:
            between = repr(self.delimiter) if self.delimiter else "a space, tab, comma or semicolon"
            raise ValueError(f"expected a path and a label with {between} between them")
        return path.replace("\\", "/"), label

    def _split_freely(self, line: str) -> tuple[str, str]:
        if line[0] in "\"'" and (quoted := _QUOTED.match(line)):
            rest = line[quoted.end() :]
            if not rest and quoted[0][1:-1].strip(self._padding):
                # A spreadsheet that held the whole line in one cell.
                return self._split_bare(unquoted(line).strip(self._padding))
            if rest and (rest[0] in self._padding or rest.startswith(self.delimiter or "\0")):
                return unquoted(quoted[0]).strip(), rest.removeprefix(self.delimiter or "").lstrip(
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
        if _UP_TO_EXTENSION.match(line.replace('"', " ").replace("'", " ")):
            return True
        first, *rest = re.split(f"[{re.escape(self._padding)}]+", line.strip(self._padding))
        return bool(rest) and all(map(str.isdecimal, rest)) and not _PATH_HEADING.fullmatch(first)

    def _read_header(self, header: str) -> None:
        """A header can put the path and the label among other columns, or name a column for each class."""
        between = self.delimiter or max(",;\t|", key=header.count)
        if len(between) != 1 or between not in header:
            return
        names = cells(header.lstrip("# ").rstrip(self._padding), between)
        paths, labels = (
            [index for index, name in enumerate(names) if heading.fullmatch(name)]
            for heading in (_PATH_HEADING, LABEL_HEADING)
        )
        if len(paths) == len(labels) == 1 and (len(names) > 2 or labels < paths):
            self._columns = between, paths[0], labels[0]
        elif self.multilabel and len(names) > 2:
            self.column_names = names[1:]


def cells(line: str, between: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=between, skipinitialspace=True))]
    except csv.Error:
        return []
