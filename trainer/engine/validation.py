"""Scores a run's weights on its validation images. Every rank must make each of these calls."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator

import numpy as np
from torch import Tensor

from trainer.config.train import TrainConfig
from trainer.data.loading.batches import KeptWorkers
from trainer.data.sources import Dataset
from trainer.engine.training import Training
from trainer.evaluation import results, two_classes, units
from trainer.evaluation.scoring import batches_for, evaluate
from trainer.evaluation.tally import Scores
from trainer.models.classifier import Classifier
from trainer.reporting import class_counts
from trainer.runtime.errors import UserError, first_few
from trainer.runtime.interrupts import StopRequest

Weights = dict[str, Tensor]


@contextlib.contextmanager
def workers_kept(training: Training) -> Iterator[None]:
    """One set of workers serves every evaluation in the block.

    They start before the first step, since a later fork would keep a copy of all the memory that steps use.
    """
    config, kept = training.config, KeptWorkers()
    with contextlib.closing(kept):
        images, size, workers = training.data.val, config.eval_batch_size, config.data.workers
        if len(images):
            batches_for(training.step.classifier, images, config, size, workers, training.world, kept)
        training.validation_workers = kept
        try:
            yield
        finally:
            training.validation_workers = None


def scores(training: Training, stop: StopRequest) -> dict[str, Scores]:
    """Those of the `raw` weights, and of the `ema` if there is one. A run may have no images to score."""
    found = {}
    for which in ("raw", "ema") if training.step.ema else ("raw",):
        with _holding(training, functools.partial(training.weights, which), which == "raw") as classifier:
            if training.has_learnt:
                training.norm_statistics.renew(classifier, training.step, which, training.progress.steps)
            if len(training.data.val):
                found[which] = _evaluate(training, classifier, stop)
    return found


def scores_of(training: Training, saved: Weights) -> Scores:
    with _holding(training, lambda: _on_device(training, saved), current=False) as classifier:
        return _evaluate(training, classifier)


def in_fp32(training: Training, saved: Weights) -> Classifier:
    """A copy of the classifier with these weights, under no policy."""
    model = training.step.replica.plain_copy(_on_device(training, saved))
    return dataclasses.replace(training.step.classifier, model=model)


def _evaluate(training: Training, classifier: Classifier, stop: StopRequest | None = None) -> Scores:
    images, loss, kept = training.data.val, training.validation_loss, training.validation_workers
    return evaluate(classifier, images, loss, training.config, training.world, stop, kept=kept)


def _on_device(training: Training, weights: Weights) -> Weights:
    return {name: value.to(training.device) for name, value in weights.items()}


@contextlib.contextmanager
def _holding(training: Training, weights: Callable[[], Weights], current: bool) -> Iterator[Classifier]:
    model = training.step.replica.for_evaluation(weights, current)
    try:
        yield dataclasses.replace(training.step.classifier, model=model)
    finally:
        training.step.replica.release(model)


def require_a_score(config: TrainConfig, data: Dataset) -> None:
    """Refuses `eval` keys that the validation images cannot serve, such as a monitor that is always NaN."""
    if not len(data.val):
        for key in ("target_recall", "target_specificity", "calibrate"):
            if getattr(config.eval, key):
                raise UserError(
                    f"eval.{key}: it is fitted to held-out images, and data.val_fraction=0 leaves none. "
                    "Leave the key out, or use data.folds=5 data.fold=all, which also trains on every image."
                )
        return
    results.require_scorable(data.val, config)
    if config.data.folds:
        units.require_possible(data.train, config)  # They choose a fold's thresholds.
    if config.monitor not in ("auc", "map", *two_classes.METRICS) or config.data.folds:
        return
    counts = np.array(list(class_counts.counted(data.val.labels, data.classes).values()))
    if not ((counts > 0) & ((counts < len(data.val)) | (config.monitor == "map"))).any():
        present = first_few([repr(name) for name, count in zip(data.classes, counts, strict=True) if count])
        raise UserError(
            f"eval.monitor: {config.monitor} needs validation images with a class and without it, but "
            f"they all have {present or 'no class'}. Add others, or set eval.monitor=loss."
        )
