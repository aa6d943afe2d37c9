"""Makes a pandas DataFrame the list of `data=list`. pandas is the caller's, and is never imported here."""

import contextlib
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config import stored_table
from trainer.data.readers.list_text import LABEL_HEADING, PATH_HEADING
from trainer.runs import folders
from trainer.runtime.errors import UserError
from trainer.runtime.files import replacing


class Frame:
    """A DataFrame's columns as plain values, followed by its index where that has a name or holds paths."""

    def __init__(self, table: Any) -> None:
        pandas = sys.modules.get("pandas")
        if pandas is None or not isinstance(table, pandas.DataFrame):
            raise UserError(
                f"table: expected a pandas DataFrame, got {type(table).__name__}. "
                "For a file, give data=list and data.train_list."
            )
        if table.empty:
            raise UserError("table: the DataFrame is empty.")
        self.columns = {str(name): _cells(column) for name, column in table.items()}
        if len(self.columns) < len(table.columns):
            raise UserError(f"table: two columns have the same name, among {list(table.columns)}.")
        lacks_paths = not any(map(PATH_HEADING.fullmatch, self.columns))
        for level, name in enumerate(table.index.names):
            cells = _cells(table.index.get_level_values(level))
            if name is not None or (lacks_paths and isinstance(cells[0], str)):
                self.columns.setdefault("path" if name is None else str(name), cells)

    def settings(self, data: dict[str, Any]) -> dict[str, Any]:
        """The keys that this table decides, of those that the `data` section leaves open."""
        given, names = dict.fromkeys(("path", "label")) | data.get("columns", {}), list(self.columns)
        unused = [name for name in names if name not in given.values()]
        chosen: dict[str, str] = {
            use: use for use in ("path", "label") if given[use] is None and use in unused
        }
        usual = next(filter(LABEL_HEADING.fullmatch, [*chosen, *unused]), None)
        label = usual if given["label"] is None else given["label"]
        has_tags = any(
            label in (place, name) and list in map(type, self.columns[name])
            for place, name in enumerate(names)
        )
        keys: dict[str, Any] = {f"data.columns.{use}": column for use, column in chosen.items()}
        return keys | ({"data.multilabel": True} if has_tags else {})

    @contextlib.contextmanager
    def stored(self, output_dir: str | None) -> Iterator[Path]:
        """Yields the table's file in that folder. If the block writes nothing there, nothing is left."""
        rows = (dict(zip(self.columns, row, strict=True)) for row in zip(*self.columns.values(), strict=True))
        text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        content = text.encode(errors="backslashreplace")  # A file's name may not be valid UTF-8.
        place = Path(output_dir or "outputs").expanduser().resolve()
        made = [each for each in (place, *place.parents) if not each.exists()]
        folder = folders.make(output_dir, "train")
        made = made if output_dir else [folder, *made]
        file = folder / stored_table.name_for(content)
        is_new, before, is_taken = not file.exists(), _versions_beside(file), False
        try:
            with replacing(file, cached=True) as scratch:  # Under torchrun, each rank writes the file.
                scratch.write_bytes(content)
            yield file
        except UserError as error:
            is_taken = isinstance(error, folders.FolderInUseError)
            if (path := str(file.resolve())) in (message := str(error)):
                message = message.replace(f"{path}, line", "line").replace(path, "table")
                error.args = (re.sub(r"\bline (\d+)", lambda at: f"table.iloc[{int(at[1]) - 1}]", message),)
            raise
        finally:
            if is_new and (is_taken or _versions_beside(file) == before):
                _remove(file, [] if is_taken else made)


def _versions_beside(file: Path) -> dict[str, int]:
    """When each other entry of the file's folder was last changed. Taking the lock does not count."""
    ignored, versions = (file.name, folders.LOCK_FILE, folders.HOLDER_FILE), {}
    for each in file.parent.iterdir():
        with contextlib.suppress(FileNotFoundError):  # A live run's scratch files come and go.
            versions[each.name] = each.lstat().st_mtime_ns
    return {name: time for name, time in versions.items() if name not in ignored}


def _remove(file: Path, made: list[Path]) -> None:
    locks = (folders.LOCK_FILE, folders.HOLDER_FILE) if made else ()
    with contextlib.suppress(OSError):  # Another run may have come to use one of the folders.
        for name in (file.name, *locks):
            file.with_name(name).unlink(missing_ok=True)
        for folder in made:
            folder.rmdir()


def _cells(column: Any) -> list[Any]:
    return [None if blank else _cell(each) for each, blank in zip(column.array, column.isna(), strict=True)]


def _cell(value: Any) -> Any:
    """Text, or a list of tags or of a number for each class."""
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    if isinstance(value, list | tuple | np.ndarray):
        items = (each.item() if isinstance(each, np.generic) else each for each in value)
        numbers = (int(each) if isinstance(each, bool) else each for each in items)
        return [each if isinstance(each, int | float) else str(each) for each in numbers]
    return str(value)
