"""One list file in compact form, and what is wrong with its lines."""

import collections
import contextlib
import itertools
import math
import os
import re
import sys
import unicodedata
from array import array
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from trainer.config.data import ListData
from trainer.data.readers.list_lines import SEPARATORS, ListLines, unquoted
from trainer.data.sources import FileImages, PathBlock
from trainer.runtime.errors import LISTED_PROBLEMS, UserError, suggest

MAX_CLASSES = 1_000_000
_WORTH_LISTING = 32  # files of one folder, from which reading it beats asking for each
_NUMBER = re.compile(r"[+-]?\d+(\.\d*([eE][+-]\d+)?)?")
_BETWEEN_TARGETS = re.compile(rf"[{SEPARATORS}\"'\[\]]+")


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
        delimiter = {"\\t": "\t", "tab": "\t"}.get(config.delimiter or "", config.delimiter)
        lines = ListLines(self.source, key, delimiter, config.multilabel, self._exists)
        self.column_names = lines.column_names
        self._read(lines)
        if not self._numbers and not self.problems:
            raise UserError(f"data.{key}: {self.source} is empty.")

    def _read(self, lines: ListLines) -> None:
        hashes, folders = array("q"), collections.Counter[str]()
        for number, line in lines:
            try:
                path, text = lines.split(line)
                if self.config.multilabel:
                    self._add_targets(text)
                else:
                    self._text_ids.append(self.texts.setdefault(text, len(self.texts)))
            except ValueError as error:
                self._note([(number, str(error))] * (self.problem_count < LISTED_PROBLEMS), 1)
                continue
            if not path.isascii() and len(_spellings(path)) > 1:
                path = next(filter(self._is_file, _spellings(path)), path)
            self._paths.append(path)
            self._numbers.append(number)
            hashes.append(hash(path))
            folders[path[: path.rfind("/") + 1]] += 1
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
        return any(map(self._is_file, _spellings(path)))

    def _add_targets(self, text: str) -> None:
        try:
            targets = [float(part) for part in _BETWEEN_TARGETS.split(text) if part]
        except ValueError:
            targets = []
        if not targets or math.isnan(sum(targets)) or min(targets) < 0 or max(targets) > 1:
            raise ValueError(f"expected a 0 or 1 for each class, such as 0,1,0, but got {text[:80]!r}")
        if ";" in text and "," in text:
            raise ValueError(f"{text[:80]!r} may have decimal commas. Write a fraction as 0.5")
        self.width = self.width or len(targets)
        if len(targets) != self.width:
            raise ValueError(f"there are {len(targets)} labels for {self.width} classes")
        self._targets.extend(targets)

    def _note(self, shown: list[tuple[int, str]], count: int) -> None:
        self.problems += shown
        self.problem_count += count

    def counts(self) -> dict[str, int]:
        """How many lines have each label."""
        return dict(zip(self.texts, np.bincount(self._text_ids).tolist(), strict=True))

    def label(self, classes: int, by_name: Mapping[str, list[int]] | None, numbers: bool) -> FileImages:
        """`by_name` has the indices of each class name. With `numbers`, a number is an index."""
        labels: Tensor
        if self.config.multilabel:
            if self.width not in (None, classes):
                reason = f"there are {self.width} labels for {classes} classes"
                self._note([(self._numbers[0], reason)], 1)
            labels = torch.from_numpy(np.asarray(self._targets)).reshape(-1, self.width or 1)
        else:
            meanings = np.full(len(self.texts), -1)
            reasons: dict[int, str] = {}
            for text_id, text in enumerate(self.texts):
                try:
                    meanings[text_id] = _meaning(
                        text, classes, by_name, numbers, len(reasons) < LISTED_PROBLEMS
                    )
                except ValueError as error:
                    if len(reasons) < LISTED_PROBLEMS:
                        reasons[text_id] = str(error)
            labels = torch.from_numpy(meanings[np.asarray(self._text_ids)])
            bad = np.flatnonzero(labels < 0)
            shown = [(self._numbers[row], reasons[self._text_ids[row]]) for row in bad[:LISTED_PROBLEMS]]
            self._note(shown, len(bad))
        return FileImages(self.root, self._paths, labels, self.config.channels)


def _spellings(path: str) -> dict[str, None]:
    """macOS and other systems encode accents differently."""
    return dict.fromkeys([path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path)])


def as_number(text: str) -> int | None:
    """pandas writes 3.0 when a column has gaps, and numpy writes 3.000e+00."""
    text = unquoted(text).strip()
    return int(float(text)) if _NUMBER.fullmatch(text) and float(text).is_integer() else None


def as_name(text: str) -> str:
    return unicodedata.normalize("NFC", unquoted(text).strip())


def is_one_name(text: str) -> bool:
    """Unquoted, `3 train` or `cat,train` is more likely two columns than a class."""
    if unquoted(text) != text:
        return bool(as_name(text)) and not re.fullmatch(r"[\d.,; ]*[.,; ][\d.,; ]*", as_name(text))
    return not re.search(r"^[+-]?[\d.]+(\s|$)|[;|\t]|,(?! [^\W\d])", text) or as_number(text) is not None


def _meaning(
    text: str, classes: int, by_name: Mapping[str, list[int]] | None, numbers: bool, explain: bool
) -> int:
    index = as_number(text) if numbers else None
    if index is not None:
        if not 0 <= index < MAX_CLASSES:
            raise ValueError(
                f"label {index} is out of range: labels count from 0, and stay below {MAX_CLASSES:,}"
            )
        if index >= classes:
            raise ValueError(f"label {index} is out of range for {classes} classes (0 to {classes - 1})")
        return index
    name = as_name(text)
    indices = by_name.get(name, []) if by_name else []
    if len(indices) == 1:
        return indices[0]
    shown = repr(name[:80])
    if indices:
        raise ValueError(
            f"label {shown} is the name of classes {indices[0]} and {indices[1]}. Write the number"
        )
    if re.fullmatch(r"[01]([,; ]+[01])+", name):
        raise ValueError(f"label {shown} is not a whole number; for several labels, set data.multilabel=true")
    if not is_one_name(text):
        raise ValueError(
            f"label {shown} is not one whole number or name. Quote a name, or name the columns path and "
            "label in a header"
        )
    if by_name is None:
        raise ValueError(
            f"label {shown} is not a whole number, as the others are. To mix both, set data.class_names"
        )
    way_out = suggest(name, by_name) if explain else ""
    raise ValueError(f"label {shown} is not one of the classes.{way_out}".rstrip("."))
