"""Says how good a score is: how certain, how far above always giving one answer, and where it fails."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer.config.train import PENALTIES
from trainer.evaluation import divergence, intervals, two_classes
from trainer.evaluation.answers import Answers, macro_averages
from trainer.evaluation.tally import Scores
from trainer.runtime.errors import first_few

log = logging.getLogger(__name__)

_WORST = 5  # classes that are named for their low recall


def assess(scores: Scores, monitor: str, classes: list[str], multilabel: bool) -> dict[str, Any] | None:
    """The monitored score with its interval, its baseline and the weakest classes.

    A loss has no scale to be judged on, so the headline metric stands in for it. `scores` must come from an
    evaluation, since those of a checkpoint lack what intervals are made from.
    """
    metric = next(iter(scores.metrics)) if monitor in PENALTIES else monitor
    answers, score = scores.answers, scores.metrics[metric]
    if answers is None or math.isnan(score):
        return None
    groups, ranges = scores.numbered_groups, {}
    for name, pulls in scores.influences.items():
        if not math.isnan(scores.metrics[name]):
            sizes = intervals.groups_behind(name, answers, groups, multilabel, scores.sides.get(name))
            ranges[name] = intervals.of_score(scores.metrics[name], pulls, groups, sizes)
    penalties = scores.penalties | {"log_loss": answers.loss}
    present, recall = np.flatnonzero(answers.samples), np.array(scores.per_class["recall"])
    worst = present[np.argsort(recall[present], kind="stable")][:_WORST]
    groups_by_class = np.bincount(intervals.shares_of_groups(answers.truths, groups)[0])
    baseline = _baseline(answers, metric, multilabel)
    return {
        "metric": metric,
        "score": score,
        "interval": ranges[metric],
        "intervals": ranges | {name: intervals.of_loss(each, groups) for name, each in penalties.items()},
        "samples": len(groups),
        **({"unit": "group", "images": len(scores.of_images.score)} if scores.of_images else {}),
        "groups": int(groups.max()) + 1,
        "baseline": baseline,
        "commonest": classes[answers.samples.argmax()],
        "barely_beats_baseline": ranges[metric][0] <= baseline or _gains_little(score, baseline),
        "overconfident": divergence.is_worse_than_guessing(answers, multilabel),
        "unscored": [classes[c] for c in np.flatnonzero(answers.samples == 0)],
        "worst": [
            {
                "class": classes[c],
                "recall": float(recall[c]),
                "samples": int(answers.samples[c]),
                "groups": int(groups_by_class[c]),
            }
            for c in worst
        ],
    }


def _gains_little(score: float, baseline: float) -> bool:
    return score - baseline < min((1 - baseline) / 3, baseline / 2) or score <= baseline


def _baseline(answers: Answers, metric: str, multilabel: bool) -> float:
    """The score of a model that gives every image the same answer: the classes, commonest first."""
    samples, images = answers.samples, len(answers.score)
    if metric.startswith("top"):
        return int(np.sort(samples)[::-1][: int(metric.removeprefix("top"))].sum()) / images
    if metric in ("auc", "map"):
        return 0.5 if metric == "auc" else float(samples[samples > 0].mean() / images)
    if metric in two_classes.METRICS:  # One answer for all gives 0 or 1, and a coin gives this.
        return 0.5 if metric == "specificity" or multilabel else 1 / len(samples)
    commonest = np.arange(len(samples)) == samples.argmax()
    return macro_averages(np.stack([samples * commonest, samples, images * commonest]), multilabel)[metric]


def describe(assessment: dict[str, Any]) -> str:
    low, high = assessment["interval"]
    worst = ", ".join(
        f"{row['class']} {row['recall']:.1%} "
        f"({round(row['recall'] * row['samples'])} of {row['samples']}{in_groups(row)})"
        for row in assessment["worst"]
    )
    text = (
        f"{assessment['metric']} is {assessment['score']:.4f}, with a 95% interval of {low:.4f} to "
        f"{high:.4f}{basis(assessment)}. Always answering {assessment['commonest']!r}, the commonest "
        f"class, scores a baseline of {assessment['baseline']:.4f}.\nLowest recall: {worst}."
    )
    if unscored := assessment.get("unscored"):
        text += f"\nMeans over the classes leave out those with no image: {first_few(unscored)}."
    return text


def basis(assessment: dict[str, Any]) -> str:
    """Words to follow an interval, which say what it rests on. Empty if each image stands alone."""
    if "unit" in assessment:
        return f", from {assessment['samples']} groups, each scored once, of {assessment['images']} images"
    return f", from {assessment['samples']} images{in_groups(assessment)}" if in_groups(assessment) else ""


def in_groups(counted: dict[str, Any]) -> str:
    """Words to follow a count of images, as in ` in 3 groups`. Empty if each image stands alone."""
    groups = counted.get("groups")
    if groups == counted.get("samples") or groups is None:
        return ""
    return f" in {groups} groups" if groups > 1 else " in 1 group"


def warning(assessment: dict[str, Any], records: Sequence[dict[str, Any]] = ()) -> str | None:
    """What is wrong with the model, if anything. `records` are the lines of its run's metrics.jsonl."""
    blow_up = divergence.blow_up(records)
    if not assessment["barely_beats_baseline"]:
        if blow_up and blow_up.lasts:
            return f"{blow_up.verdict} The last weights are of no use, but the best ones beat the baseline."
        return None
    how = "barely beats" if assessment["score"] > assessment["baseline"] else "does not beat"
    if not _gains_little(assessment["score"], assessment["baseline"]):
        how, advice = "is not shown to beat", "Score it on more images, or on more groups of them."
    elif blow_up:
        advice = blow_up.verdict
    elif assessment.get("overconfident"):
        advice = "Its loss is far above that of guessing: it has overfitted, or optimizer.lr is too high."
    else:
        advice = "Train longer, or for rare classes try data.sampler=balanced."
    return (
        f"The model {how} the baseline of always answering {assessment['commonest']!r}. "
        f"report.html shows its mistakes. {advice}"
    )


def announce(
    assessment: dict[str, Any] | None,
    warning_level: int = logging.WARNING,
    records: Sequence[dict[str, Any]] = (),
) -> None:
    if assessment:
        log.info(describe(assessment))
        if text := warning(assessment, records):
            log.log(warning_level, text)
