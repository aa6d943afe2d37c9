"""Simulates clustered coin flips: how often intervals hold the truth, and equal recipes get a winner.

python -m benchmarks.intervals [DRAWS]
"""

import io
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trainer.config.train import parse_train_config
from trainer.evaluation.assessment import assess
from trainer.evaluation.tally import Scores, Tally
from trainer.reporting import ranking
from trainer.reporting.tables import text_table

METRICS = ("top1", "f1", "precision", "recall", "auc", "map", "log_loss")
_POPULATION = 60_000  # images, whose score stands for the truth


@dataclass(frozen=True)
class Study:
    """Validation sets in which each group has one label, and a model that is off by a group's own luck."""

    groups: tuple[int, ...]  # of each class. For tags: those with each tag, and last the number of all groups
    size: int = 5  # images in a group, on average
    uneven: bool = False
    shared: float = 0.7  # the share of the noise's variance that a group's images have in common
    skill: float = 1.0  # what the true class's logit gains, in standard deviations of the noise
    tags: bool = False

    def images(self, generator: np.random.Generator, times: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Each image's group, and its classes as a row of truth values."""
        counts = times * np.array(self.groups)
        if self.tags:
            labels = np.stack([generator.permutation(counts[-1]) < count for count in counts[:-1]], 1)
        else:
            labels = np.repeat(np.eye(len(counts), dtype=bool), counts, 0)
        sizes = generator.geometric(1 / self.size, len(labels)) if self.uneven else self.size
        groups = np.repeat(np.arange(len(labels)), sizes)
        return groups, labels[groups]

    def noise(self, generator: np.random.Generator, groups: np.ndarray, classes: int) -> np.ndarray:
        common = generator.normal(size=(groups[-1] + 1, classes))[groups]
        return self.shared**0.5 * common + (1 - self.shared) ** 0.5 * generator.normal(size=common.shape)

    def scorer(self, metrics: list[str]) -> Callable[[np.ndarray, np.ndarray, np.ndarray], Scores]:
        values: dict[str, Any] = {
            "data": {"name": "list", "root": ".", "multilabel": self.tags},
            "model": {"source": "small_cnn"},
            "loss": {"name": "auto"},
            "optimizer": {"name": "adamw", "lr": 1},
            "schedule": {"name": "constant"},
            "eval": {"metrics": metrics},
        }
        config = parse_train_config(values)

        def scored(outputs: np.ndarray, true: np.ndarray, groups: np.ndarray) -> Scores:
            tally = Tally(config, None, torch.device("cpu"), len(groups), io.BytesIO(), None)
            labels = torch.from_numpy(true).float() if self.tags else torch.from_numpy(true.argmax(1))
            tally.add(torch.from_numpy(outputs).float(), labels)
            return tally.scores(groups)

        return scored

    def assessed(self, scores: Scores) -> dict[str, Any]:
        classes = list(map(str, range(len(scores.per_class["samples"]))))
        return assess(scores, "map" if self.tags else "top1", classes, self.tags) or {}


STUDIES = {
    "100 single images": Study((50, 50), size=1),
    "4 groups": Study((2, 2), size=20),
    "10 groups, uneven": Study((5, 5), size=10, uneven=True),
    "10 groups, nearly always right": Study((5, 5), size=20, shared=0.95, skill=2.0),
    "30 groups, pure coin flips": Study((15, 15), uneven=True, shared=1.0, skill=0.0),
    "30 groups of unrelated images": Study((15, 15), size=10, shared=0.0),
    "200 groups, uneven": Study((100, 100), uneven=True),
    "one positive group of 15": Study((1, 14), uneven=True),
    "3 positive groups of 100": Study((3, 97), uneven=True, skill=2.0),
    "5 classes, of 2 to 40 groups": Study((2, 4, 8, 20, 40), uneven=True, skill=2.0),
    "20 classes, of 3 groups each": Study((3,) * 20, skill=2.5),
    "tags on 2, 10 and 30 of 60 groups": Study((2, 10, 30, 60), uneven=True, skill=2.0, tags=True),
}


def coverage(study: Study, draws: int) -> dict[str, tuple[float, float]]:
    """For each metric: the share of intervals that hold the truth, and their width over the least."""
    generator, scored = np.random.default_rng(0), study.scorer(["f1", "precision", "recall", "auc"])

    def draw(times: int) -> tuple[Scores, dict[str, float]]:
        groups, true = study.images(generator, times)
        outputs = study.skill * (true - 0.5) + study.noise(generator, groups, true.shape[1])
        scores = scored(outputs, true, groups)
        assert scores.answers
        return scores, scores.metrics | {"log_loss": float(scores.answers.loss.mean())}

    truth = draw(_POPULATION // len(study.images(generator)[0]))[1]
    drawn = [(study.assessed(scores)["intervals"], values) for scores, values in map(draw, [1] * draws)]
    found = {}
    for name in drawn[0][0]:
        low, high = np.array([intervals[name] for intervals, _ in drawn]).T
        least = np.ptp(np.quantile([values[name] for _, values in drawn], [0.025, 0.975]))
        found[name] = ((low <= truth[name]) & (truth[name] <= high)).mean(), np.median(high - low) / least
    return found


@dataclass(frozen=True)
class Contest:
    """Recipes that share half of their errors on the same images, and whose skill varies with each run."""

    study: Study
    recipes: int = 2
    folds: int = 1
    seeds: int = 1
    luck: float = 0.05  # the standard deviation of a run's skill

    def winners(self, draws: int, lead: float = 0.0) -> float:
        """The share of draws with a winner, when the first recipe has `lead` more skill than the others."""
        generator, scored = np.random.default_rng(0), self.study.scorer([])
        won = 0
        for _ in range(draws):
            jobs = [job for fold in range(self.folds) for job in self._jobs(generator, scored, fold, lead)]
            said = ranking.verdicts(jobs, ["recipe", "data.fold", "seed"], "top1", "job")
            won += any(each.startswith("The winner") for each in said)
        return won / draws

    def _jobs(
        self, generator: np.random.Generator, scored: Callable[..., Scores], fold: int, lead: float
    ) -> list[dict[str, Any]]:
        groups, true = self.study.images(generator)
        jobs, of_images = [], self.study.noise(generator, groups, true.shape[1])
        for recipe in range(self.recipes):
            of_recipe = self.study.noise(generator, groups, true.shape[1])
            for seed in range(self.seeds):
                noise = 0.5**0.5 * of_images + 0.5 * (of_recipe + self.study.noise(generator, groups, 2))
                skill = self.study.skill + lead * (recipe == 0) + self.luck * generator.normal()
                scores = scored(skill * true + noise, true, groups)
                settings = {"recipe": recipe, "data.fold": fold, "seed": seed}
                job = {"number": 0, "overrides": settings, "images": f"fold {fold}", "val": scores.metrics}
                jobs.append(job | {"assessment": self.study.assessed(scores)})
        return jobs


_FEW = Study((7, 7), uneven=True)
_MANY = Study((100, 100), uneven=True)
CONTESTS = {
    "one set of 14 groups": Contest(_FEW),
    "one set of 200 groups": Contest(_MANY),
    "one set of 2,000 images": Contest(Study((1000, 1000), size=1)),
    "the same, best of 8": Contest(Study((1000, 1000), size=1), recipes=8),
    "2 seeds that differ widely": Contest(_MANY, seeds=2, luck=0.4),
    "5 seeds": Contest(_MANY, seeds=5),
    "3 seeds that differ widely, best of 5": Contest(_MANY, recipes=5, seeds=3, luck=0.4),
    "2 folds of 200 groups, runs differ widely": Contest(_MANY, folds=2, luck=0.4),
    "5 folds of 14 groups": Contest(_FEW, folds=5),
    "5 folds of 200 groups, best of 4": Contest(_MANY, recipes=4, folds=5),
}
CLEAR_LEAD = 1.5  # It takes top-1 from 76% to 96%.


def main(draws: int) -> None:
    rows = [["Share that holds the truth (width over the least)", *METRICS]]
    for name, study in STUDIES.items():
        found = coverage(study, draws)
        rows.append([name, *("{:.0%} ({:.1f})".format(*found[m]) if m in found else "-" for m in METRICS)])
    print(text_table(rows), flush=True)
    rows = [["Share with a winner", "equal recipes", "96% against 76%"]]
    for name, contest in CONTESTS.items():
        rows.append([name, f"{contest.winners(draws):.1%}", f"{contest.winners(draws // 5, CLEAR_LEAD):.0%}"])
    print(text_table(rows))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
