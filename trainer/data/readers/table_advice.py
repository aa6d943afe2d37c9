"""Works out the keys under which a refused list would load. Nothing here changes how a list is read."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from trainer.config.data import ListData
from trainer.data.images import EXTENSIONS, visible_entries
from trainer.data.readers import json_rows, list_text, targets
from trainer.data.readers.list_paths import ListRoot
from trainer.data.splits import SIDES
from trainer.runtime import shell
from trainer.runtime.errors import UserError
from trainer.runtime.literals import for_override

_SUFFIXES = ("", *EXTENSIONS, *(each.upper() for each in EXTENSIONS))
_MOST_COLUMNS = 30  # in which a path is looked for
_MOST_FOLDERS = 8  # With more than these, the folders in the root are classes, and none holds all images.
_CHOICE_HEADING = re.compile("choices?", re.I)  # Label Studio's usual name for the labels
_BOOKKEEPING = re.compile(r"(.*[ _])?(id|at|time|date)|annotator", re.I)
_MOST_TABLES = 5  # that are tried in a folder, where each image may have a file of its own


def keys_for_folder(root: Path, folder: Path) -> str:
    """The overrides that read a table in the `folder` of the training images, or an empty string."""
    tables = [
        Path(each) for each in visible_entries(folder) if each.name.endswith((".csv", ".tsv", ".jsonl"))
    ]
    # A table for another split may lie beside that for training.
    for table in sorted(tables, key=lambda path: "train" not in path.name)[:_MOST_TABLES]:
        config = ListData(root=str(root), train_list=str(table))
        file = list_text.ListFile(table, "train_list", None)
        keys = shell.join(["data=list", f"data.train_list={table.relative_to(root).as_posix()}"])
        with contextlib.suppress(UserError):
            advice = keys_to_add(file, config, ListRoot(config, "train").has_file, doubtful=True)
            if advice or json_rows.is_json(file):
                return f"{keys} {advice.rpartition('add: ')[2]}".strip()
    return ""


def keys_to_add(
    file: list_text.ListFile, config: ListData, is_file: Callable[[str], bool], doubtful: bool
) -> str:
    """A sentence that ends in overrides, or an empty string for a plain list with a plain mistake."""
    if json_rows.is_json(file):
        return ""
    lines = [line for _, line in itertools.islice(file.lines(), list_text.SAMPLED_LINES)]
    for keys, has_file in itertools.chain([({}, is_file)], _other_roots(file, config)):
        for suffix in _SUFFIXES:
            if found := _find_paths(lines, config.between or list_text.DELIMITERS, suffix, has_file):
                return _advice(config, *found, suffix, doubtful, keys)
    return ""


def _other_roots(
    file: list_text.ListFile, config: ListData
) -> Iterator[tuple[dict[str, str], Callable[[str], bool]]]:
    """For each folder in the root: the keys that make it this list's root, and a test for its files."""
    root = Path(config.root)
    folders = [Path(each) for each in visible_entries(root) if each.is_dir()] if root.is_dir() else []
    for folder in folders if len(folders) <= _MOST_FOLDERS else ():
        keys = {file.key.replace("_list", "_root"): str(folder)}
        if file.key == "train_list":  # The lists would be sought under the new root.
            keys = {"root": str(folder)} | {f"{split}_list": path for split, path in config.lists.items()}
            keys |= {"class_names": config.class_names} if config.class_names else {}
        with contextlib.suppress(OSError):
            names = set(os.listdir(folder))  # noqa: PTH208
            yield {key: for_override(path) for key, path in keys.items()}, names.__contains__


def _find_paths(
    lines: list[str], delimiters: str, suffix: str, is_file: Callable[[str], bool]
) -> tuple[list[str], list[list[str]], int] | None:
    """The header, the records and their column of paths, if about half of the lines name a file."""

    def path_places(row: list[str]) -> list[int]:
        cells = row[:_MOST_COLUMNS] if len(row) > 1 else []
        return [place for place, cell in enumerate(cells) if cell and is_file(cell + suffix)]

    between = list_text.guess_delimiter(lines, delimiters, lambda row: bool(path_places(row)))
    rows = [list_text.cells(line, between) for line in lines]
    found = list(map(path_places, rows))
    for place in range(_MOST_COLUMNS):
        records = [row for row, own in zip(rows, found, strict=True) if place in own]
        if len(records) >= max(1, (len(rows) - 1) / 2):
            width = len(records[0])
            header = next((row for row in rows[: rows.index(records[0])] if len(row) == width), [])
            return header, [row for row in records if len(row) == width], place
    return None


def _advice(
    config: ListData,
    header: list[str],
    rows: list[list[str]],
    path: int,
    suffix: str,
    doubtful: bool,
    moved: dict[str, str],
) -> str:
    """`path` is the column of `rows` whose cells name files, given `suffix` and the keys in `moved`."""

    def name(place: int) -> str:
        is_unique = header and header[place] and header.count(header[place]) == 1
        return for_override(header[place]) if is_unique else str(place)

    keys = moved | ({"suffix": suffix} if suffix not in ("", config.suffix) else {})
    left_out = ""
    if config.is_table:
        if header and not config.names_a_column and not config.header:
            keys["header"] = "true"
    elif doubtful or len(rows[0]) > 2 or path:
        columns = dict(enumerate(zip(*rows, strict=True)))
        row_numbers = tuple(map(str, range(len(rows))))  # pandas writes these before the other columns.
        kept = [at for at, cells in columns.items() if at > path or (at < path and cells != row_numbers)]
        sides = [at for at in kept if all(cell.lower() in SIDES for cell in columns[at])]
        others = [at for at in kept if at not in sides]
        if not others:
            return ""
        labels = [at for at in others if all(map(targets.is_target, columns[at]))]
        titled = [at for at in others if header and _names_labels(header[at])]
        in_json = [at for at in others if any(cell.startswith(("{", "[{")) for cell in columns[at])]
        if len(labels) < 2 or not (config.multilabel or (header and labels == others and not titled)):
            likely = [at for at in others if not (header and _BOOKKEEPING.fullmatch(header[at]))]
            labels = (titled or in_json or likely or others)[:1]
        if not config.multilabel and any(map(_has_several_labels, columns[labels[0]])):
            keys["multilabel"] = "true"
        keys["columns.path"] = name(path)
        keys["columns.label"] = name(labels[0]) if len(labels) == 1 else f"[{','.join(map(name, labels))}]"
        if sides and not (config.val_list or config.test_list):
            keys["columns.split"] = name(sides[0])
        if header and name(path) == str(path):
            keys["header"] = "true"
        if unused := [name(at) for at in others if at not in labels]:
            left_out = f" (leaving out column {', '.join(unused[:5])})"
    overrides = shell.join(f"data.{key}={value}" for key, value in keys.items())
    return f"To read it as a table{left_out}, add: {overrides}" if keys else ""


def _names_labels(heading: str) -> bool:
    return bool(list_text.LABEL_HEADING.fullmatch(heading) or _CHOICE_HEADING.fullmatch(heading))


def _has_several_labels(cell: str) -> bool:
    try:
        return len(json_rows.labels_in(cell) or ()) > 1
    except ValueError:
        return False
