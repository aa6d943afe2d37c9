"""Works out the keys under which a refused list would load. It only ever advises."""

import itertools
from collections.abc import Callable
from pathlib import Path

from trainer.config.data import ListData
from trainer.data.images import EXTENSIONS
from trainer.data.readers.list_lines import LABEL_HEADING, cells, numbered_lines
from trainer.data.readers.table import DELIMITERS, SAMPLED_LINES
from trainer.data.splits import SIDES
from trainer.runtime import shell
from trainer.runtime.literals import for_override

_SUFFIXES = ("", *EXTENSIONS, *(each.upper() for each in EXTENSIONS))
_MOST_COLUMNS = 30


def keys_to_add(
    path: Path, key: str, config: ListData, is_file: Callable[[str], bool], doubtful: bool
) -> str:
    """A sentence that ends in overrides, or nothing if the file is a plain list with a plain mistake."""
    lines = [line for _, line in itertools.islice(numbered_lines(path, key, config.encoding), SAMPLED_LINES)]
    tables = [[cells(line, between) for line in lines] for between in config.between or DELIMITERS]
    for suffix in _SUFFIXES:
        for rows, place in itertools.product(tables, range(_MOST_COLUMNS)):
            named = [
                len(row) > max(place, 1) and bool(row[place]) and is_file(row[place] + suffix) for row in rows
            ]
            if sum(named) >= max(1, (len(rows) - 1) / 2):
                first = named.index(True)
                records = [
                    row
                    for row, found in zip(rows, named, strict=True)
                    if found and len(row) == len(rows[first])
                ]
                above = [row for row in rows[:first] if len(row) == len(rows[first])]
                return _advice(config, above[0] if above else [], records, place, suffix, doubtful)
    return ""


def _advice(
    config: ListData, header: list[str], rows: list[list[str]], place: int, suffix: str, doubtful: bool
) -> str:
    keys = {"suffix": suffix} if suffix not in ("", config.suffix) else {}
    further = ""
    if config.columns.given:
        by_number = not any(isinstance(column, str) for column in config.columns.given)
        keys |= {"header": "true"} if header and by_number and not config.header else {}
    elif doubtful or len(rows[0]) > 2 or place:
        columns = dict(enumerate(zip(*rows, strict=True)))
        del columns[place]
        sides = [
            index for index, values in columns.items() if all(value.lower() in SIDES for value in values)
        ]
        counting = tuple(map(str, range(len(rows))))  # as pandas' index does
        others = [
            index for index in columns if index not in sides and (columns[index] != counting or index > place)
        ]
        labels = [index for index in others if header and LABEL_HEADING.fullmatch(header[index])][:1]
        targets = [index for index in others if all(map(_is_target, columns[index]))]
        labels = targets if config.multilabel and len(targets) > 1 else labels or others[:1]
        if not labels:
            return ""

        def named(index: int) -> str:
            unique = header and header[index] and header.count(header[index]) == 1
            return for_override(header[index]) if unique else str(index)

        label = named(labels[0]) if len(labels) == 1 else f"[{','.join(map(named, labels))}]"
        keys |= {"columns.path": named(place), "columns.label": label}
        keys |= (
            {"columns.split": named(sides[0])} if sides and not (config.val_list or config.test_list) else {}
        )
        keys |= {"header": "true"} if header and named(place) == str(place) else {}
        if unused := [named(index) for index in others if index not in labels]:
            further = f" (leaving out column {', '.join(unused[:5])})"
    overrides = shell.join(f"data.{name}={value}" for name, value in keys.items())
    return overrides and f"To read it as a table{further}, add: {overrides}"


def _is_target(cell: str) -> bool:
    try:
        return 0 <= float(cell.replace(",", ".") or 0) <= 1
    except ValueError:
        return False
