"""Reads a list whose columns are declared, with the `csv` module and without a guess."""

import csv
import itertools
import logging
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

from trainer.config.data import Column, ListData
from trainer.data.readers.list_lines import (
    LABEL_HEADING,
    PATH_HEADING,
    Record,
    cells,
    numbered_lines,
    raw_lines,
)
from trainer.data.splits import SIDES
from trainer.runtime.errors import UserError, first_line, suggest

log = logging.getLogger(__name__)

DELIMITERS = ",\t;| "
SAMPLED_LINES = 20


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())


class Table:
    """An undeclared delimiter is the one that gives the header its names, or else the paths their files."""

    def __init__(self, path: Path, key: str, config: ListData, exists: Callable[[str], bool]) -> None:
        self.path, self.key, self.config, self.exists = path, key, config, exists
        columns = config.columns
        # Only the list that is divided needs its groups.
        self._group = columns.group if key == "train_list" else None
        given = (columns.path, *columns.labels, self._group, columns.split)
        self._names = [_plain(column) for column in given if isinstance(column, str)]
        self._has_header = config.header or any(isinstance(column, str) for column in columns.given)
        self.header: list[str] = []
        sample = list(itertools.islice(numbered_lines(path, key, config.encoding), SAMPLED_LINES))
        sample = [(number, line) for number, line in sample if not _declares_the_delimiter(line)]
        if not sample:
            raise UserError(f"data.{key}: {path} is empty.")
        self._first_line = sample[0][0]
        self.between = self._by_names(sample) if self._names else self._by_files(sample)
        self._rows = self._read_rows()
        if self._has_header:
            self.header = [_plain(name) for name in next(self._rows, (0, [""]))[1]]
            self.header[0] = self.header[0] if self.header[0] in self._names else self.header[0].lstrip("# ")
        self._path = self._place("path", columns.path, 0)
        self._labels = [self._place("label", column, 1) for column in columns.labels or [None]]
        self._further = [
            None if column is None else self._place(use, column, 0)
            for use, column in (("group", self._group), ("split", columns.split))
        ]
        self._used = [self._path, *self._labels, *(place for place in self._further if place is not None)]
        if len(set(self._used)) < len(self._used):
            raise UserError(
                f"data.columns: one column of {path} would have two uses. Give both path and label."
            )
        self.column_names = (
            [self.header[place] for place in self._labels] if self.header and self._labels[1:] else []
        )

    def _candidates(self) -> str:
        return self.config.between or DELIMITERS

    def _by_names(self, sample: list[tuple[int, str]]) -> str:
        for (number, line), between in itertools.product(sample, self._candidates()):
            names = {_plain(name) for name in (*cells(line, between), *cells(line.lstrip("# "), between)[:1])}
            if names >= set(self._names):
                self._first_line = number
                self._require_no_record([each for each in sample if each[0] < number], between)
                return between
        between = max(self._candidates().replace(" ", "") or " ", key=sample[0][1].count)
        found = [_plain(name) for name in cells(sample[0][1], between)]
        missing = next((name for name in self._names if name not in found), self._names[0])
        raise UserError(
            f"data.columns: {self.path} has no column {missing!r}.{suggest(missing, found, cutoff=0.5)} "
            f"Its first line has {', '.join(map(repr, found[:20]))}."
        )

    def _require_no_record(self, above: list[tuple[int, str]], between: str) -> None:
        for number, line in above:
            if any(map(self.exists, filter(None, cells(line, between)))):
                raise UserError(f"{self.path}, line {number}: this record stands above the header.")
            log.info(f"{self.path}, line {number} is taken as a heading: {line[:80]!r}")

    def _by_files(self, sample: list[tuple[int, str]]) -> str:
        place = int(self.config.columns.path or 0)
        needed = max(
            1, *map(int, filter(lambda each: isinstance(each, int), self.config.columns.given)), place
        )

        def fit(between: str) -> tuple[int, int]:
            rows = [row for _, line in sample if len(row := cells(line, between)) > needed]
            return sum(self.exists(row[place]) for row in rows), len(rows)

        return max(self._candidates(), key=fit)

    def _place(self, use: str, column: Column | None, default: int) -> int:
        if isinstance(column, int) or not self.header:
            place = default if column is None else int(column)
            if self.header and place >= len(self.header):
                raise UserError(
                    f"data.columns.{use}: {self.path} has columns 0 to {len(self.header) - 1}, not {place}."
                )
            return place
        usual = PATH_HEADING if use == "path" else LABEL_HEADING
        places = [
            place
            for place, name in enumerate(self.header)
            if (usual.fullmatch(name) if column is None else name == _plain(column))
        ]
        if len(places) != 1:
            problem = (
                "say which it is"
                if column is None
                else f"{len(places)} columns have that name. Give its number"
            )
            raise UserError(
                f"data.columns.{use}: {problem}. {self.path} has {', '.join(map(repr, self.header[:20]))}."
            )
        return places[0]

    def _read_rows(self) -> Iterator[tuple[int, list[str]]]:
        lines = itertools.islice(
            raw_lines(self.path, self.key, self.config.encoding), self._first_line - 1, None
        )
        if self.between == " ":  # Spaces line columns up, so they are no cells at the end of a line.
            lines = (line.rstrip() + "\n" for line in lines)  # type: ignore[assignment]
        reader, number = (
            csv.reader(lines, delimiter=self.between, skipinitialspace=True, strict=True),
            self._first_line,
        )
        try:
            for row in reader:
                if any(cell.strip() for cell in row):
                    yield number, [cell.strip() for cell in row]
                number = self._first_line + reader.line_num
        except csv.Error as error:
            raise UserError(
                f"{self.path}, line {number}: its quotes do not pair up ({first_line(error)})."
            ) from None

    def records(self) -> Iterator[tuple[int, Record | ValueError]]:
        width = len(self.header)
        for number, row in self._rows:
            width = width or len(row)
            if self.header and row[1:] == self.header[1:] and not self.exists(row[self._path]):
                continue  # Two files were joined.
            try:
                yield number, self._record(row, width)
            except ValueError as error:
                yield number, error

    def _record(self, row: list[str], width: int) -> Record:
        if len(row) < width or any(row[width:]):
            raise ValueError(f"it has {len(row)} cells, where the first line has {width}")
        if max(self._used) >= width:
            raise ValueError(f"it has no column {max(self._used)}, with {self.between!r} between the cells")
        inner = (
            part
            for cell in row
            if "\n" in cell
            for line in cell.split("\n")[1:]
            for part in line.split(self.between)
        )
        if any(self.exists(part.strip()) for part in inner):
            raise ValueError("a quote that is not closed on this line takes in the records after it")
        group, side = ("" if place is None else row[place] for place in self._further)
        if self._further[1] is not None and side.lower() not in SIDES:
            raise ValueError(f"its split is {side[:80]!r}, not train, val or test")
        if not row[self._path] or not (self.config.multilabel or row[self._labels[0]]):
            raise ValueError(f"its {'label' if row[self._path] else 'path'} is blank")
        labels = [row[place] for place in self._labels]
        return Record(row[self._path].replace("\\", "/"), labels, group, SIDES.get(side.lower(), "train"))


def _declares_the_delimiter(line: str) -> bool:
    """Excel's way, as in `sep=;`."""
    return line.strip('"')[:4] == "sep=" and len(line.strip('"')) <= 5
