"""Opens a checkpoint for making predictions."""

import os
from collections.abc import Sequence

import torch

from trainer.config import trust
from trainer.config.after_training import for_inference
from trainer.config.schema import Count, convert
from trainer.engine import classifier
from trainer.evaluation.thresholds import requested
from trainer.inference.predictions import Predictor
from trainer.runs import checkpoint
from trainer.runtime import device as hardware
from trainer.runtime import forking


def load(
    run: str | os.PathLike[str],
    device: str | torch.device = "auto",
    targets: str | Sequence[str] = (),
    batch_size: int = 64,
    thresholds: bool | str | os.PathLike[str] = False,
) -> Predictor:
    """A predictor in fp32, from a run folder's best weights or from one checkpoint file.

    `targets` names the run's own code that may be called, such as its model's factory. `thresholds` is
    True for the run's thresholds.json, or such a file. A mistake raises `UserError`.
    """
    batch_size = convert(Count, batch_size, "batch_size")
    saved, named = checkpoint.load(os.fspath(run), "run"), trust.named_in({"targets": targets})
    trust.require_named((saved.config.model, saved.config.data.eval_transforms), named, saved.path)
    with torch.random.fork_rng(devices=[]):  # Building a model draws weights, from the caller's generator.
        predictor = restore(saved, hardware.resolve(str(device)), named)
    predictor.batch_size, predictor.thresholds = batch_size, requested(thresholds, saved)
    forking.prepare_for_forks()
    forking.end_idle_threads()  # A server that is written in C may fork without telling Python.
    return predictor


def restore(
    run: checkpoint.Checkpoint, device: torch.device, named: set[str], factory: str | None = None
) -> Predictor:
    """`named` is the code that the user allows, and `factory` takes the place of a custom model's own."""
    trust.require_named(run.config.data.eval_transforms, named, run.path)
    target = trust.model_target(run.config.model, factory, named)
    model = classifier.restore(run, device, target, "model._target_")
    return Predictor(model, run.classes, for_inference(run.config, {}))
