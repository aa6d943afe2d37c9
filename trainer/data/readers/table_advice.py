"""Works out the keys under which a refused list would load. Nothing here changes how a list is read."""

import itertools
from collections.abc import Callable

from trainer.config.data import ListData
from trainer.data.images import EXTENSIONS
from trainer.data.readers import list_text, targets
from trainer.data.splits import SIDES
from trainer.runtime import shell
from trainer.runtime.literals import for_override

_SUFFIXES = ("", *EXTENSIONS, *(each.upper() for each in EXTENSIONS))
_MOST_COLUMNS = 30  # in which a path is looked for


def keys_to_add(
    file: list_text.ListFile, config: ListData, is_file: Callable[[str], bool], doubtful: bool
) -> str:
    """A sentence that ends in overrides, or an empty string for a plain list with a plain mistake."""
    lines = [line for _, line in itertools.islice(file.lines(), list_text.SAMPLED_LINES)]
    for suffix in _SUFFIXES:
        if found := _find_paths(lines, config.between or list_text.DELIMITERS, suffix, is_file):
            return _advice(config, *found, suffix, doubtful)
    return ""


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
    config: ListData, header: list[str], rows: list[list[str]], path: int, suffix: str, doubtful: bool
) -> str:
    """`path` is the column of `rows` whose cells name files, once `suffix` is added."""

    def name(place: int) -> str:
        is_unique = header and header[place] and header.count(header[place]) == 1
        return for_override(header[place]) if is_unique else str(place)

    keys = {"suffix": suffix} if suffix not in ("", config.suffix) else {}
    left_out = ""
    if config.columns.given:
        if header and not config.columns.by_name and not config.header:
            keys["header"] = "true"
    elif doubtful or len(rows[0]) > 2 or path:
        columns = dict(enumerate(zip(*rows, strict=True)))
        row_numbers = tuple(map(str, range(len(rows))))  # pandas writes these before the other columns.
        kept = [at for at, cells in columns.items() if at > path or (at < path and cells != row_numbers)]
        sides = [at for at in kept if all(cell.lower() in SIDES for cell in columns[at])]
        others = [at for at in kept if at not in sides]
        if not others:
            return ""
        labels = [at for at in others if config.multilabel and all(map(targets.is_target, columns[at]))]
        if len(labels) < 2:
            titled = [at for at in others if header and list_text.LABEL_HEADING.fullmatch(header[at])]
            labels = (titled or others)[:1]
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
