"""One list file in compact form, and what is wrong with its lines."""

import collections
import contextlib
import itertools
import os
import re
import sys
import unicodedata
from array import array
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch

from trainer.config.data import ListData
from trainer.data.readers import targets
from trainer.data.readers.labels import MAX_CLASSES as MAX_CLASSES
from trainer.data.readers.labels import as_name, meaning
from trainer.data.readers.labels import as_number as as_number
from trainer.data.readers.labels import is_one_name as is_one_name
from trainer.data.readers.list_lines import (
    LABEL_HEADING,
    PATH_HEADING,
    DoubtError,
    ListLines,
    quoted,
    unquoted,
)
from trainer.data.readers.table import Table
from trainer.data.readers.table_advice import keys_to_add
from trainer.data.sources import FileImages, PathBlock
from trainer.data.splits import SIDES
from trainer.runtime.errors import LISTED_PROBLEMS, UserError

_WORTH_LISTING = 32  # files of one folder, from which reading it beats asking for each
_SIDES = ("train", "val", "test")


class ListIndex:
    """Each distinct label is kept once, as it was written, until `label` gives it a meaning."""

    def __init__(self, config: ListData, key: str) -> None:
        self.config, self.source = config, Path(getattr(config, key))
        self.root_key = "val_root" if key == "val_list" and config.val_root else "root"
        self.root: str = getattr(config, self.root_key)
        self.problems: list[tuple[int, str]] = []  # the first few of each kind
        self.problem_count = 0
        self.texts: dict[str, int] = {}
        self.width: int | None = None  # of a multi-label line
        self._paths, self._numbers = PathBlock(), array("q")
        self._text_ids, self._targets = array("q"), array("f")
        self._identities, self._groups, self._sides = array("q"), array("q"), array("b")
        self._key, self._doubtful, self.declared = key, False, bool(config.columns.given)
        lines = (
            Table(self.source, key, config, self._exists)
            if self.declared
            else ListLines(self.source, key, config.between, config.multilabel, self._exists, config.encoding)
        )
        self.column_names = lines.column_names
        self.names_every_column = isinstance(lines, ListLines) and lines.names_every_column
        self._read(lines)
        if not self._numbers and not self.problems:
            raise UserError(f"data.{key}: {self.source} is empty.")
        self.tags: list[list[str]] | None = None  # of each distinct cell
        if config.multilabel and self.texts:
            self._read_tags()
        elif isinstance(lines, ListLines):
            self._doubt_the_labels(lines)

    def _read(self, lines: ListLines | Table) -> None:
        hashes, folders = array("q"), collections.Counter[str]()
        groups: dict[str, int] = {"": -1}
        root = os.path.normpath(self.root) + os.sep
        for number, record in lines.records():
            try:
                if isinstance(record, ValueError):
                    raise record
                self._add_label(record.labels)
            except ValueError as error:
                self._doubtful |= isinstance(error, DoubtError)
                self._note([(number, str(error))] * (self.problem_count < LISTED_PROBLEMS), 1)
                continue
            path = record.path + self.config.suffix
            if (path[0] == "/" and not path.startswith(root)) or not path.isascii():
                spellings = _spellings(path)
                path = next(filter(self._is_file, spellings), path) if len(spellings) > 1 else path
            self._paths.append(path)
            self._numbers.append(number)
            hashes.append(hash(path))
            whole = path if path[0] == "/" or path[1:3] == ":/" else root + path
            whole = os.path.normpath(whole) if "./" in whole or "//" in whole else whole
            self._identities.append(hash(os.path.normcase(whole)))
            folders[path[: path.rfind("/") + 1]] += 1
            if self.declared:
                self._groups.append(groups.setdefault(record.group, len(groups)))
                self._sides.append(_SIDES.index(record.side))
        # On a network drive, a question for each of a million files would take many minutes.
        present = np.fromiter(itertools.chain(map(hash, self._files_in(folders)), [sys.maxsize]), np.int64)
        present.sort()
        unlisted = np.flatnonzero(present[present.searchsorted(hashes)] != hashes)
        missing = array("q", (row for row in map(int, unlisted) if not self._is_file(self._paths[row])))
        shown = missing[:LISTED_PROBLEMS]
        self._note(
            [
                (
                    self._numbers[row],
                    f"there is no file {self._paths[row][:300]!r} under data.{self.root_key}",
                )
                for row in shown
            ],
            len(missing),
        )

    def _files_in(self, folders: Mapping[str, int]) -> Iterator[str]:
        for folder, count in folders.items():
            if count >= _WORTH_LISTING:
                with contextlib.suppress(OSError), os.scandir(Path(self.root, folder)) as entries:
                    yield from (folder + entry.name for entry in entries if entry.is_file())

    def _is_file(self, path: str) -> bool:
        return os.path.isfile(os.path.join(self.root, path))  # noqa: PTH113, PTH118

    def _exists(self, path: str) -> bool:
        return self._is_spelt(path + self.config.suffix)

    def _is_spelt(self, path: str) -> bool:
        return any(map(self._is_file, _spellings(path.replace("\\", "/"))))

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

    def _first_line(self, text_id: int) -> int:
        return self._numbers[self._text_ids.index(text_id)]

    def _read_tags(self) -> None:
        """One declared column holds a row of targets or some tags. `texts` then has the distinct tags."""
        cells, self.texts = list(map(unquoted, self.texts)), {}
        if (
            self.config.tag_separator is None
            and (rows := targets.as_rows(cells)) is not None
            and rows.shape[1] > 1
        ):
            self.width, self._targets = rows.shape[1], array("f", rows[np.asarray(self._text_ids)].tobytes())
            return
        self.tags = []
        for text_id, cell in enumerate(cells):
            try:
                self.tags.append(list(map(quoted, targets.tags_in(cell, self.config.tag_separator))))
            except ValueError as error:
                self.tags.append([])
                if not self.problems:
                    self._note([(self._first_line(text_id), str(error))], 1)
        self.texts = {tag: index for index, tag in enumerate(dict.fromkeys(itertools.chain(*self.tags)))}

    def _doubt_the_labels(self, lines: ListLines) -> None:
        """What looks like a heading may be a record, and what looks like a name two columns."""
        for number, heading in lines.headings.items():
            with contextlib.suppress(ValueError):
                path, label = lines.split(heading)
                known = as_name(label) in map(as_name, self.texts) and not LABEL_HEADING.fullmatch(
                    as_name(label)
                )
                if known and heading[0] != "#" and not (" " in path or PATH_HEADING.fullmatch(path)):
                    self._note([(number, f"there is no file {path!r} under data.{self.root_key}")], 1)
        words = [re.split(r"[,\s]+", text) for text in self.texts if unquoted(text) == text]
        if not words or len(words) < len(self.texts) or min(map(len, words)) < 2:
            return
        label = next(iter(self.texts))
        after_a_comma = lines.first_record.rpartition(label)[0].rstrip().endswith(",")
        if (
            all(each[-1].lower() in SIDES for each in words)
            or 2 <= lines.words_after_path <= min(map(len, words))
            or (after_a_comma and all("," in text for text in self.texts))
        ):
            self._doubtful = True
            self._note([(self._numbers[0], f"label {label[:80]!r} may be two columns")], 1)

    def advice(self) -> str:
        return keys_to_add(self.source, self._key, self.config, self._is_spelt, self._doubtful)

    @property
    def identities(self) -> np.ndarray:
        """A number for each line, which is the same for lines of any list that name one file."""
        return np.asarray(self._identities)

    @property
    def sides(self) -> dict[str, np.ndarray]:
        """The rows that the split column gives to each side. Without one, all are for training."""
        codes = np.asarray(self._sides) if self.declared else np.zeros(len(self._numbers))
        return {side: rows for code, side in enumerate(_SIDES) if len(rows := np.flatnonzero(codes == code))}

    @property
    def groups(self) -> np.ndarray:
        """A number for each line's group. A file's repeats are in one group, and tie theirs together."""
        _, files = np.unique(self.identities, return_inverse=True)
        if self.config.columns.group is None:
            return _by_first_line(files)
        import scipy.sparse.csgraph

        named = np.asarray(self._groups)
        ends = (files[named >= 0], named[named >= 0] + len(files))
        size = len(files) + named.max() + 2
        links = scipy.sparse.coo_array((np.ones(len(ends[0])), ends), shape=(size, size))
        return _by_first_line(scipy.sparse.csgraph.connected_components(links, directed=False)[1][files])

    def _note(self, shown: list[tuple[int, str]], count: int) -> None:
        self.problems += shown
        self.problem_count += count

    def counts(self) -> dict[str, int]:
        """How many lines have each label."""
        if self.tags is not None or not self.texts:
            return dict.fromkeys(self.texts, 1)
        return dict(zip(self.texts, np.bincount(self._text_ids).tolist(), strict=True))

    def label(self, classes: int, by_name: Mapping[str, list[int]] | None, numbers: bool) -> FileImages:
        """`by_name` has the indices of each class name. With `numbers`, a number is an index."""
        if self.config.multilabel and self.tags is None:
            if self.width not in (None, classes):
                self._doubtful = True
                self._note([(self._numbers[0], f"there are {self.width} labels for {classes} classes")], 1)
            rows = torch.from_numpy(np.asarray(self._targets)).reshape(-1, self.width or 1)
            return FileImages(self.root, self._paths, rows, self.config.channels)
        meanings = np.full(len(self.texts), -1, dtype=np.int64)
        reasons: dict[int, str] = {}
        first = self.config.first_label
        for text_id, text in enumerate(self.texts):
            explain = len(reasons) < LISTED_PROBLEMS
            try:
                meanings[text_id] = meaning(
                    text, classes, by_name, first if numbers else None, explain, self.declared
                )
            except ValueError as error:
                self._doubtful |= isinstance(error, DoubtError)
                reasons[text_id] = str(error) if explain else ""
        if self.tags is not None:
            rows = torch.zeros(len(self.tags), classes)
            for cell, tags in enumerate(self.tags):
                rows[cell, [meanings[self.texts[tag]] for tag in tags]] = 1
                wrong = [reasons[self.texts[tag]] for tag in tags if self.texts[tag] in reasons][:1]
                self._note(
                    [
                        (self._first_line(cell), reason)
                        for reason in wrong
                        if reason and self.problem_count < LISTED_PROBLEMS
                    ],
                    len(wrong),
                )
            return FileImages(self.root, self._paths, rows[np.asarray(self._text_ids)], self.config.channels)
        labels = torch.from_numpy(meanings[np.asarray(self._text_ids)])
        bad = np.flatnonzero(labels < 0)
        self._note(
            [(self._numbers[row], reasons[self._text_ids[row]]) for row in bad[:LISTED_PROBLEMS]], len(bad)
        )
        return FileImages(self.root, self._paths, labels, self.config.channels)


def _by_first_line(groups: np.ndarray) -> np.ndarray:
    """Numbers that are the same in every process, which hashes are not."""
    _, firsts, members = np.unique(groups, return_index=True, return_inverse=True)
    return firsts[members]


def _spellings(path: str) -> dict[str, None]:
    """macOS and other systems encode accents differently. Some tools start a relative path with /."""
    forms = [path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path)]
    return dict.fromkeys([*forms, *(form.lstrip("/") for form in forms)])
