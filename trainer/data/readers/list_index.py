"""One list file in compact form, and what is wrong with its lines."""

import bisect
import collections
import contextlib
import itertools
import os
import sys
import unicodedata
from array import array
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainer.config.data import ListData
from trainer.data import identity
from trainer.data.content import NO_MARK, mark
from trainer.data.readers import targets
from trainer.data.readers.labels import Classes, as_number
from trainer.data.readers.list_text import DoubtError, ListFile, quoted, unquoted
from trainer.data.readers.plain_list import PlainList
from trainer.data.readers.table import Table
from trainer.data.readers.table_advice import keys_to_add
from trainer.data.sources import FileImages, PathBlock
from trainer.runtime.errors import LISTED_PROBLEMS, UserError, listing

_WORTH_LISTING = 32  # files of one folder, from which listing the folder is quicker than asking for each
_SIDES = ("train", "val", "test")


class ListIndex:
    """A row for each record of a split's list. Labels are kept as text until `labelled` is called."""

    def __init__(self, config: ListData, split: str) -> None:
        self.config = config
        self.file = ListFile(Path(config.lists[split]), f"{split}_list", config.encoding)
        own_root = config.val_root if split == "val" else None
        self._root, self._root_key = (own_root, "val_root") if own_root else (config.root, "root")
        self.declared = bool(config.columns.given)
        self.texts: dict[str, int] = {}  # the id of each distinct label or tag
        self.width: int | None = None  # the numbers in a multi-label row
        self._tags: list[list[str]] | None = None  # of each distinct cell
        # A list may have millions of rows, so what each row has is kept in arrays.
        self._paths = PathBlock()
        self._line_numbers = array("q")
        self._text_ids = array("q")
        self._targets = array("f")
        self._identities = array("q")
        self._groups = array("Q")  # the mark of each row's group
        self._sides = array("b")
        self._first_problems: list[tuple[int, ValueError]] = []
        self._problem_count = 0
        self._doubtful = False

        reader = (Table if self.declared else PlainList)(self.file, config, self._exists)
        self.column_names, self.names_every_column = reader.column_names, reader.names_every_column
        self._read(reader)
        if not self._line_numbers and not self._problem_count:
            raise UserError(f"data.{self.file.key}: {self.file.path} is empty.")
        if config.multilabel and self.texts:
            self._read_tags()
        elif isinstance(reader, PlainList):
            self._note_doubts(reader)

    def _read(self, reader: Any) -> None:
        hashes, folders = array("q"), collections.Counter[str]()
        root = os.path.normpath(self._root) + os.sep
        for number, row in reader.rows:
            try:
                record = reader.record(row)
                self._add_label(record.labels)
            except ValueError as error:
                self._note(number, error)
                continue
            path = record.path + self.config.suffix
            if (path[0] == "/" and not path.startswith(root)) or not path.isascii():
                spellings = _spellings(path)
                path = next(filter(self._is_file, spellings), path) if len(spellings) > 1 else path
            self._paths.append(path)
            self._line_numbers.append(number)
            self._identities.append(_identity(root, path))
            hashes.append(hash(path))
            folders[path[: path.rfind("/") + 1]] += 1
            if self.declared:
                self._groups.append(mark(f"group {record.group}") if record.group else NO_MARK)
                self._sides.append(_SIDES.index(record.side))
        # On a network drive, asking for each of a million files would take many minutes.
        listed = np.fromiter(itertools.chain(map(hash, self._files_in(folders)), [sys.maxsize]), np.int64)
        listed.sort()
        for row in map(int, np.flatnonzero(listed[listed.searchsorted(hashes)] != hashes)):
            if not self._is_file(self._paths[row]):
                self._note_missing(self._line_numbers[row], self._paths[row])

    def _files_in(self, folders: Mapping[str, int]) -> Iterator[str]:
        for folder, count in folders.items():
            if count >= _WORTH_LISTING:
                with contextlib.suppress(OSError), os.scandir(Path(self._root, folder)) as entries:
                    yield from (folder + entry.name for entry in entries if entry.is_file())

    def _is_file(self, path: str) -> bool:
        return os.path.isfile(os.path.join(self._root, path))  # noqa: PTH113, PTH118

    def _is_file_in_any_spelling(self, path: str) -> bool:
        return any(map(self._is_file, _spellings(path.replace("\\", "/"))))

    def _exists(self, path: str) -> bool:
        return self._is_file_in_any_spelling(path + self.config.suffix)

    def _add_label(self, cells: list[str]) -> None:
        if not self.config.multilabel or (self.declared and len(cells) == 1):
            text = quoted(cells[0]) if self.declared else cells[0]
            self._text_ids.append(self.texts.setdefault(text, len(self.texts)))
            return
        row = targets.in_columns(cells) if self.declared else targets.in_one_cell(cells[0])
        self.width = self.width or len(row)
        if len(row) != self.width:
            raise DoubtError(f"there are {len(row)} labels for {self.width} classes")
        self._targets.extend(row)

    def _read_tags(self) -> None:
        """A single declared column holds rows of numbers, or else tags, which then replace `texts`."""
        cells, self.texts = list(map(unquoted, self.texts)), {}
        rows = targets.as_rows(cells) if self.config.tag_separator is None else None
        if rows is not None and rows.shape[1] > 1:
            self.width = rows.shape[1]
            self._targets = array("f", rows[np.asarray(self._text_ids)].tobytes())
            return
        self._tags = [[] for _ in cells]
        for text_id, cell in enumerate(cells):
            try:
                self._tags[text_id] = list(map(quoted, targets.tags_in(cell, self.config.tag_separator)))
            except ValueError as error:
                if not self._problem_count:  # One key mends every line, so one line is enough to show.
                    self._note(self._line_numbers[self._text_ids.index(text_id)], error)
        self.texts = {tag: index for index, tag in enumerate(dict.fromkeys(itertools.chain(*self._tags)))}

    def _note_doubts(self, reader: PlainList) -> None:
        labels = list(self.texts)
        for number, path in reader.paths_in_headings(labels):
            self._note_missing(number, path)
        if reader.may_be_two_columns(labels):
            self._note(self._line_numbers[0], DoubtError(f"label {labels[0][:80]!r} may be two columns"))

    def _note_missing(self, number: int, path: str) -> None:
        self._note(number, ValueError(f"there is no file {path[:300]!r} under data.{self._root_key}"))

    def _note(self, number: int, error: ValueError) -> None:
        bisect.insort(self._first_problems, (number, error), key=lambda problem: problem[0])
        del self._first_problems[LISTED_PROBLEMS:]
        self._problem_count += 1
        self._doubtful |= isinstance(error, DoubtError)

    def problems(self) -> str:
        """A line for each of the first problems, or an empty string."""
        lines = [f"{self.file.path}, line {number}: {error}" for number, error in self._first_problems]
        sentences = [line if line.endswith((".", "?")) else f"{line}." for line in lines]
        return listing(sentences, self._problem_count)

    def advice(self) -> str:
        return keys_to_add(self.file, self.config, self._is_file_in_any_spelling, self._doubtful)

    @property
    def identities(self) -> np.ndarray:
        """A number for each row. Rows of any list that name one file have the same number."""
        return np.asarray(self._identities)

    @property
    def sides(self) -> dict[str, np.ndarray]:
        """The rows that the split column gives to each side. Without that column, all are for training."""
        codes = np.asarray(self._sides) if self.declared else np.zeros(len(self._line_numbers))
        return {side: rows for code, side in enumerate(_SIDES) if len(rows := np.flatnonzero(codes == code))}

    def counts(self) -> dict[str, int]:
        """How many rows have each label. A tag counts once."""
        if self._tags is not None or not self.texts:
            return dict.fromkeys(self.texts, 1)
        return dict(zip(self.texts, np.bincount(self._text_ids).tolist(), strict=True))

    def labelled(self, classes: Classes, numbers_are_indices: bool) -> FileImages:
        """The images with their labels. A label that is no class is added to `problems`."""
        if self.config.multilabel and self._tags is None:
            if self.width not in (None, len(classes.names)):
                problem = f"there are {self.width} labels for {len(classes.names)} classes"
                self._note(self._line_numbers[0], DoubtError(problem))
            labels = np.asarray(self._targets).reshape(-1, self.width or 1)
        else:
            labels = self._meanings(classes, numbers_are_indices)[np.asarray(self._text_ids)]
        images = FileImages(self._root, self._paths, torch.from_numpy(labels), self.config.channels)
        if self.config.columns.group is not None and len(self._groups) == len(images):
            identity.declare_groups(images, np.asarray(self._groups))
        return images

    def _meanings(self, classes: Classes, numbers_are_indices: bool) -> np.ndarray:
        """For each distinct cell, a class's index, or for tags a row with a 1 for each of them."""
        indices = np.zeros(len(self.texts), np.int64)
        errors: dict[int, ValueError] = {}
        for text, text_id in self.texts.items():
            try:
                if numbers_are_indices and (number := as_number(text)) is not None:
                    indices[text_id] = classes.index_of_number(number, self.config.first_label)
                else:
                    indices[text_id] = classes.index_of_name(text, self.declared)
            except ValueError as error:
                errors[text_id] = error.with_traceback(None)
        if self._tags is None:
            self._note_rows(errors)
            return indices
        rows = np.zeros((len(self._tags), len(classes.names)), np.float32)
        cell_errors = {}
        for cell, tags in enumerate(self._tags):
            ids = [self.texts[tag] for tag in tags]
            rows[cell, indices[ids]] = 1
            if wrong := [errors[each] for each in ids if each in errors]:
                cell_errors[cell] = wrong[0]
        self._note_rows(cell_errors)
        return rows

    def _note_rows(self, errors: Mapping[int, ValueError]) -> None:
        """`errors` says what is wrong with each distinct cell that cannot be read."""
        for row in map(int, np.flatnonzero(np.isin(self._text_ids, list(errors)))):
            self._note(self._line_numbers[row], errors[self._text_ids[row]])


def _identity(root: str, path: str) -> int:
    """A hash that is the same for each way of writing a file's path. pathlib would be too slow here."""
    whole = path if path[0] == "/" or path[1:3] == ":/" else root + path
    whole = os.path.normpath(whole) if "./" in whole or "//" in whole else whole
    return hash(os.path.normcase(whole))


def _spellings(path: str) -> dict[str, None]:
    """macOS and other systems encode accents differently. Some tools start a relative path with /."""
    forms = [path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path)]
    return dict.fromkeys([*forms, *(form.lstrip("/") for form in forms)])
