"""Writes the files of `infer`, an image at a time."""

import itertools
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from trainer.data.images import reading_of
from trainer.evaluation.heat_maps import HeatMaps, overlay
from trainer.inference.inputs import GivenImages
from trainer.inference.predictions import Answer, Predictor
from trainer.reporting import spreadsheets
from trainer.reporting.spreadsheets import as_text
from trainer.runtime.files import replacing, to_json

_FIRST_COLUMNS = ("path", "predicted")
_LONGEST_STEM = 50  # characters, so that a name fits in 255 bytes


def write_jsonl(path: Path, answers: Iterable[Answer], classes: Sequence[str]) -> None:
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        file.writelines(to_json(answer.record(classes)) for answer in answers)


def write_csv(path: Path, answers: Iterable[Answer], classes: Sequence[str]) -> None:
    answers = iter(answers)
    first = next(answers)
    last_columns = ("novelty", "unknown") if first.novelty else ()
    columns = [
        f"{name} (class)" if name in _FIRST_COLUMNS + last_columns else as_text(name) for name in classes
    ]
    rows = (
        [
            as_text(each.path or ""),
            as_text("|".join(classes[label] for label in each.labels)),
            *each.scores.tolist(),
            *(each.novelty or ()),
        ]
        for each in itertools.chain([first], answers)
    )
    spreadsheets.write_csv(path, [*_FIRST_COLUMNS, *columns, *last_columns], rows)


def overlay_names(paths: Sequence[str]) -> list[str]:
    """Each file's own name. Where several share one, the line of the predictions goes before it."""
    stems = [Path(path).stem[:_LONGEST_STEM] for path in paths]
    is_unique = len({unicodedata.normalize("NFC", stem).casefold() for stem in stems}) == len(stems)
    return [f"{stem}.jpg" if is_unique else f"{line}-{stem}.jpg" for line, stem in enumerate(stems, 1)]


def saving_overlays(
    files: Sequence[Path], answers: Iterable[Answer], predictor: Predictor
) -> Iterator[Answer]:
    """Passes the answers on, and writes each image with the heat map of its best label."""
    wanted, reading = predictor.classifier.preprocessing, reading_of(predictor.config.data)
    maps = HeatMaps(predictor.classifier, predictor.config)
    for file, answer in zip(files, answers, strict=True):
        if answer.path and not answer.error:
            image = GivenImages([answer.path], wanted.channels, reading).image(0)
            heat = maps(image, answer.labels[0] if answer.labels else int(answer.scores.argmax()))
            with replacing(file) as scratch:
                overlay(image, heat).save(scratch, "jpeg", quality=90)
        yield answer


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
