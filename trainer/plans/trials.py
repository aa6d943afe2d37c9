"""Tries a candidate: a frozen pass over a sample of the training images, and a cross-validated head."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from trainer.config.train import TrainConfig
from trainer.data.loading.unreadable import SkippedImages
from trainer.data.sources import Dataset
from trainer.distributed.world import World
from trainer.engine import build, fitted_head, starting
from trainer.features.frozen import Chunk, FrozenNetwork, sampling_order
from trainer.models.classifier import Classifier
from trainer.plans.candidates import Candidate
from trainer.plans.shapes import Shapes
from trainer.reporting.logs import silenced
from trainer.runtime import clock
from trainer.runtime.progress import progress_bar

_LONGEST_WARM_UP = 10  # seconds. A first chunk that takes longer shows a slow machine.
# Two losses are alike if they differ by less than this share, plus this amount.
_NOISE_SHARE = 0.1
_NOISE = 0.02


def clearly_above(loss: float) -> float:
    """The least loss of a trial that is worse than this one by more than chance."""
    return loss * (1 + _NOISE_SHARE) + _NOISE


@dataclass(frozen=True)
class Cost:
    """In seconds."""

    building: float  # the model, with its weights
    loading: float  # one image
    computing: float  # one image's features

    @classmethod
    def of(cls, building: float, chunks: list[Chunk]) -> "Cost":
        images = max(1, sum(len(chunk.rows) for chunk in chunks))
        loading, computing = (sum(chunk.seconds[part] for chunk in chunks) / images for part in (0, 1))
        return cls(building, loading, computing)

    @property
    def image(self) -> float:
        return self.loading + self.computing


@dataclass(frozen=True)
class Trial:
    candidate: Candidate
    model: str
    image_size: tuple[int, int]
    cost: Cost
    images: int
    seconds: float
    score: float
    loss: float

    @classmethod
    def load(cls, saved: dict[str, Any]) -> "Trial":
        parts: dict[str, Any] = {"candidate": Candidate(*saved["candidate"]), "cost": Cost(**saved["cost"])}
        return cls(**saved | parts)

    def described(self, config: TrainConfig) -> str:
        fit = ", in a letterbox" if self.candidate.letterbox else ""
        return (
            f"{self.model} at {self.image_size[0]}x{self.image_size[1]}{fit}: loss {self.loss:.3f}, "
            f"{'map' if config.multilabel else 'top1'} {self.score:.3f} by cross-validation on {self.images} "
            f"training images ({self.seconds:.0f} s)"
        )

    def in_a_summary(self) -> dict[str, Any]:
        plain = {key: getattr(self, key) for key in ("model", "score", "loss", "images", "seconds")}
        return plain | {"image_size": list(self.image_size), "letterbox": self.candidate.letterbox}


@dataclass
class Tester:
    """Every rank must make the same calls. All get the leader's timings, and so decide alike."""

    config: TrainConfig
    data: Dataset
    device: torch.device
    world: World
    store: Path | None

    def __post_init__(self) -> None:
        self.shapes, self._order = (
            Shapes.of(self.data.train),
            sampling_order(self.data.train, self.config.seed),
        )
        self._skipped = SkippedImages(self.data.train, self.config.data.unreadable_share)

    def seconds(self) -> float:
        """Since the command began."""
        return self.world.gather(clock.seconds())[0]

    def trial(self, candidate: Candidate, most: int, images_for: Callable[[Cost], int]) -> Trial | Cost:
        """`images_for` says how many images to take at the cost so far. At 0, that cost is returned."""
        started, config = self.seconds(), candidate.config(self.config, self.shapes)
        classifier, policy = self._built(config), build.make_policy(config.amp, self.device)
        network = FrozenNetwork(classifier, config, policy, self.world, self.store)
        building, size = self.seconds() - started, classifier.preprocessing.size
        chunks, taken, title = [], 0, f"Trying {config.model.title} at {size[0]}x{size[1]}"
        with (
            progress_bar(None, title, most, shown=self.world.leads, unit="img") as bar,
            contextlib.closing(network.chunks(self.data.train, self._order[:most])) as coming,
        ):
            for chunk in coming:
                self._skipped.add(chunk.unreadable)
                self._skipped.check()
                chunks.append(chunk)
                taken += len(chunk.rows) + len(chunk.unreadable)
                bar.update(len(chunk.rows))
                cost = Cost.of(building, chunks[1:] or chunks)  # The first chunk warms up.
                if len(chunks) == 1 and sum(chunk.seconds) < _LONGEST_WARM_UP:
                    continue
                wanted = images_for(cost)
                if not wanted and taken < most:
                    return cost
                if taken >= wanted:
                    break
                bar.total = wanted
        head = fitted_head.on(chunks, self.data.train, len(self.data.classes), config, self.world)
        seconds = self.seconds() - started
        return Trial(candidate, config.model.title, size, cost, taken, seconds, head.score, head.loss)

    def _built(self, config: TrainConfig) -> Classifier:
        with silenced():  # The run says these things, of the model that is chosen.
            classifier = starting.student(config, self.data, self.device)
        fitted_head.require_a_linear_head(classifier, config)
        return classifier
