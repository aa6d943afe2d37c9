"""JSON in tables: files of records, as Hugging Face and Label Studio write them, and cells of labels."""

import json
import re
from collections.abc import Iterator
from typing import Any

from trainer.data.readers.list_text import ListFile
from trainer.runtime.errors import UserError, first_line

_STARTS_AS_JSON = re.compile(r"""\[\s*(\{|\]$)|\{\s*["']|\[\s*["'].*\]$""", re.DOTALL)


def is_json(file: ListFile) -> bool:
    return file.path.suffix.lower() in (".json", ".jsonl")


def rows_of(file: ListFile) -> Iterator[tuple[int, list[str]]]:
    """A header of the records' keys, and then each record's number and cells."""
    text = file.text().strip()
    try:
        records = (
            json.loads(text)
            if text[:1] == "["
            else [json.loads(each) for each in text.split("\n") if each.strip()]
        )
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{file.path}: expected a JSON list, or a JSON record on each line ({first_line(error)})."
        ) from None
    if not records or not all(isinstance(each, dict) for each in records):
        raise UserError(f"{file.path}: expected a record with keys for each image.")
    # Label Studio keeps the image's path under `data`.
    records = [each | each["data"] if isinstance(each.get("data"), dict) else each for each in records]
    header = list(dict.fromkeys(key for each in records for key in each))
    yield 0, header
    for number, record in enumerate(records, 1):
        yield number, [_as_cell(record.get(key)) for key in header]


def _as_cell(value: Any) -> str:
    if value is None or isinstance(value, str):
        return (value or "").rstrip("\0").strip()
    return json.dumps(value, ensure_ascii=False)


def labels_in(cell: str) -> list[str] | None:
    """The labels in a cell of JSON, or None if the cell is plain text. A ValueError says that it has none."""
    if not _STARTS_AS_JSON.match(cell):
        return None
    try:
        # Python writes the same lists with single quotes.
        value = json.loads(cell if '"' in cell else cell.replace("'", '"'))
        return list(dict.fromkeys(_labels(value)))
    except (ValueError, RecursionError):
        raise ValueError(
            f"its label {cell[:60]!r} is JSON without a list of names or Label Studio's choices. "
            "Give the column of the classes as data.columns.label"
        ) from None


def _labels(value: Any) -> Iterator[str]:
    if isinstance(value, list):
        for each in value:
            yield from _labels(each)
    elif not isinstance(value, dict):
        yield str(value).strip()
    elif "taxonomy" in value:  # Each entry is a path in a tree of classes.
        yield from ("/".join(each) if isinstance(each, list) else each for each in value["taxonomy"])
    elif keys := [key for key in value if key in ("choices", "result", "value") or key.endswith("labels")]:
        yield from _labels([] if value.get("was_cancelled") else value[keys[0]])
    elif not value.keys() & {"text", "rating", "number"}:  # Label Studio's notes beside the choices
        raise ValueError
