"""Writes the files of `infer`, an image at a time."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from trainer.inference.predictions import Answer
from trainer.reporting import spreadsheets
from trainer.reporting.spreadsheets import as_text
from trainer.runtime.files import replacing, to_json

_FIRST_COLUMNS = ("path", "predicted")


def write_jsonl(path: Path, answers: Iterable[Answer], classes: Sequence[str]) -> None:
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        file.writelines(to_json(answer.record(classes)) for answer in answers)


def write_csv(path: Path, answers: Iterable[Answer], classes: Sequence[str]) -> None:
    columns = [f"{name} (class)" if name in _FIRST_COLUMNS else as_text(name) for name in classes]
    rows = (
        [as_text(path or ""), as_text("|".join(classes[label] for label in labels)), *scores.tolist()]
        for path, labels, scores, *_ in answers
    )
    spreadsheets.write_csv(path, [*_FIRST_COLUMNS, *columns], rows)


def saving_embeddings(path: Path, answers: Iterable[Answer], count: int) -> Iterator[Answer]:
    """Passes `count` answers on, and leaves their embeddings as the rows of a .npy file."""
    with replacing(path) as scratch, scratch.open("wb") as file:
        for index, answer in enumerate(answers):
            row = np.asarray(answer.embedding, "<f4")
            if index == 0:
                header = {"descr": "<f4", "fortran_order": False, "shape": (count, len(row))}
                np.lib.format.write_array_header_1_0(file, header)
            file.write(row.tobytes())
            yield answer
