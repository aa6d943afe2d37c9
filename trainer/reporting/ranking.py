"""Sorts runs into recipes, finds which of those compare, and says whether one has won."""

import collections
from collections.abc import Hashable, Iterator
from typing import Any

from trainer.config.train import PENALTIES
from trainer.reporting import leads

Job = dict[str, Any]  # as `sweep_table.job_of` makes it

SPLITTING_KEYS = ("data.fold", "data.split_seed")
_REPEATING_KEYS = ("seed", *SPLITTING_KEYS)  # Runs that differ only in these repeat one recipe.
_KEEP_THE_IMAGES = """
    image_size multi_scale mean std workers cache train_transforms eval_transforms mix intensity_range sampler
    channels max_unreadable fast_decode page bands background decoding
""".split()


def shortened(value: Any) -> str:
    """A long value is cut to its two ends, where paths and lists differ. The CSV file has all of it."""
    text = "null" if value is None else str(value)
    return text if len(text) <= 48 else f"{text[:20]}...{text[-25:]}"


def describe_settings(job: Job, keys: list[str]) -> str:
    return " ".join(f"{key}={shortened(job['overrides'].get(key))}" for key in keys)


def chooses_images(key: str) -> bool:
    """Whether another value of this setting may give other validation images, or other labels."""
    section, _, rest = key.partition(".")
    return key == "eval.unit" or (section == "data" and rest.partition(".")[0] not in _KEEP_THE_IMAGES)


def verdicts(jobs: list[Job], swept: list[str], metric: str, noun: str) -> Iterator[str]:
    """The sentences that rank completed jobs by the metric. `swept` has the keys in which they differ."""
    jobs = [job for job in jobs if job["val"].get(metric) is not None]
    keys = [key for key in swept if key not in _REPEATING_KEYS]
    recipes: dict[Hashable, dict[Hashable, tuple[Job, leads.Score]]] = collections.defaultdict(dict)
    for job, images in zip(jobs, _validation_sets(jobs), strict=True):
        score, settings = _score(job, metric, images), job["overrides"]
        # Runs with the same settings, seed and images count once, since they are no independent repeats.
        recipe = tuple(settings.get(key) for key in keys)
        if not any(key in swept for key in _REPEATING_KEYS):  # Equal settings may have met other images.
            recipe += (score.images,)
        if not swept:  # These runs were set side by side for another reason, such as a change of code.
            recipe += (job["number"],)
        recipes[recipe].setdefault((score.images, settings.get("seed")), (job, score))
    families = collections.defaultdict(list)
    for runs in recipes.values():
        families[frozenset(score.images for _, score in runs.values())].append(
            _Recipe(list(runs.values()), keys, noun)
        )
    if len(families) > 1:
        what = "images or with different losses" if metric == "loss" else "images"
        parts = "; ".join(", ".join(each.numbers for each in family) for family in families.values())
        yield f"These {noun}s were scored on different {what}, and are not ranked together: {parts}."
    for family in families.values():
        if len(family) > 1:
            yield _verdict(family, metric)
        elif len(families) == 1 and len(jobs) > 1:
            yield f"The {noun}s repeat one recipe, with {family[0].result(metric)}."


def _validation_sets(jobs: list[Job]) -> list[Hashable]:
    """A value for each job, which is equal for those that were scored on the same images and labels.

    Runs of earlier releases, and those on a user's own data set, do not record that. Their `data` settings
    and their count of images stand in, unless other runs show that those met more than one set.
    """
    described = [
        (
            job["val"].get("samples"),
            frozenset(each for each in job["overrides"].items() if chooses_images(each[0])),
        )
        for job in jobs
    ]
    known = collections.defaultdict(set)
    for job, description in zip(jobs, described, strict=True):
        if job.get("images"):
            known[description].add(job["images"])
    stand_ins = [next(iter(known[each])) if len(known[each]) == 1 else each for each in described]
    return [job.get("images") or stand_in for job, stand_in in zip(jobs, stand_ins, strict=True)]


def _score(job: Job, metric: str, images: Hashable) -> leads.Score:
    samples, assessment = job["val"].get("samples"), job.get("assessment") or {}
    grain = 1 / assessment.get("groups", samples) if samples else 0.0
    intervals = assessment.get("intervals") or {assessment.get("metric"): assessment.get("interval")}
    if "unit" in assessment:
        images = (images, assessment["unit"], samples)
    if metric not in PENALTIES:
        return leads.Score(job["val"][metric], images, intervals.get(metric), grain)
    if metric == "loss":
        images = (images, job.get("loss_settings"))
    interval = intervals.get("log_loss" if metric == "loss" else metric)
    return leads.Score(-job["val"][metric], images, interval and (-interval[1], -interval[0]), grain)


class _Recipe:
    """The runs that share all settings but those that repeat."""

    def __init__(self, runs: list[tuple[Job, leads.Score]], keys: list[str], noun: str) -> None:
        settings = describe_settings(runs[0][0], keys)
        self.scores = [score for _, score in runs]
        self.only_job = runs[0][0] if len(runs) == 1 else {}
        self.numbers = "+".join(str(job["number"]) for job, _ in runs)
        self.name = settings if len(runs) > 1 else f"{noun} {self.numbers}"
        self.settings = "" if len(runs) > 1 or not settings else f": {settings}"

    def is_clearly_above(self, rival: "_Recipe", metric: str) -> bool:
        """`compare` gives each run its paired differences, which say more than two intervals do."""
        paired = self.only_job.get("paired", {}).get(rival.only_job.get("number"), {}).get(metric)
        return paired["is_clear"] if paired else leads.is_clear(self.scores, rival.scores)

    def result(self, metric: str) -> str:
        mean = leads.mean(self.scores) * (-1 if metric in PENALTIES else 1)
        if len(self.scores) == 1:
            return f"{metric} {mean:.4f}"
        return f"a mean {metric} of {mean:.4f} over {len(self.scores)} runs"


def _verdict(family: list[_Recipe], metric: str) -> str:
    leader, *rivals = sorted(family, key=lambda each: leads.mean(each.scores), reverse=True)
    close = [each.name for each in rivals if not leader.is_clearly_above(each, metric)]
    if not close:
        return f"The winner is {leader.name}, with {leader.result(metric)}{leader.settings}"
    return (
        f"There is no clear lead: {leader.name} comes first, with {leader.result(metric)}, but is within "
        f"chance of {'; '.join(close)}. More seeds, folds or validation images may tell them apart."
    )
