"""report.html: one evaluation, and the run that led to it, on one page."""

import base64
import collections
import contextlib
import io
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from trainer.data.sources import FileImages, Images
from trainer.evaluation import assessment, calibration, screening, thresholds
from trainer.evaluation.answers import Answers, ratio
from trainer.evaluation.heat_maps import HeatMaps, overlay
from trainer.evaluation.results import Evaluated, names_by_image, path_of
from trainer.evaluation.tally import Scores
from trainer.reporting import charts
from trainer.reporting.charts import Line
from trainer.reporting.pages import ENLARGED, below, embedded, write_page
from trainer.runtime import environment
from trainer.runtime.errors import UserError, first_few, first_line, log_once

FILE = "report.html"
MISTAKES = 48  # images in the gallery
_WORST = 12  # mistakes that get a larger picture and a heat map
_SECONDS_FOR_HEAT_MAPS = 3  # A slow model gets fewer, so that a timed run still ends on time.
_RECALLS = (0.5, 0.8, 0.9, 0.95, 0.98, 1.0)  # in the table of the trade-off
_SPLITS = {"val": "validation", "test": "test"}
_SIDE = 160  # of a thumbnail, in pixels
_SHORT_PATH = 16  # characters. A longer start that all paths share is shown only once.
_LONGEST_NAME = 300  # characters of a class's name
_LISTED_CLASSES = 2000
_TABLED_CLASSES = 25  # With more, the confusion matrix is a picture.
_CURVES = 8  # of precision against recall
_ROOM_AROUND_SCORES = 0.02
_PAIRS = 15  # of classes that are confused


def write(
    folder: Path,
    evaluated: Evaluated,
    summary: dict[str, Any],
    records: Sequence[dict[str, Any]],
    operators: dict[str, dict[str, int]],
) -> None:
    """`records` are lines of the run's metrics.jsonl, and `operators` counts each one's calls by dtype."""
    config, classes, split = evaluated.config, evaluated.classes, evaluated.split
    scores, images = evaluated.scores, evaluated.images
    answers, verdict = scores.answers, summary["assessment"]
    names = [name[:_LONGEST_NAME] for name in classes]
    # The classes that are present, from the lowest recall up, and then the others.
    order = np.lexsort((scores.per_class["recall"], answers.samples == 0)) if answers else np.arange(0)
    columns = {name: values for name, values in scores.per_class.items() if name != "accuracy"}
    of_images = scores.image_answers
    mistakes = _mistakes(of_images, evaluated, names) if of_images and images else None
    shared = os.path.commonprefix([mistake["path"] for mistake in mistakes or ()])  # noqa: RUF071
    checkpoint = Path(summary.get("checkpoint", ""))
    run_folder = (
        folder if not checkpoint.name else checkpoint.parents[checkpoint.parent.name == "checkpoints"]
    )
    point, scored = summary.get("operating_point"), "held-out" if "folds" in summary else _SPLITS[split]
    models = dict.fromkeys(row["model"] for row in summary.get("folds", ())) or [config.model.shown_name]
    write_page(
        folder / FILE,
        FILE,
        config=config,
        split=split,
        summary=summary,
        checkpoint=checkpoint.name,
        run_name=environment.scrubbed(run_folder.resolve().name),
        model_name=environment.scrubbed(" or ".join(models)),
        data_name=environment.scrubbed(Path(config.data.origin).name),
        metrics=scores.metrics,
        verdict=verdict,
        warnings=list(_warnings(summary, records)),
        scored=scored,
        basis=verdict and assessment.basis(verdict),
        decision=thresholds.sentence(summary, scored) if point or config.eval.has_a_target else None,
        calibrated=calibration.describe(summary["calibration"]) if "calibration" in summary else None,
        point=point and _trade_off_of(point, evaluated),
        classes=names,
        columns=columns,
        listed=order[:_LISTED_CLASSES].tolist(),
        training=_training_charts(records, config.monitor, [heal["step"] for heal in summary["heals"]]),
        quality=_quality_charts(answers, order, names, config.multilabel) if answers else [],
        roc=_roc_chart(answers, order, names, summary) if answers and answers.rivals.size else None,
        shrink=_against_latency(summary["shrink"], config.monitor) if "shrink" in summary else None,
        thresholds=evaluated.thresholds,
        at_thresholds=scores.at_thresholds,
        confusion=_confusion(scores) if answers and not config.multilabel else None,
        wrong=int((of_images.error_score >= 0).sum()) if of_images else None,
        mistakes=mistakes,
        folder=shared[: shared.rfind(os.sep) + 1] if len(shared) > _SHORT_PATH else "",
        operators=operators,
    )


def shows_mistakes(evaluated: Evaluated) -> bool:
    """Whether the page has pictures of mistakes, whose heat maps need `evaluated.classifier`."""
    answers = evaluated.scores.image_answers
    return bool(evaluated.config.eval.thumbnails and answers and (answers.error_score >= 0).any())


def _warnings(summary: dict[str, Any], records: Sequence[dict[str, Any]]) -> Iterator[str]:
    verdict = summary["assessment"] or {}
    if summary["status"] != "completed":
        yield f"The run is {summary['status']}, so these are the best weights so far."
    if verdict and (text := assessment.warning(verdict, records)):
        yield text.replace("report.html shows its mistakes. ", "")
    if leaked := summary.get("leaked"):
        yield f"{leaked:,} image(s) here were also trained on. They are left out, unless data.leaks=keep."
    if unscored := verdict.get("unscored"):
        yield f"{len(unscored):,} class(es) have no image here, and are not scored: {first_few(unscored)}."
    if skipped := summary.get("skipped_images"):
        yield f"{skipped:,} training image(s) could not be read, and were skipped."


def _trade_off_of(point: dict[str, Any], evaluated: Evaluated) -> dict[str, Any]:
    """A chart and a table of the good images that are rejected, for each share of the defects caught."""
    answers = evaluated.scores.answers
    if not (answers and answers.normal_scores.size and point["good"] and point["defects"]):
        return {"chart": None, "rows": []}
    screened = screening.Screening(answers, evaluated.classes, point["normal_class"], evaluated.scores.groups)
    _, caught, rejected = screened.trade_off()
    lines = [
        Line("every threshold", 100 * rejected / screened.good, 100 * caught / screened.defects),
        Line("the one in use", [100 * point["good_rejected"]], [100 * point["defects_caught"]]),
    ]
    return {
        "chart": charts.chart(
            "Defects caught, in %", "good images rejected, in %", lines, (0, 100), (0, 100)
        ),
        "rows": [screened.at(each) for each in dict.fromkeys(map(screened.threshold_for, _RECALLS))],
    }


def _against_latency(shrink: dict[str, Any], monitor: str) -> dict[str, Any]:
    """The score against the latency, for a student and its teacher."""
    points = [
        Line(f"{who}: {shrink[name]}", [shrink[f"{key}latency_ms"]], [shrink[f"{key}score"]])
        for who, name, key in (("student", "model", ""), ("teacher", "teacher", "teacher_"))
    ]
    scores = [point.y[0] for point in points if point.y[0] is not None] or [0]
    span = min(scores) - _ROOM_AROUND_SCORES, max(scores) + _ROOM_AROUND_SCORES
    asked = Line("the latency asked for", [shrink["asked_latency_ms"]] * 2, span, dashed=True)
    slowest = max(line.x[0] for line in (*points, asked))
    return charts.chart(f"{monitor} against latency", "ms", [*points, asked], span, (0, 1.05 * slowest))


def _training_charts(
    records: Sequence[dict[str, Any]], monitor: str, heals: list[int]
) -> list[dict[str, Any]]:
    series = collections.defaultdict(list)
    for record in records:
        name = {"raw": "validation", "ema": "validation, EMA"}.get(record.get("weights", ""), "training")
        series[name].append(record)

    if "training" not in series:  # A frozen model has taken no step.
        return []

    def lines(key: str) -> list[Line]:
        having = {name: rows for name, rows in series.items() if key in rows[0]}
        return [
            Line(name, [r["step"] for r in rows], [r.get(key) for r in rows]) for name, rows in having.items()
        ]

    losses = charts.usual_range([record.get("loss") for record in records])
    panels = [("Loss", "loss", losses)]
    if monitor != "loss":
        panels.append((monitor, monitor, None))
    return [
        charts.chart(title, "step", lines(key), limits, marks=heals)
        for title, key, limits in panels
        if lines(key)
    ]


def _quality_charts(
    answers: Answers, order: np.ndarray, names: list[str], multilabel: bool
) -> list[dict[str, Any]]:
    unit, found = (0.0, 1.0), []
    if answers.rivals.size:
        curves = answers.curves()
        shown = [index for index in order if answers.samples[index]]
        lines = [
            Line(
                f"{names[c]} (AP {curves[c].precision.mean():.3f})",
                np.append(0, curves[c].recall),
                np.append(curves[c].precision[0], curves[c].precision),
            )
            for c in shown[:_CURVES]
        ]
        which = f" of the {_CURVES} classes with the lowest recall" if len(shown) > _CURVES else ""
        found.append(charts.chart(f"Precision{which}", "recall", lines, unit, unit))
    count, total, right = answers.calibration
    error = np.abs(total - right).sum() / count.sum()
    lines = [
        Line("the model", ratio(total, count, np.nan), ratio(right, count, np.nan)),
        Line("perfect", unit, unit, True),
    ]
    what = "has the class" if multilabel else "is right"
    return [
        *found,
        charts.chart(
            f"Calibration: the share that {what} (mean gap {error:.1%})", "score", lines, unit, unit
        ),
    ]


def _roc_chart(
    answers: Answers, order: np.ndarray, names: list[str], summary: dict[str, Any]
) -> dict[str, Any] | None:
    """Of the positive class with its chosen point, or else of the classes with the lowest recall."""
    areas, curves, point = answers.auc(), answers.curves(), summary.get("at_threshold")
    shown = [summary["classes"].index(point["positive_class"])] if point else order.tolist()
    lines = []
    for label in [each for each in shown if not np.isnan(areas[each])][:_CURVES]:
        curve = curves[label]
        # Each image of the class is a step up, which slopes where other images have the same score.
        before = np.sort(answers.rivals[answers.truths[:, 1] == label, 1]) / (
            len(answers.score) - len(curve.recall)
        )
        recall, firsts = np.unique(curve.recall, return_index=True)
        across = np.stack([before[firsts], curve.false_alarms[firsts]], 1).ravel()
        up = np.stack([np.append(0, recall[:-1]), recall], 1).ravel()
        lines.append(Line(f"{names[label]} (AUC {areas[label]:.3f})", [0, *across, 1], [0, *up, 1]))
    if not lines:
        return None
    if point:
        lines.append(Line("the chosen threshold", [1 - point["specificity"]], [point["sensitivity"]]))
    unit = (0.0, 1.0)
    chance = Line("chance", unit, unit, dashed=True)
    return charts.chart("ROC: sensitivity", "1 - specificity", [*lines, chance], unit, unit)


def _confusion(scores: Scores) -> dict[str, Any]:
    answers: Any = scores.answers
    pairs = np.stack([answers.truths[answers.calls[:, 0], 1], answers.calls[:, 1]], 1)
    mixed, counts = np.unique(pairs[pairs[:, 0] != pairs[:, 1]], axis=0, return_counts=True)
    commonest = [
        (*mixed[place].tolist(), int(counts[place])) for place in np.argsort(-counts, kind="stable")[:_PAIRS]
    ]
    view: dict[str, Any] = {"pairs": commonest, "cells": None, "picture": None}
    if scores.confusion is not None:
        cells = scores.confusion.numpy()
        shares = cells / cells.sum(1, keepdims=True).clip(min=1)
        if len(cells) <= _TABLED_CLASSES:
            view["cells"] = [
                list(zip(*row, strict=True)) for row in zip(cells.tolist(), shares.tolist(), strict=True)
            ]
        else:
            # The root keeps a single mistake visible.
            file = io.BytesIO()
            Image.fromarray((255 * (1 - np.sqrt(shares))).astype(np.uint8)).save(file, "png")
            view["picture"] = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return view


def _mistakes(answers: Answers, evaluated: Evaluated, names: list[str]) -> list[dict[str, Any]]:
    images, split, mistakes = evaluated.images, evaluated.split, list[dict[str, Any]]()
    maps = evaluated.classifier and HeatMaps(evaluated.classifier, evaluated.config)
    deadline = time.perf_counter() + _SECONDS_FOR_HEAT_MAPS
    for index in np.lexsort((-answers.loss, -answers.error_score))[:MISTAKES].tolist():
        if answers.error_score[index] < 0:
            continue
        label, predicted = (
            names_by_image(pairs[pairs[:, 0] == index] - [index, 0], 1, names)[0][:_LONGEST_NAME]
            for pairs in (answers.truths, answers.calls)
        )
        picture = heat = None
        with contextlib.suppress(UserError):  # The file may have gone since it was scored.
            if evaluated.config.eval.thumbnails:
                picture = _thumbnail(images, index, ENLARGED if len(mistakes) < _WORST else _SIDE)
            if (
                picture
                and maps
                and len(mistakes) < _WORST
                and (not mistakes or time.perf_counter() < deadline)
            ):
                heat = _heat_map(maps, images.image(index), _class_at_fault(answers, index))
        score = float(answers.error_score[index])
        path = below(path_of(images, index, split), images.root if isinstance(images, FileImages) else "")
        mistakes.append(
            {
                "path": path,
                "label": label,
                "predicted": predicted,
                "score": score,
                "picture": picture,
                "heat": heat,
            }
        )
    return mistakes


def _class_at_fault(answers: Answers, index: int) -> int | None:
    """A class that the image was given wrongly, or else a tag that it was denied."""
    true, called = ({*pairs[pairs[:, 0] == index, 1].tolist()} for pairs in (answers.truths, answers.calls))
    return min(called - true or true - called, default=None)


def _heat_map(maps: HeatMaps, image: Image.Image, label: int | None) -> str | None:
    try:
        return None if label is None else embedded(overlay(image, maps(image, label)), ENLARGED)
    except RuntimeError as error:  # A finished run is worth more than its heat maps.
        log_once(
            f"The report has no heat maps, since the model's backward pass failed ({first_line(error)})."
        )
        return None


def _thumbnail(images: Images, index: int, side: int) -> str:
    if isinstance(images, FileImages):  # A large JPEG decodes much faster at a fraction of its size.
        return embedded(images.image(index, lambda width, height: max(width, height) / side), side)
    return embedded(images.image(index), side)
