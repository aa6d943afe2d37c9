"""Decides which candidates there is time to try, and how the best of them uses the time that is left."""

import contextlib
import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

from trainer.config.auto import Auto
from trainer.evaluation import thresholds
from trainer.features.frozen import CHUNK
from trainer.models.pretrained import NotFetchedError
from trainer.plans import shapes
from trainer.plans.candidates import Candidate, leaves_the_fit_open, outline
from trainer.plans.trials import Cost, Tester, Trial, clearly_above
from trainer.runs import folders
from trainer.runtime.errors import UserError

log = logging.getLogger(__name__)

_SAMPLE = 512  # images that candidates are compared on, or more if there are many classes
_SAMPLE_PER_CLASS = 8
_SHARE_FOR_A_FIRST_TRIAL = 0.3  # of the time
_SHARE_FOR_FEATURES = 0.8  # of a fold's time
# Images are made smaller than usual only so that this many fit in the time.
_FEWEST = 1000
_FEWEST_PER_CLASS = 10
# They are made larger, or the model is, only if this many still fit.
_ENOUGH = 5000
_ENOUGH_PER_CLASS = 100
_SECONDS_TO_CLOSE = 6  # for the head, the checkpoints, the report, and the start and the end of Python
_BUILDS_IN_A_RUN = 3  # A run builds its model, tries it and saves it, in about the time of this many builds.
_FP32_PASS = 2.5  # the time of the pass that chooses thresholds, over that of a pass in 16 bits
_TRAINING = 3.5  # the time of training on an image, over that of computing its features
_WORTH_A_RESTART = 0.3  # the share of the time that must go to the network, for smaller images to help
# Less fine-tuning than this did not beat the frozen network, and few validation images cannot show a loss.
_FEWEST_EPOCHS = 1.5
_FEWEST_TO_FINE_TUNE = 1000  # images


def size_for_folds(tester: Tester) -> tuple[int, int] | None:
    """One size for the models of all folds. Only the time decides it, since any label is some fold's own.

    It is the largest, up to the usual one, at which a fold can try each family and fit its head.
    """
    config, data, auto = tester.config, tester.data, tester.config.auto
    assert auto and config.train.minutes
    firsts, first_side = [family[0] for family in auto.models or [(None,)]], tester.shapes.first_side
    for name in (*firsts, *(auto.fallbacks if auto.models else ())):
        with contextlib.suppress(NotFetchedError):
            outcome = tester.trial(Candidate(name, first_side), CHUNK, lambda cost: 0)
            break
    else:
        return None  # The first fold's search says which weights to get.
    cost = outcome.cost if isinstance(outcome, Trial) else outcome
    images = min(len(data.train), _FEWEST) + (len(firsts) - 1) * min(len(data.train), _SAMPLE) + len(data.val)
    spare = 60 * config.train.minutes - _SECONDS_TO_CLOSE - (len(firsts) + _BUILDS_IN_A_RUN) * cost.building
    each = _SHARE_FOR_FEATURES * spare / images - cost.loading
    sides = (side for side in shapes.SIDES if side <= shapes.USUAL_SIDE)
    fitting = [side for side in sides if cost.computing * (side / first_side) ** 2 <= each]
    models = [Candidate(name, first_side).config(config, tester.shapes).model for name in firsts]
    # A vision transformer needs whole patches, and other networks take any size.
    multiple = min(outline(model).patch for model in models)
    return tester.shapes.size(max(fitting, default=shapes.SIDES[0]), multiple)


@dataclass
class Search:
    """Every trial leaves time for a run with its candidate, and for one with the best before it."""

    tester: Tester
    auto: Auto
    limit: float  # the seconds of the whole command
    opening: float  # the seconds that opening the data takes, which the run does again
    trials: list[Trial]
    on_trial: Callable[[], None]

    def __post_init__(self) -> None:
        data, config = self.tester.data, self.tester.config
        self._images, classes = len(data.train), len(data.classes)
        if config.train.fit_head is not True:
            self._images = min(self._images, config.train.fit_head)
        self._enough = min(self._images, max(_ENOUGH, _ENOUGH_PER_CLASS * classes))
        self._fewest = min(self._images, max(_FEWEST, _FEWEST_PER_CLASS * classes))
        sample = -(-max(_SAMPLE, _SAMPLE_PER_CLASS * classes) // CHUNK) * CHUNK
        self._largest_sample = self._images if self._images < 1.5 * sample else sample
        again = len(data.val) + (len(data.train) if config.data.folds else 0)  # to choose the thresholds
        has_thresholds = thresholds.applies(data.classes, config) and not folders.is_pooled(config.output_dir)
        self._scored = len(data.val) + (_FP32_PASS * again if has_thresholds else 0)
        self._missing: dict[str | None, UserError] = {}

    @property
    def best(self) -> Trial:
        return functools.reduce(self._better, self.trials)

    def _better(self, earlier: Trial, later: Trial) -> Trial:
        """A step that nearly always helps is taken unless it is clearly worse. Any other must be better."""
        is_usual = later.candidate in self._usual_steps(earlier.candidate)
        bar = clearly_above(earlier.loss) if is_usual else earlier.loss
        return later if later.loss < bar else earlier

    def run(self) -> None:
        for family in self.auto.models or [(None,)]:
            self._start_with_one_of(family)
        if not self.trials:
            self._start_with_one_of(self.auto.fallbacks if self.auto.models else ())
        if not self.trials:
            raise self._no_weights()
        passed = set()
        while untried := [each for each in self._steps_from(self.best.candidate) if each not in passed]:
            passed.add(untried[0])
            self._try(untried[0], self._enough)

    def images_for_the_head(self) -> int:
        """All that there is time for. Those of the sample cost nothing more."""
        best = self.best
        spare = self._seconds_left() - self._closing(best.cost)
        return min(self._images, best.images + max(0, int(spare / best.cost.image)) // CHUNK * CHUNK)

    def fine_tuning_may_help(self) -> bool:
        if self._images < _FEWEST_TO_FINE_TUNE:
            return False
        best = self.best
        head = (self._images - best.images) * best.cost.image
        epoch = self._images * (best.cost.loading + _TRAINING * best.cost.computing)
        evaluation = len(self.tester.data.val) * best.cost.image + 2 * _BUILDS_IN_A_RUN * best.cost.building
        return self._seconds_left() > self._closing(best.cost) + head + _FEWEST_EPOCHS * epoch + evaluation

    def _start_with_one_of(self, names: tuple[str | None, ...]) -> None:
        """Tries the first of these models whose weights can be had."""
        for name in names:
            if not self.trials:
                self._first_trial(Candidate(name, self.tester.shapes.first_side))
            else:
                self._try(Candidate(name, self.trials[0].candidate.side), self._fewest)
            if name not in self._missing:
                return

    def _first_trial(self, candidate: Candidate) -> None:
        """It sets the sample's size. Its images are made smaller until enough of them fit in the time."""
        smaller = [
            side for side in shapes.SIDES if side < candidate.side and not self.tester.config.data.image_size
        ]
        left = self._seconds_left()

        def images_for(cost: Cost) -> int:
            needed = cost.building + self._closing(cost) + self._fewest * cost.image
            would_help = cost.computing * (self._fewest + self._scored) > _WORTH_A_RESTART * needed
            if smaller and needed > left and would_help:
                return 0
            affordable = int(_SHARE_FOR_A_FIRST_TRIAL * self.limit / cost.image) // CHUNK * CHUNK
            return min(self._largest_sample, max(CHUNK, affordable))

        if isinstance(cost := self._outcome(candidate, self._largest_sample, images_for), Cost):
            spare = self._seconds_left() - cost.building - self._closing(replace(cost, computing=0))
            each = (spare - self._fewest * cost.loading) / (self._fewest + self._scored)
            fitting = [side for side in smaller if cost.computing * (side / candidate.side) ** 2 <= each]
            self._first_trial(candidate._replace(side=max(fitting, default=smaller[0])))

    def _steps_from(self, best: Candidate) -> list[Candidate]:
        """What may be better still, with the likeliest gain for its time first."""
        steps = self._usual_steps(best) + self._with_larger_images(best)
        if self.tester.shapes.are_mixed and leaves_the_fit_open(self.tester.config):
            steps.append(best._replace(letterbox=True))
        return steps

    def _usual_steps(self, candidate: Candidate) -> list[Candidate]:
        """Larger images, up to the size that networks are trained at, and the family's next model."""
        steps = [each for each in self._with_larger_images(candidate) if each.side <= shapes.USUAL_SIDE]
        for family in self.auto.models:
            if candidate.model in family[:-1]:
                steps.append(candidate._replace(model=family[family.index(candidate.model) + 1]))
        return steps

    def _with_larger_images(self, candidate: Candidate) -> list[Candidate]:
        side = None if self.tester.config.data.image_size else self.tester.shapes.larger(candidate.side)
        return [candidate._replace(side=side)] if side else []

    def _try(self, candidate: Candidate, images: int) -> None:
        """If that leaves time for a head on so many `images`, whichever candidate then is the best."""
        sample, left = self.trials[0].images, self._seconds_left()

        def images_for(cost: Cost) -> int:
            rest = max(0, images - sample)
            run = max(self._closing(each) + rest * each.image for each in (cost, self.best.cost))
            return sample if cost.building + sample * cost.image + run <= left else 0

        is_new = all(trial.candidate != candidate for trial in self.trials)
        if is_new and images_for(self._estimate(candidate)):
            self._outcome(candidate, sample, images_for)

    def _outcome(
        self, candidate: Candidate, most: int, images_for: Callable[[Cost], int]
    ) -> Trial | Cost | None:
        if candidate.model in self._missing:
            return None
        try:
            outcome = self.tester.trial(candidate, most, images_for)
        except NotFetchedError as error:
            self._missing[candidate.model] = error
            if candidate.model:
                log.warning(f"{candidate.model} is left out: its weights cannot be had ({error.cause}).")
            return None
        if isinstance(outcome, Trial):
            self.trials.append(outcome)
            self.on_trial()
        return outcome

    def _estimate(self, candidate: Candidate) -> Cost:
        """From the best trial. A network's work goes with its pixels, and roughly with its parameters."""
        best, tester = self.best, self.tester
        configs = [each.config(tester.config, tester.shapes) for each in (best.candidate, candidate)]
        known, wanted = (max(1, outline(config.model).parameters) for config in configs)
        pixels = 1 if tester.config.data.image_size else (candidate.side / best.candidate.side) ** 2
        computing = best.cost.computing * pixels * wanted / known
        return Cost(best.cost.building * wanted / known, best.cost.loading, computing)

    def _closing(self, cost: Cost) -> float:
        """The seconds of a run that has its features already, and takes no step."""
        return self.opening + _BUILDS_IN_A_RUN * cost.building + self._scored * cost.image + _SECONDS_TO_CLOSE

    def _seconds_left(self) -> float:
        return self.limit - self.tester.seconds()

    def _no_weights(self) -> UserError:
        if not self.auto.models:
            return self._missing[None]
        downloads = "".join(f"\n  hf download timm/{family[0]}" for family in self.auto.models)
        return UserError(
            "experiment=auto needs pretrained weights, but none are cached and none can be downloaded. On a "
            f"machine with a network, run these, and copy the cache of Hugging Face here:{downloads}"
        )
