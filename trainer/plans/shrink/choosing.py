"""Chooses the student: each model at the largest size that meets the latency, and the best of those."""

import dataclasses
import logging
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trainer.config.model import LibraryModel
from trainer.config.train import TrainConfig
from trainer.models.classifier import Classifier, preprocessing_of
from trainer.models.pretrained import NotFetchedError
from trainer.plans.candidates import Candidate
from trainer.plans.shrink.timing import Stopwatch
from trainer.plans.trials import Cost, Tester, Trial
from trainer.runtime.errors import UserError

log = logging.getLogger(__name__)

_STEP = 32  # between the sides that are tried, since most networks halve an image five times
_USEFUL_SIDE = 96  # A larger model on smaller images than this loses to a smaller model.
_MARGIN = 0.92  # of the latency that was asked for. Two timings of one file differ by about the rest.
_SAMPLE = 512  # images that students are compared on
_SHARE_FOR_A_TRIAL = 0.02  # of the time
_FEWEST_FOR_A_TRIAL = 128
_TRAINING = 3.5  # the time of training on an image, over that of computing its features
_FEWEST_SEEN = 5000  # A student that cannot be shown this many images in the time is too slow to train.


class Student(NamedTuple):
    candidate: Candidate
    latency_ms: float
    trial: Trial

    @property
    def training_seconds(self) -> float:
        """For one image."""
        return self.trial.cost.loading + _TRAINING * self.trial.cost.computing

    def in_a_summary(self) -> dict[str, Any]:
        return self.trial.in_a_summary() | {"latency_ms": self.latency_ms}


@dataclass
class Choice:
    tester: Tester
    stopwatch: Stopwatch
    latency_ms: float
    largest_side: int
    tried: list[Student] = field(default_factory=list)

    def best(self, names: tuple[str, ...], training_seconds: float) -> Student | None:
        """By a head on each one's frozen features. If none meets the latency, `fastest` says what would."""
        timed = dict(map(self._largest_that_fits, names))
        self.fastest = min(timed.items(), key=lambda each: each[1])
        fitting = {candidate: ms for candidate, ms in timed.items() if ms <= self.latency_ms}
        for candidate in sorted(fitting, key=lambda each: -each.side):
            if not self.tried or candidate.side >= min(_USEFUL_SIDE, self.largest_side):
                self._try(candidate, fitting[candidate])
        if fitting and not self.tried:
            downloads = "".join(f"\n  hf download timm/{candidate.model}" for candidate in fitting)
            raise UserError(
                "students: those that meet the latency have no cached weights, and none can be downloaded. "
                f"On a machine with a network, run these, and copy the cache of Hugging Face here:{downloads}"
            )

        def shortfall(student: Student) -> float:
            return max(0, _FEWEST_SEEN * student.training_seconds - training_seconds)

        return min(self.tried, key=lambda each: (shortfall(each), each.trial.loss), default=None)

    def untrained(self, candidate: Candidate) -> tuple[Classifier, TrainConfig]:
        data, config = self.tester.data, candidate.config(self.tester.config, self.tester.shapes)
        assert isinstance(config.model, LibraryModel)
        model = dataclasses.replace(config.model, pretrained=False)
        return Classifier.build(model, data.classes, preprocessing_of(config.data, data)), config

    def _largest_that_fits(self, name: str) -> tuple[Candidate, float]:
        """With its latency. A model that fits at no size is returned at the smallest."""
        candidate, wanted = Candidate(name, max(1, round(self.largest_side / _STEP)) * _STEP), self.latency_ms
        while True:
            ms = self.stopwatch.of_model(*self.untrained(candidate))
            if ms <= _MARGIN * wanted or candidate.side == _STEP or self.tester.config.data.image_size:
                return candidate, ms
            # At most all of the time goes with the pixels, so no size between these two can fit.
            side = candidate.side * math.sqrt(wanted / ms) // _STEP * _STEP
            candidate = candidate._replace(side=max(_STEP, min(int(side), candidate.side - _STEP)))

    def _try(self, candidate: Candidate, ms: float) -> None:
        seconds = _SHARE_FOR_A_TRIAL * 60 * (self.tester.config.train.minutes or 0)

        def images_for(cost: Cost) -> int:
            """The first trial sets the sample's size."""
            return (
                self.tried[0].trial.images
                if self.tried
                else max(_FEWEST_FOR_A_TRIAL, int(seconds / cost.image))
            )

        try:
            trial = self.tester.trial(candidate, _SAMPLE, images_for)
        except NotFetchedError as error:
            log.warning(f"{candidate.model} is left out: its weights cannot be had ({error.cause}).")
            return
        assert isinstance(trial, Trial)
        self.tried.append(Student(candidate, ms, trial))
        log.info(f"{trial.described(self.tester.config)}, and {ms:.3g} ms")
