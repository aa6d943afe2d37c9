"""Reads a list whose columns are declared in `data.columns`, as CSV or as JSON."""

import collections
import csv
import itertools
import logging
import re
import unicodedata
from collections.abc import Callable, Iterator

from trainer.config.data import Column, ListData
from trainer.data.readers import json_rows, list_text
from trainer.data.readers.groups import DITTO
from trainer.data.readers.label_map import LabelMap, plain_value
from trainer.data.readers.list_text import (
    LABEL_HEADING,
    PATH_HEADING,
    MendableError,
    Record,
    cells,
    guess_delimiter,
)
from trainer.data.splits import SIDES
from trainer.runtime.errors import UserError, first_few, first_line, suggest

log = logging.getLogger(__name__)

_EXCELS_DELIMITER_LINE = re.compile(r'"*sep=.?"*')


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())


def _places_of(name: str, header: list[str]) -> list[int]:
    """The columns of that name. Its case counts only where that tells columns apart."""
    alike = [at for at, each in enumerate(header) if _plain(each).casefold() == _plain(name).casefold()]
    return [at for at in alike if _plain(header[at]) == _plain(name)] or alike


class Table:
    """The records of one table. `exists` says whether a path names an image."""

    names_every_column = False

    def __init__(self, file: list_text.ListFile, config: ListData, exists: Callable[[str], bool]) -> None:
        self.file, self.config, self.exists = file, config, exists
        columns = config.columns
        # A validation or test list may lack the column of groups.
        group = columns.group if file.key == "train_list" else None
        given = (columns.path, *columns.labels, group, columns.split_column, *config.wanted)
        self._names = [_plain(column) for column in given if isinstance(column, str)]
        self._candidates, self.between = config.between or list_text.DELIMITERS, ","
        is_json = config.reader_version > 1 and json_rows.is_json(file)
        self.rows = json_rows.rows_of(file) if is_json else self._rows_of_text()
        self.header: list[str] = []
        if config.header or config.names_a_column or is_json:
            self.header = list(map(_plain, next(self.rows, (0, [""]))[1]))
            if self.header[0] not in self._names:
                self.header[0] = self.header[0].lstrip("# ")
        self._width = len(self.header)
        self._path = self._place("path", columns.path)
        self._labels = [self._place("label", column) for column in columns.labels or [None]]
        self._group = None if group is None else self._place("group", group)
        self._split = None if columns.split_column is None else self._place("split", columns.split_column)
        self._used = [at for at in (self._path, *self._labels, self._group, self._split) if at is not None]
        if len(set(self._used)) < len(self._used):
            raise UserError(
                f"data.columns: one column of {file.path} would have two uses. Give both path and label."
            )
        if group is None and columns.group is not None:
            named = isinstance(columns.group, str) and _places_of(columns.group, self.header)
            place = self._place("group", columns.group) if named else columns.group
            self._group = place if isinstance(place, int) and place not in self._used else None
        names_classes = self.header and len(self._labels) > 1
        self.column_names = [self.header[place] for place in self._labels] if names_classes else []
        self._wanted = {
            self._place("where", column): {_for_matching(value): value for value in values}
            for column, values in config.wanted.items()
        }
        self._last = max([*self._used, *self._wanted])
        self._seen: dict[int, dict[str, str]] = {place: {} for place in self._wanted}  # cells, for matching
        self._allows_blanks = config.multilabel or "" in (config.label_map or ())
        self._group_above = ""

    def _rows_of_text(self) -> Iterator[tuple[int, list[str]]]:
        start = itertools.islice(self.file.lines(), list_text.SAMPLED_LINES)
        sample = {number: line for number, line in start if not _EXCELS_DELIMITER_LINE.fullmatch(line)}
        if not sample:
            raise UserError(f"data.{self.file.key}: {self.file.path} is empty.")
        first, self.between = self._find_header(sample) if self._names else self._find_paths(sample)
        return self._read_rows(first)

    def _find_header(self, sample: dict[int, str]) -> tuple[int, str]:
        """The number of the first line that has the declared names, and the delimiter that gives them."""
        for number, line in sample.items():
            forms = [line, line.lstrip("# ")]  # numpy writes a header as a comment.
            between = guess_delimiter(forms, self._candidates, self._has_the_names)
            if any(self._has_the_names(cells(form, between)) for form in forms):
                self._skip_titles({above: text for above, text in sample.items() if above < number}, between)
                return number, between
        line = sample[min(sample)]
        between = guess_delimiter([line], self.config.between or list_text.MARKS, len)
        found = list(map(_plain, cells(line, between)))
        missing = next(name for name in self._names if not _places_of(name, found))
        raise self._no_column(missing, found)

    def _no_column(self, missing: str, found: list[str]) -> UserError:
        key = "where" if missing in self.config.wanted else "columns"
        return UserError(
            f"data.{key}: {self.file.path} has no column {missing!r}.{suggest(missing, found, cutoff=0.5)} "
            f"Its first line has {', '.join(map(repr, found[:20]))}."
        )

    def _has_the_names(self, row: list[str]) -> bool:
        return all(_places_of(name, row) for name in self._names)

    def _skip_titles(self, titles: dict[int, str], between: str) -> None:
        for number, line in titles.items():
            if any(map(self.exists, filter(None, cells(line, between)))):
                raise UserError(f"{self.file.path}, line {number}: this record stands above the header.")
            log.info(f"{self.file.path}, line {number} is taken as a heading: {line[:80]!r}")

    def _find_paths(self, sample: dict[int, str]) -> tuple[int, str]:
        """The number of the first line, and the delimiter with which most paths name a file."""
        path = int(self.config.columns.path or 0)
        last = max([1, *(column for column in self.config.columns.given if isinstance(column, int))])

        def names_a_file(row: list[str]) -> bool:
            return len(row) > last and self.exists(row[path])

        lines = list(sample.values())
        return min(sample), guess_delimiter(
            lines, self._candidates, names_a_file, lambda row: len(row) > last
        )

    def _place(self, use: str, column: Column | None) -> int:
        """A column's number. A path or label that is not declared goes by its usual name or place."""
        key, path = "data.where" if use == "where" else f"data.columns.{use}", self.file.path
        if isinstance(column, int):
            if self.header and column >= len(self.header):
                raise UserError(f"{key}: {path} has columns 0 to {len(self.header) - 1}, not {column}.")
            return column
        if not self.header:
            return 0 if use == "path" else 1
        if column is None:
            usual = PATH_HEADING if use == "path" else LABEL_HEADING
            places = [place for place, name in enumerate(self.header) if usual.fullmatch(name)]
            problem = "say which it is"
        else:
            places = _places_of(column, self.header)
            problem = f"{len(places)} columns have that name. Give its number"
            if not places:
                raise self._no_column(column, self.header)
        if len(places) != 1:
            raise UserError(f"{key}: {problem}. {path} has {', '.join(map(repr, self.header[:20]))}.")
        return places[0]

    def _read_rows(self, first: int) -> Iterator[tuple[int, list[str]]]:
        """The line number and the cells of each row that is not blank, from line `first` on."""
        lines: Iterator[str] = itertools.islice(self.file.raw_lines(), first - 1, None)
        if self.between == " ":  # Spaces line columns up, so those at the end of a line are no cells.
            lines = (line.rstrip() + "\n" for line in lines)
        reader = csv.reader(lines, delimiter=self.between, skipinitialspace=True, strict=True)
        number = first
        try:
            for row in reader:
                if any(stripped := list(map(str.strip, row))):
                    yield number, stripped
                number = first + reader.line_num
        except csv.Error as error:
            problem = f"its quotes do not pair up ({first_line(error)})"
            raise UserError(f"{self.file.path}, line {number}: {problem}.") from None

    def split_column(self) -> Column | None:
        """The unused column that puts most rows in a split, and some in another split than train."""
        sides: dict[int, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        count = 0
        for count, (_, row) in enumerate(self.rows, start=1):
            for place, cell in enumerate(row):
                if cell.lower() in SIDES and place not in self._used:
                    sides[place][SIDES[cell.lower()]] += 1
            if count == list_text.SAMPLED_LINES and not sides:
                return None
        places = [at for at, own in sides.items() if own.total() > count / 2 and 0 < own["train"] < count]
        names = dict(enumerate(self.header))
        found = [names[at] if names.get(at) and self.header.count(names[at]) == 1 else at for at in places]
        if len(found) > 1:
            raise UserError(
                f"data.columns.split: the columns {found} of {self.file.path} each name splits. "
                "Say which one to follow, or set it to false."
            )
        return found[0] if found else None

    def further_columns(self, width: int) -> dict[int, str]:
        """The name of each column but the path and the labels. Its number stands in for an unclear one."""
        names = {at: name for at, name in enumerate(self.header) if name and self.header.count(name) == 1}
        own = (self._path, *self._labels)
        return {at: names.get(at, str(at)) for at in range(self._width or width) if at not in own}

    def record(self, row: list[str]) -> Record | None:
        """The record in a row of `rows`, or None if `data.where` leaves it out.

        A ValueError says what is wrong with the row.
        """
        width = self._width = self._width or len(row)
        if len(row) < width or any(row[width:]):
            raise ValueError(f"it has {len(row)} cells, where the first line has {width}")
        if self._last >= width:
            raise ValueError(f"it has no column {self._last}, with {self.between!r} between the cells")
        inner_lines = [line for cell in row if "\n" in cell for line in cell.split("\n")[1:]]
        if any(self.exists(part.strip()) for line in inner_lines for part in line.split(self.between)):
            raise ValueError("a quote that is not closed on this line takes in the records after it")
        group = row[self._group] if self._group is not None and self._group < width else None
        if group is not None and self.config.blank_groups == "above":
            group = self._group_above = self._group_above if group in ("", *DITTO) else group
        if self._wanted and not self._is_wanted(row, group):
            return None
        side = "train" if self._split is None else row[self._split]
        if side.lower() not in SIDES:
            raise ValueError(
                f"its split is {side[:80]!r}, not train, val or test. "
                "data.where chooses rows, and data.columns.split=false ignores the column"
            )
        path, labels = row[self._path], [row[place] for place in self._labels]
        if not path:
            raise ValueError("its path is blank")
        if not (labels[0] or self._allows_blanks):
            override = LabelMap(self.config.label_map).override_with({"": None})
            raise MendableError("its label is blank", f"To drop such rows, add: {override}")
        return Record(path.replace("\\", "/"), labels, group, SIDES[side.lower()])

    def _is_wanted(self, row: list[str], group: str | None) -> bool:
        is_wanted = True
        for place, values in self._wanted.items():
            cell, seen = group or "" if place == self._group else row[place], self._seen[place]
            if cell not in seen:
                seen[cell] = _for_matching(cell)
            is_wanted &= seen[cell] in values
        return is_wanted

    def absent_values(self) -> list[str]:
        """Once all rows are read: a sentence for each column that lacks a value of `data.where`."""
        sentences = []
        for place, values in self._wanted.items():
            seen = self._seen[place]
            if absent := [values[each] for each in values.keys() - seen.values()]:
                column = self.header[place] if self.header else place
                sentences.append(
                    f"No row has {first_few(sorted(map(repr, absent)))} in column {column!r}, "
                    f"which has {first_few(list(map(repr, seen)))}."
                )
        return sentences


def _for_matching(value: str) -> str:
    return plain_value(value).casefold().rstrip(".")
