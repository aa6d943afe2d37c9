"""The labels of a list's rows, from the text of their cells to numbers."""

import itertools
import re
from array import array
from collections.abc import Callable, Collection, Mapping

import numpy as np

from trainer.config.data import ListData
from trainer.data.readers import json_rows, targets
from trainer.data.readers.label_map import LabelMap
from trainer.data.readers.labels import Classes, as_name, as_number
from trainer.data.readers.list_text import DoubtError, MendableError, quoted, unquoted

Report = Callable[[int, ValueError], None]  # takes a row, and what is wrong with it


class LabelCells:
    """A row has a label, tags, or a number for each class. A list may be long, so rows are kept in arrays."""

    def __init__(
        self, config: ListData, label_map: LabelMap, column_names: list[str], report: Report
    ) -> None:
        self.config, self.label_map, self.column_names, self._report = config, label_map, column_names, report
        self._declared = config.is_table
        self.texts: dict[str, int] = {}  # the id of each distinct label or tag
        self.width: int | None = None  # the numbers in a multi-label row
        self._text_ids = array("q")
        self._targets = array("f")
        self._tags: list[list[str]] | None = None  # of each distinct cell
        self._dropped_cells: set[int] = set()

    def add(self, cells: list[str]) -> bool:
        """Adds a row, unless `data.label_map` drops it at once. A ValueError says what is wrong with it."""
        if not self.config.multilabel or (self._declared and len(cells) == 1):
            text = quoted(cells[0]) if self._declared else cells[0]
            self._text_ids.append(self.texts.setdefault(text, len(self.texts)))
            return True
        if self._declared:
            mapped = [new for cell in cells if (new := self.label_map(cell)) is not None]
            if len(mapped) < len(cells):
                return False
        row = targets.in_columns(mapped) if self._declared else targets.in_one_cell(cells[0])
        self.width = self.width or len(row)
        if len(row) != self.width:
            raise DoubtError(f"there are {len(row)} labels for {self.width} classes")
        self._targets.extend(row)
        return True

    @property
    def has_tags(self) -> bool:
        return self._tags is not None

    @property
    def values(self) -> np.ndarray:
        """Each row's numbers, or the id of its cell."""
        return np.asarray(self._targets).reshape(-1, self.width) if self.width else np.asarray(self._text_ids)

    def interpret(self, has_a_tag_a_row: bool, classes: Collection[str]) -> np.ndarray:
        """Reads the cells of all rows, and applies `data.label_map`. Returns whether each row is kept.

        `has_a_tag_a_row` says that the table is laid out for one tag in each plain cell. A cell that is
        one of the `classes`, which another list or a run has given, is one tag in any table.
        """
        cells = list(map(unquoted, self.texts))
        if self.config.multilabel and cells:
            rows = targets.as_rows(cells) if self.config.tag_separator is None else None
            if rows is not None and rows.shape[1] > 1:
                self.width, self.texts = rows.shape[1], {}
                self._targets = array("f", rows[np.asarray(self._text_ids)].tobytes())
            else:
                self._read_tags(cells, has_a_tag_a_row, {*classes, *self.label_map.given} - {""})
        elif cells:
            self._read_labels()
        if self.width:
            return self._map_columns()
        return ~np.isin(self._text_ids, list(self._dropped_cells))

    def _read_labels(self) -> None:
        texts, errors = dict[str, int](), dict[int, ValueError]()
        new_ids = np.full(len(self.texts), -1)
        for text, text_id in self.texts.items():
            try:
                if (label := self._label_in(text)) is not None:
                    new_ids[text_id] = texts.setdefault(label, len(texts))
            except ValueError as error:
                errors[text_id] = error.with_traceback(None)
        self._report_rows(errors)
        if texts != self.texts:
            self.texts, self._dropped_cells = texts, {-1}
            self._text_ids = array("q", new_ids[np.asarray(self._text_ids)].astype(np.int64).tobytes())

    def _label_in(self, text: str) -> str | None:
        """The one label of a cell, in quotes where it is sure to be whole, or None if its row is dropped."""
        name = as_name(text)
        if self.config.reader_version > 1 and (labels := json_rows.labels_in(name)) is not None:
            if not self._declared:
                raise DoubtError(f"label {name[:80]!r} is JSON")
            if len(labels) > 1:
                raise MendableError(
                    f"it has the labels {labels[:5]}", "To take them as tags, add: data.multilabel=true"
                )
            name = labels[0] if labels else ""
            text = quoted(name)
        new = self.label_map(name)
        if new == "" and (self._declared or name):
            raise MendableError(
                "its label is blank", f"To drop such rows, add: {self.label_map.override_with({'': None})}"
            )
        if new is None or new == name:
            return None if new is None else text
        return new if as_number(new) is not None and not self._declared else quoted(new)

    def _read_tags(self, cells: list[str], has_a_tag_a_row: bool, whole: set[str]) -> None:
        """The tags replace the cells in `texts`. The cells in `whole` are known to be one tag."""
        is_checked, known = self.config.reader_version > 1, set(cells)
        has_choices = is_checked and any(cell.startswith(("{", "[{")) for cell in cells)
        self._tags, errors = [[] for _ in cells], dict[int, ValueError]()
        for text_id, cell in enumerate(cells):
            is_whole = (has_choices or has_a_tag_a_row) and not _lists_other_cells(cell, known)
            try:
                tags = self._tags_in(cell, is_whole or as_name(quoted(cell)) in whole)
            except ValueError as error:
                errors = errors or {
                    text_id: error
                }  # One key mends every line, so one cell is enough to show.
                continue
            mapped = [self.label_map(as_name(quoted(tag))) for tag in tags or [""]]
            if None in mapped:
                self._dropped_cells.add(text_id)
            else:
                self._tags[text_id] = [quoted(tag) for tag in mapped if tag]
        self._report_rows(errors)
        self._number_the_tags()

    def _tags_in(self, cell: str, is_whole: bool) -> list[str]:
        may_be_json = self.config.reader_version > 1 and cell.startswith(("{", "[{", '["'))
        if may_be_json and (labels := json_rows.labels_in(cell)) is not None:
            return labels
        if is_whole and self.config.tag_separator is None and not cell.startswith("["):
            return [cell]
        return targets.tags_in(cell, self.config.tag_separator)

    def _number_the_tags(self) -> None:
        tags = self._tags or []
        in_use = (tags[text_id] for text_id in dict.fromkeys(self._text_ids))
        self.texts = {tag: index for index, tag in enumerate(dict.fromkeys(itertools.chain(*in_use)))}

    def _map_columns(self) -> np.ndarray:
        """Renames or merges the columns of the classes. A column that is dropped takes its images with it."""
        values = self.values
        names = list(map(self.label_map, self.column_names))
        if names == self.column_names or len(names) != self.width:
            return np.ones(len(values), bool)
        self.column_names = [name for name in dict.fromkeys(names) if name]
        merged = np.zeros((len(values), max(1, len(self.column_names))), np.float32)
        for place, new in enumerate(self.column_names):
            merged[:, place] = values[:, [name == new for name in names]].max(1)
        self.width, self._targets = merged.shape[1], array("f", merged.tobytes())
        return values[:, [name is None for name in names]].sum(1) == 0

    def join_tags(self, firsts: np.ndarray) -> None:
        """`firsts` has, for each row, the first row of its image, which gets the tags of them all."""
        assert self._tags is not None
        joined: dict[int, list[str]] = {}
        for row in np.flatnonzero(firsts != np.arange(len(firsts))).tolist():
            first = int(firsts[row])
            joined.setdefault(first, list(self._tags[self._text_ids[first]])).extend(
                self._tags[self._text_ids[row]]
            )
        for first, tags in joined.items():
            self._text_ids[first] = len(self._tags)
            self._tags.append(tags)

    def keep(self, rows: np.ndarray) -> None:
        """Keeps only these rows, and the labels that they have."""
        if self.width:
            self._targets = array("f", self.values[rows].tobytes())
        elif self._tags is not None:
            self._text_ids = array("q", self.values[rows].tobytes())
            self._number_the_tags()
        else:
            texts, (ids, places) = list(self.texts), np.unique(self.values[rows], return_inverse=True)
            self.texts = {texts[old]: new for new, old in enumerate(ids.tolist())}
            self._text_ids = array("q", places.astype(np.int64).tobytes())

    def counts(self) -> dict[str, int]:
        """How many rows have each label. A tag counts once."""
        if self._tags is not None or not self.texts:
            return dict.fromkeys(self.texts, 1)
        return dict(zip(self.texts, np.bincount(self._text_ids).tolist(), strict=True))

    def as_numbers(self, classes: Classes, numbers_are_indices: bool) -> np.ndarray:
        """Each row's class, or its number for each class. A label that is no class is reported."""
        if self.config.multilabel and self._tags is None:
            if self.width not in (None, len(classes.names)):
                self._report(0, DoubtError(f"there are {self.width} labels for {len(classes.names)} classes"))
            return np.asarray(self._targets).reshape(-1, self.width or 1)
        indices = np.zeros(len(self.texts), np.int64)
        errors: dict[int, ValueError] = {}
        may_be_targets = not any(set(text) & set("23456789") for text in self.texts)
        for text, text_id in self.texts.items():
            try:
                if numbers_are_indices and (number := as_number(text)) is not None:
                    indices[text_id] = classes.index_of_number(number, self.config.first_label)
                else:
                    indices[text_id] = classes.index_of_name(text, self._declared, may_be_targets)
            except ValueError as error:
                errors[text_id] = error.with_traceback(None)
        if self._tags is None:
            self._report_rows(errors)
            return indices[np.asarray(self._text_ids)]
        rows = np.zeros((len(self._text_ids), len(classes.names)), np.float32)
        for row, cell in enumerate(self._text_ids):
            ids = [self.texts[tag] for tag in self._tags[cell]]
            rows[row, indices[ids]] = 1
            if wrong := [errors[each] for each in ids if each in errors]:
                self._report(row, wrong[0])
        return rows

    def _report_rows(self, errors: Mapping[int, ValueError]) -> None:
        """`errors` says what is wrong with each distinct cell that cannot be read."""
        for row in map(int, np.flatnonzero(np.isin(self._text_ids, list(errors)))):
            self._report(row, errors[self._text_ids[row]])


def _lists_other_cells(cell: str, cells: set[str]) -> bool:
    """`sea lion` is one tag unless both words are tags too, but `crack;rust` is two if either is."""
    parts = [part.strip() for part in re.split("[,;|]", cell)]
    return not cells.isdisjoint(parts) if len(parts) > 1 else cells.issuperset(cell.split())
