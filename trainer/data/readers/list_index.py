"""One list file in compact form, and what is wrong with its lines."""

import bisect
import collections
import itertools
import logging
import os
import sys
from array import array
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainer.config.data import ListData
from trainer.data import identity
from trainer.data.readers import groups
from trainer.data.readers.exclusion import Exclusion
from trainer.data.readers.label_cells import LabelCells
from trainer.data.readers.label_map import LabelMap
from trainer.data.readers.labels import Classes
from trainer.data.readers.list_paths import ListRoot, identity_of
from trainer.data.readers.list_text import SAMPLED_LINES, DoubtError, ListFile, MendableError, Record
from trainer.data.readers.plain_list import PlainList
from trainer.data.readers.table import Table
from trainer.data.readers.table_advice import keys_to_add
from trainer.data.sources import FileImages, PathBlock, TableLines
from trainer.runtime.errors import LISTED_PROBLEMS, UserError, listing

log = logging.getLogger(__name__)

_SIDES = ("train", "val", "test")
_LISTED_DOUBTS = 3  # lines, since the keys that follow them mend every line


class ListIndex:
    """A row for each image of a split's list. Labels are kept as text until `labelled` is called."""

    def __init__(
        self,
        config: ListData,
        split: str,
        label_map: LabelMap | None = None,
        exclusion: Exclusion | None = None,
        classes: Collection[str] = (),
    ) -> None:
        """Lists that are read together share `label_map` and `exclusion`, which note what they match.

        `classes` are those that are known already, from the training list or from a run.
        """
        self.config, self.split, self.declared = config, split, config.is_table
        self.file = ListFile(Path(config.lists[split]), f"{split}_list", config.encoding)
        self._root, self._exclusion = ListRoot(config, split), exclusion or Exclusion(config.globs)
        self.groups: dict[str | None, int] = {}  # the id of each distinct cell of the column of groups
        # A list may have millions of rows, so what each row has is kept in arrays.
        self._paths = PathBlock()
        self._line_numbers = array("q")
        self._identities = array("q")  # the same for rows that name one file
        self._hashes = array("q")  # of the paths as they are written
        self._group_ids = array("q")
        self._sides = array("b")
        self._folders = collections.defaultdict[str, int](int)  # how many rows each has
        self._first_problems: list[tuple[int, ValueError]] = []
        self._problem_count = 0
        self._doubtful = False
        self._conflict = ""  # the problem of images with two labels
        self._mends: dict[str, None] = {}  # sentences that end in keys

        reader = (Table if self.declared else PlainList)(self.file, config, self._root.exists)
        self.names_every_column = reader.names_every_column
        label_map = label_map or LabelMap(config.label_map)
        self.labels = LabelCells(config, label_map, reader.column_names, self._note_row)
        count = self._read(reader)
        if isinstance(reader, PlainList) and not config.multilabel:
            self._note_doubts(reader)
        self._choose_rows(reader, count, classes)
        self._note_missing_files()

    def _read(self, reader: Any) -> int:
        """Returns the number of records, with those that are left out."""
        records, count = self._records(reader), 0
        start = []
        for entry in records:  # The first wanted records show which folder the paths start from.
            count += entry[1] is None
            start += [entry] if entry[1] else []
            if len(start) == SAMPLED_LINES:
                break
        self._root.choose([record.path for _, record in start if record])
        root, whole_root = (os.path.normpath(each) + os.sep for each in (self._root.folder, self.config.root))
        for number, record in itertools.chain(start, records):
            count += 1
            if record is None:
                continue
            path = record.path + self.config.suffix
            if (path[0] == "/" and not path.startswith(root)) or not path.isascii() or "://" in path:
                path = self._root.spelt(path)
            if self._exclusion.globs:
                below = os.path.normpath(os.path.join(root, path)).removeprefix(whole_root)  # noqa: PTH118
                if self._exclusion.leaves_out(below.replace(os.sep, "/")):
                    continue
            try:
                if not self.labels.add(record.labels):
                    continue
            except ValueError as error:
                self._note(number, error)
                continue
            self._paths.append(path)
            self._line_numbers.append(number)
            self._identities.append(identity_of(root, path))
            self._hashes.append(hash(path))
            self._folders[path[: path.rfind("/") + 1]] += 1
            if self.declared:
                self._group_ids.append(self.groups.setdefault(record.group, len(self.groups)))
                self._sides.append(_SIDES.index(record.side))
        return count

    def _records(self, reader: Any) -> Iterator[tuple[int, Record | None]]:
        for number, row in reader.rows:
            try:
                record = reader.record(row)
            except ValueError as error:
                self._note(number, error)
            else:
                yield number, record

    def _choose_rows(self, reader: Table | PlainList, count: int, classes: Collection[str]) -> None:
        """Applies `data.label_map`, and deals with images that have several rows."""
        is_checked = self.config.reader_version > 1
        from_label_studio = isinstance(reader, Table) and "annotation_id" in reader.header
        has_tags_in_rows = self.config.multilabel and is_checked and len(self._conflicts(self._firsts())) > 0
        self._keep(self.labels.interpret(has_tags_in_rows or (is_checked and from_label_studio), classes))
        absent = reader.absent_values() if isinstance(reader, Table) else []
        if not self._line_numbers and not self._problem_count:
            if not count:
                raise UserError(f"data.{self.file.key}: {self.file.path} is empty.")
            keys = [key for key in ("where", "label_map", "exclude") if getattr(self.config, key)]
            raise UserError(
                " ".join([f"data.{', data.'.join(keys)}: no row of {self.file.path} is left.", *absent])
            )
        for sentence in absent if self.file.key == "train_list" else ():
            log.warning(f"data.where: {sentence}")
        if len(self._line_numbers) < count and not self._problem_count:
            log.info(f"{self.file.path}: {len(self._line_numbers):,} of the {count:,} rows are used.")
        firsts = self._firsts()
        if is_checked and len(conflicts := self._conflicts(firsts)):
            self._settle(conflicts, firsts)
            firsts = self._firsts()
        if len(repeats := np.flatnonzero(firsts != np.arange(len(firsts)))) and not self._conflict:
            log.warning(
                f"{self.file.path}: {len(repeats)} line(s) repeat a path, {len(self._conflicts(firsts))} of "
                f"them with another label. One is {self._paths[repeats[0]]}"
            )

    def _firsts(self) -> np.ndarray:
        """For each row, the first row of its split that names the same file."""
        files = np.array(self._identities) ^ (np.array(self._sides) if self.declared else 0)
        _, firsts, members = np.unique(files, return_index=True, return_inverse=True)
        return firsts[members]

    def _conflicts(self, firsts: np.ndarray) -> np.ndarray:
        """The rows whose label is not that of their image's first row."""
        repeats, values = np.flatnonzero(firsts != np.arange(len(firsts))), self.labels.values
        differs = values[repeats] != values[firsts[repeats]]
        return repeats[differs.any(1) if differs.ndim > 1 else differs]

    def _settle(self, conflicts: np.ndarray, firsts: np.ndarray) -> None:
        """Rows of tags add up. Other labels of one image contradict each other."""
        count, row = len(np.unique(firsts[conflicts])), conflicts[0]
        if self.config.conflicts == "drop":
            log.info(f"{self.file.path}: {count:,} image(s) with conflicting labels are left out.")
            self._keep(~np.isin(firsts, firsts[conflicts]))
        elif self.config.conflicts == "refuse" and self.labels.has_tags:
            self.labels.join_tags(firsts)
            self._keep(firsts == np.arange(len(firsts)))
        elif self.config.conflicts == "refuse":
            as_tags = "data.multilabel=true" + ("" if self.declared else f" {self._as_a_table()}")
            self._conflict = (
                f"{self.file.path}, line {self._line_numbers[row]}: {self._paths[row]!r} has another label "
                f"on line {self._line_numbers[firsts[row]]}. {count:,} image(s) have conflicting labels.\n"
                + ("" if self.config.multilabel else f"If each row gives a tag, set {as_tags}\n")
                + "To train on each row as it is, set data.conflicts=keep\n"
                "To leave those images out, add: data.conflicts=drop"
            )

    def _as_a_table(self) -> str:
        """The keys that declare the columns of a plain list."""
        return keys_to_add(self.file, self.config, self._root.has_file, doubtful=True).rpartition("add: ")[2]

    def _keep(self, wanted: np.ndarray) -> None:
        if wanted.all():
            return
        rows = np.flatnonzero(wanted)
        self.labels.keep(rows)
        self._paths = PathBlock(self._paths[row] for row in rows.tolist())
        for column in filter(
            None, (self._line_numbers, self._identities, self._hashes, self._group_ids, self._sides)
        ):
            column[:] = array(column.typecode, np.array(column)[rows].tobytes())

    def _note_missing_files(self) -> None:
        # On a network drive, asking for each of a million files would take many minutes.
        files = self._root.files_in(self._folders)
        listed = np.fromiter(itertools.chain(map(hash, files), [sys.maxsize]), np.int64)
        listed.sort()
        for row in map(int, np.flatnonzero(listed[listed.searchsorted(self._hashes)] != self._hashes)):
            if not self._root.is_file(self._paths[row]):
                self._note_missing(self._line_numbers[row], self._paths[row])
        del self._hashes[:]

    def _note_doubts(self, reader: PlainList) -> None:
        labels = list(self.labels.texts)
        for number, path in reader.paths_in_headings(labels):
            self._note_missing(number, path)
        if reader.may_be_two_columns(labels):
            self._note_row(0, DoubtError(f"label {labels[0][:80]!r} may be two columns"))

    def _note_missing(self, number: int, path: str) -> None:
        self._note(number, ValueError(f"there is no file {path[:300]!r} under data.{self._root.key}"))

    def _note_row(self, row: int, error: ValueError) -> None:
        self._note(self._line_numbers[row], error)

    def _note(self, number: int, error: ValueError) -> None:
        bisect.insort(self._first_problems, (number, error), key=lambda problem: problem[0])
        del self._first_problems[LISTED_PROBLEMS:]
        self._problem_count += 1
        self._doubtful |= isinstance(error, DoubtError)
        if isinstance(error, MendableError):
            self._mends[error.advice] = None

    def problems(self) -> str:
        """A line for each of the first problems, or an empty string."""
        lines = [f"{self.file.path}, line {number}: {error}" for number, error in self._first_problems]
        sentences = [line if line.endswith((".", "?")) else f"{line}." for line in lines]
        are_alike = all(isinstance(error, DoubtError | MendableError) for _, error in self._first_problems)
        return listing(sentences[:_LISTED_DOUBTS] if are_alike else sentences, self._problem_count)

    def advice(self) -> str:
        """The keys that would mend the `problems`, or an empty string."""
        return keys_to_add(self.file, self.config, self._root.has_file, self._doubtful) or "\n".join(
            self._mends
        )

    def doubts(self) -> str:
        """Why a list whose every line can be read may still give a wrong result, or an empty string."""
        blank = [place for cell, place in self.groups.items() if cell is not None and groups.is_blank(cell)]
        rows = np.flatnonzero(np.isin(self._group_ids, blank))
        if self._conflict or not len(rows):
            return self._conflict
        where = f"{self.file.path}, line {self._line_numbers[rows[0]]}"
        return groups.blanks(where, len(rows), len(self._line_numbers), self.config)

    def used_groups(self) -> list[str]:
        cells = list(self.groups)
        return [cell for place in np.unique(self._group_ids).tolist() if (cell := cells[place])]

    @property
    def sides(self) -> dict[str, np.ndarray]:
        """The rows that the split column gives to each side. Without that column, all are for training."""
        codes = np.asarray(self._sides) if self.declared else np.zeros(len(self._line_numbers))
        return {side: rows for code, side in enumerate(_SIDES) if len(rows := np.flatnonzero(codes == code))}

    def labelled(self, classes: Classes, numbers_are_indices: bool) -> FileImages:
        """The images with their labels. A label that is no class is added to `problems`."""
        labels = torch.from_numpy(self.labels.as_numbers(classes, numbers_are_indices))
        images = FileImages(self._root.folder, self._paths, labels, self.config.channels)
        if self.declared:
            images.lines = TableLines(self.config, self.split, np.array(self._line_numbers))
        if self.config.columns.group is not None and len(self._group_ids) == len(images):
            marks = np.array([groups.mark_of(cell, self.config) for cell in self.groups], np.uint64)
            identity.declare_groups(images, marks[np.asarray(self._group_ids)])
        return images
