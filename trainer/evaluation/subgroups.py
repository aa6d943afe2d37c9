"""`eval.by`: the scores of the images that share a value in a column of their table."""

import collections
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from trainer.config.train import TrainConfig
from trainer.data.readers.label_map import plain_value
from trainer.data.sources import FileImages, Images, PathBlock
from trainer.evaluation import scoring
from trainer.evaluation.assessment import assess
from trainer.runtime.errors import UserError, first_few, suggest

_FEWEST_GROUPS = 10
_FEWEST_OF_A_CLASS = 5  # groups, for a metric in which each class counts alike
_BLANK = "(blank)"
_PRINTED = 12  # values of one column


def require_columns(images: Images, config: TrainConfig) -> None:
    for name in config.eval.columns if len(images) else ():
        _column(images, name)


def _column(images: Images, name: str) -> PathBlock:
    columns = images.columns if isinstance(images, FileImages) else {}
    alike = [each for each in columns if each.casefold() == name.casefold()]
    if name in columns or len(alike) == 1:
        return columns[name if name in columns else alike[0]]
    if not columns:
        raise UserError(
            "eval.by: it needs a table with further columns. Use data=list, and name the table's path and "
            "label in data.columns."
        )
    raise UserError(
        f"eval.by: the table has no further column {name!r}.{suggest(name, list(columns))} "
        f"It has {first_few(list(map(repr, columns)), 20)}."
    )


def scores_by(
    outputs: Tensor, images: Images, config: TrainConfig, classes: list[str]
) -> dict[str, dict[str, dict[str, Any]]]:
    """By column and then by value. `config` must name its positive class, since the rarer one may vary."""
    return {
        name: {
            value: _scores(outputs[rows], images.subset(rows), config, classes)
            for value, rows in _rows_by_value(_column(images, name)).items()
        }
        for name in config.eval.columns
    }


def _rows_by_value(cells: PathBlock) -> dict[str, Tensor]:
    """Spellings such as AP and ap, or 3 and 3.0, are one value, which goes by the first of them."""
    rows, spellings = collections.defaultdict(list), dict[str, str]()
    for row, cell in enumerate(cells):
        rows[spellings.setdefault(plain_value(cell).casefold(), cell or _BLANK)].append(row)
    return {value: torch.tensor(rows[value]) for value in sorted(rows, key=lambda each: -len(rows[each]))}


def _scores(outputs: Tensor, images: Images, config: TrainConfig, classes: list[str]) -> dict[str, Any]:
    scores = scoring.of_outputs(outputs, images, None, config, classes)
    assert scores.answers
    # A subgroup with one class has no AUC, but still has its other scores.
    headline = next(iter(scores.metrics))
    verdict = assess(scores, config.monitor, classes, config.multilabel)
    known = verdict or assess(scores, headline, classes, config.multilabel) or {}
    groups = known.get("groups", scores.metrics["samples"])
    lacks_a_class = not (verdict and verdict["metric"].startswith("top")) and (
        min((row["groups"] for row in known.get("worst", ())), default=0) < _FEWEST_OF_A_CLASS
        or (len(classes) == 2 and bool(known.get("unscored")))
    )
    return scores.metrics | {
        "images": len(images),
        "groups": groups,
        "score": verdict and verdict["score"],
        "interval": verdict and verdict["interval"],
        "intervals": known.get("intervals", {}),
        "too_small": groups < _FEWEST_GROUPS or lacks_a_class,
    }


def describe(by: dict[str, dict[str, dict[str, Any]]], metric: str) -> Iterator[str]:
    for name, values in by.items():
        for value, row in list(values.items())[:_PRINTED]:
            figure = "undefined"
            if row["interval"]:
                figure = "{:.4f} ({:.4f} to {:.4f})".format(row["score"], *row["interval"])
            groups = f" in {row['groups']} group(s)" if row["groups"] < row["images"] else ""
            mark = ", too few to judge" if row["too_small"] else ""
            yield f"{name}={value}: {metric} {figure}, from {row['images']} image(s){groups}{mark}"
        if len(values) > _PRINTED:
            yield f"{name} has {len(values) - _PRINTED} more values, which are in the report."
