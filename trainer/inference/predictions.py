"""Turns image files into named predictions."""

import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from trainer.config.after_training import InferConfig
from trainer.config.train import TrainConfig
from trainer.data import intensities
from trainer.data.images import find_images
from trainer.data.sources import FileImages
from trainer.evaluation.classifier import Classifier
from trainer.evaluation.scoring import THRESHOLD, predict, probabilities, ranked
from trainer.runtime.errors import UserError, listing

log = logging.getLogger(__name__)


def find_inputs(given: Sequence[str]) -> list[str]:
    paths: list[str] = []
    unsupported: list[str] = []
    for path in (Path(name).expanduser() for name in given):
        if not path.exists():
            raise UserError(f"input: there is no file or folder {path}.")
        paths += find_images(path, unsupported=unsupported.append) if path.is_dir() else [str(path)]
    if unsupported:
        names = listing(unsupported)
        log.warning(f"{len(unsupported)} image(s) are left out, in a format that cannot be read:\n{names}")
    if not paths:
        raise UserError(f"input: there are no images in {', '.join(given)}.")
    return paths


def classify(
    classifier: Classifier, paths: list[str], classes: list[str], config: TrainConfig, request: InferConfig
) -> Iterator[dict[str, Any]]:
    """A record for each path. One that cannot be read has an `error`, so that it costs the rest nothing."""
    images = FileImages("", paths, torch.zeros(len(paths)), classifier.preprocessing.channels)
    images.intensities = config.data.intensity_range
    intensities.warn_of_pages(intensities.survey(images, len(images))[1])
    top_k = request.top_k or (len(classes) if config.multilabel else 5)
    threshold = request.threshold
    if threshold is None:
        threshold = THRESHOLD if config.multilabel else 0.0
    for batch, outputs in predict(
        classifier, images, config, request.batch_size, request.workers, strict=False
    ):
        order = ranked(outputs)[:, :top_k].cpu()
        rows = zip(
            batch.request.indices,
            order.tolist(),
            probabilities(outputs, config).gather(1, order).tolist(),
            strict=True,
        )
        for index, labels, scores in rows:
            kept = [
                (classes[label], score)
                for label, score in zip(labels, scores, strict=True)
                if score >= threshold
            ]
            record = {
                "path": paths[index],
                "labels": [name for name, _ in kept],
                "scores": [score for _, score in kept],
            }
            if index in batch.unreadable:
                record |= {"labels": [], "scores": [], "error": batch.unreadable[index]}
            elif math.isnan(sum(scores)):
                record |= {
                    "labels": [],
                    "scores": [],
                    "error": f"{paths[index]}: the model's output overflowed.",
                }
            yield record
