"""metrics.jsonl, which has one record for each training log line and each evaluation of a run."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainer.runtime.files import cannot_write, replacing, to_json

FILE = "metrics.jsonl"
COUNTS = ("samples", "leaked")  # of images. They stand beside the scores, but are no metrics.
_PLOTTED_LINES = 4000


def append(folder: Path, record: dict[str, Any]) -> None:
    try:
        with (folder / FILE).open("a", encoding="utf-8") as file:
            file.write(to_json(record))
    except OSError as error:
        raise cannot_write(folder / FILE, error) from None


def rewind(folder: Path, step: int, renumbered: int, evaluation_due: bool) -> None:
    """Drops the records after the checkpoint of `step`, since a resumed run does that work again.

    That step is now called `renumbered`, if the length of an epoch has changed.
    """
    with replacing(folder / FILE) as scratch, scratch.open("w", encoding="utf-8") as file:
        for record in read_records(folder):
            is_repeated = evaluation_due and record["split"] == "val" and record["step"] == step
            if record["step"] <= step and not is_repeated:
                file.write(to_json({**record, "step": record["step"] * renumbered // max(1, step)}))


def read_records(folder: Path) -> Iterator[dict[str, Any]]:
    """One at a time, so that a long run holds none. Lines that a crash left incomplete are skipped."""
    with contextlib.suppress(FileNotFoundError), (folder / FILE).open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):
                if isinstance(record := json.loads(line), dict) and "step" in record:
                    yield record


def thinned_records(folder: Path) -> list[dict[str, Any]]:
    """Every evaluation, and as many training records as a chart can show."""
    stride = 1 + sum(1 for _ in read_records(folder)) // _PLOTTED_LINES
    return [r for index, r in enumerate(read_records(folder)) if index % stride == 0 or r["split"] == "val"]
