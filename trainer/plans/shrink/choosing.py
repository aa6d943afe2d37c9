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
from trainer.plans.trials import Cost, Tester, Trial, clearly_above
from trainer.runtime.errors import UserError

log = logging.getLogger(__name__)

_STEP = 32  # between the sides that are tried, since most networks halve an image five times
# A larger model loses to a smaller one on images below this side, or below half of the smaller one's.
_USEFUL_SIDE = 96
_MARGIN = 0.9  # of the latency that was asked for. Two timings of one file differ by about the rest.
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

    def __post_init__(self) -> None:
        self._top_side = max(1, round(self.largest_side / _STEP)) * _STEP
        self._has_one_size = bool(self.tester.config.data.image_size)
        self._timings: dict[Candidate, tuple[bytes, float]] = {}

    def best(self, names: tuple[str, ...], training_seconds: float) -> Student | None:
        """By a head on each one's frozen features. If none meets the latency, `fastest` says what would."""
        timed = dict(map(self._grown, list(map(self._one_that_fits, names))))
        self.fastest = min(timed.items(), key=lambda each: each[1])
        fitting = {candidate: ms for candidate, ms in timed.items() if ms <= self.latency_ms}
        for candidate in sorted(fitting, key=lambda each: -each.side):
            if not self.tried or candidate.side >= self._least_side:
                self._try(candidate, fitting[candidate])
        if fitting and not self.tried:
            downloads = "".join(f"\n  hf download timm/{candidate.model}" for candidate in fitting)
            raise UserError(
                "students: those that meet the latency have no cached weights, and none can be downloaded. "
                f"On a machine with a network, run these, and copy the cache of Hugging Face here:{downloads}"
            )

        quickest = min((each.training_seconds for each in self.tried), default=0)
        slowest = max(quickest, training_seconds / _FEWEST_SEEN)
        trainable = list(filter(None, (self._trainable(each, slowest) for each in tuple(self.tried))))
        # A larger model gains more from training, so it wins unless its frozen features are clearly worse.
        least = min((each.trial.loss for each in trainable), default=0)
        alike = [each for each in trainable if each.trial.loss < clearly_above(least)]
        return max(alike, key=lambda each: names.index(str(each.candidate.model)), default=None)

    def untrained(self, candidate: Candidate) -> tuple[Classifier, TrainConfig]:
        data, config = self.tester.data, candidate.config(self.tester.config, self.tester.shapes)
        assert isinstance(config.model, LibraryModel)
        model = dataclasses.replace(config.model, pretrained=False)
        return Classifier.build(model, data.classes, preprocessing_of(config.data, data)), config

    @property
    def _least_side(self) -> float:
        """Once the student with the largest images has been tried."""
        return max(min(_USEFUL_SIDE, self.largest_side), self.tried[0].candidate.side / 2)

    def _one_that_fits(self, name: str) -> Candidate:
        """From the largest size down. A model that fits at no size is returned at the smallest."""
        candidate = Candidate(name, self._top_side)
        while True:
            ms = self._timed(candidate)
            if ms <= _MARGIN * self.latency_ms or candidate.side == _STEP or self._has_one_size:
                return candidate
            # At most all of the time goes with the pixels, so no size between these two can fit.
            side = candidate.side * math.sqrt(self.latency_ms / ms) // _STEP * _STEP
            candidate = candidate._replace(side=max(_STEP, min(int(side), candidate.side - _STEP)))

    def _grown(self, candidate: Candidate) -> tuple[Candidate, float]:
        """With its latency. Other work may have slowed the first timings, so they get a second look."""
        ms, allowed = self._timed(candidate), _MARGIN * self.latency_ms
        while candidate.side < self._top_side and not self._has_one_size:
            larger = candidate._replace(side=candidate.side + _STEP)
            if ms * larger.side / candidate.side > allowed or (slower := self._timed(larger)) > allowed:
                break
            candidate, ms = larger, slower
        return candidate, ms

    def _trainable(self, student: Student, seconds: float) -> Student | None:
        """The student, or its model on smaller images, if that trains on one in so many seconds."""
        if student.training_seconds <= seconds:
            return student
        loading = student.trial.cost.loading
        pixels = max(0, seconds - loading) / (student.training_seconds - loading)
        side = int(student.candidate.side * math.sqrt(pixels)) // _STEP * _STEP
        if side < self._least_side or self._has_one_size:
            return None
        smaller = student.candidate._replace(side=side)
        self._try(smaller, self._timed(smaller))
        return self.tried[-1]

    def _timed(self, candidate: Candidate) -> float:
        """The least of its timings so far."""
        if candidate not in self._timings:
            self._timings[candidate] = self.stopwatch.file_of(*self.untrained(candidate)), math.inf
        file, least = self._timings[candidate]
        self._timings[candidate] = file, min(least, self.stopwatch.quickly(file))
        return self._timings[candidate][1]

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
