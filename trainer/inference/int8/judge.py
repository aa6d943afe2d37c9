"""Scores ONNX models by a run's monitor, against the fp32 one."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from trainer.config.train import PENALTIES
from trainer.data.sources import Images
from trainer.engine.objective import loss_for
from trainer.evaluation import units
from trainer.evaluation.scoring import evaluate
from trainer.evaluation.tally import Scores
from trainer.inference.predictions import labels_of
from trainer.inference.sessions import open_session
from trainer.models.classifier import Classifier
from trainer.runs.opening import SavedRun
from trainer.runtime.progress import progress_bar

_IMAGES_A_CALL = 8  # More gain nothing on a CPU, and take memory.


class Verdict(NamedTuple):
    score: float
    drop: float  # positive when the score is worse than fp32's
    agreement: float  # the share of images that get the same answer as in fp32
    scores: Scores

    def holds(self, max_drop: float) -> bool:
        return self.drop <= max_drop + 1e-9  # 0.95 - 0.94 is above 0.01 in floats.


class _OnnxModule(nn.Module):
    def __init__(self, model: Path | bytes, seen: Callable[[Tensor], None]) -> None:
        super().__init__()
        self.session, self.seen = open_session(model), seen

    def forward(self, images: Tensor) -> Tensor:
        parts = (self.session.run(None, {"images": part.numpy()})[0] for part in images.split(_IMAGES_A_CALL))
        outputs = torch.cat([torch.from_numpy(part) for part in parts])
        self.seen(outputs)
        return outputs


class Judge:
    """Called with an ONNX model, it scores the `images` and compares the result with the `fp32` file's."""

    def __init__(self, fp32: Path, images: Images, run: SavedRun) -> None:
        self.images, self._run, self._config, self._loss = images, run, run.config, None
        if run.config.monitor == "loss":
            self._loss = loss_for(run.config.loss, len(run.classes), images, run.saved)
        self.score_fp32, self._answers, _ = self._score(fp32)

    def __call__(self, model: Path | bytes) -> Verdict:
        score, answers, scores = self._score(model)
        drop = score - self.score_fp32 if self._config.monitor in PENALTIES else self.score_fp32 - score
        same = sum(ours == theirs for ours, theirs in zip(answers, self._answers, strict=True))
        return Verdict(score, drop, same / len(answers), scores)

    def margin(self, agreement: float) -> float:
        """Roughly how far off a measured drop may be, at 95%: each changed answer could go either way."""
        merged = units.of(self.images, self._config)
        count = float(len(merged.keys if merged else self.images))
        if not self._config.monitor.startswith(("top", "loss")):
            # An average over classes is as uncertain as its rarest ones make it.
            labels = self.images.labels
            sizes = (labels.sum(0) if self._config.multilabel else labels.bincount()).double()
            count = min(count, float(sizes.count_nonzero() ** 2 / sizes[sizes > 0].reciprocal().sum()))
        # Where no answer changed, the rule of three bounds the share that would.
        return max(1.96 * math.sqrt((1 - agreement) / count), 3 / count)

    def _score(self, model: Path | bytes) -> tuple[float, list[list[int]], Scores]:
        config = self._config
        answers: list[list[int]] = []
        with progress_bar(None, "scoring", len(self.images), unit="image") as bar:

            def seen(outputs: Tensor) -> None:
                answers.extend(map(sorted, labels_of(outputs, config, None if config.multilabel else 1)))
                bar.update(len(outputs))

            classifier = Classifier(_OnnxModule(model, seen), self._run.classes, self._run.preprocessing)
            scores = evaluate(classifier, self.images, self._loss, config)
        score = scores.metrics[config.monitor]
        return math.nan if score is None else score, answers, scores
