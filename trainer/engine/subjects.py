"""Gives `diagnose` the model, the loss and the batches that training would have."""

import functools
import itertools
import time

import torch
from torch import Tensor

from trainer.config.train import TrainConfig
from trainer.data.loading.batches import load_batches, sampling_shares, without_unreadable
from trainer.data.loading.order import TrainingOrder
from trainer.data.sources import Dataset
from trainer.diagnosis.subject import Sample, Subject
from trainer.engine import build, inheriting
from trainer.models.factory import frozen_norms
from trainer.runs import run_data
from trainer.runs.opening import SavedRun
from trainer.runtime import device as hardware
from trainer.runtime.errors import UserError

_Loaded = list[tuple[Tensor, Tensor, int]]  # each batch's pixels, labels and seed


def prepare(config: TrainConfig, run: SavedRun | None, count: int, device: torch.device) -> Subject:
    """Fresh weights or a run's, with training's first `count` batches or those that the checkpoint holds."""
    hardware.seed(config.seed, device)
    stored = run.saved.tensors["batch"] if run else {}
    start = run_data.Start(choose_reading=functools.partial(inheriting.reading_for, config), trains=False)
    data = None if stored else run_data.for_training(config.data, run.saved if run else None, start).data
    if run and data and (len(data.classes), data.channels) != (len(run.classes), run.preprocessing.channels):
        raise UserError(f"data: it has other classes or channels than {run.path}.")
    parts = build.build_parts(config, data, device, run, trial=False)
    student, started = parts.student, time.perf_counter()
    batches = _first_batches(parts, data, count) if data else _stored_batches(stored)
    seconds = (time.perf_counter() - started) / count if data else None
    samples = [
        Sample(*parts.augment(student.normalize(pixels), labels.to(device), seed), seed)
        for pixels, labels, seed in batches
    ]
    student.model.train()
    if config.model.freeze:
        for norm in frozen_norms(student.model):
            norm.eval()
    trained = run.path if run and not run.saved.state.get("fresh") else None
    return Subject(student.model, parts.loss, samples, seconds, trained)


def _first_batches(parts: build.Parts, data: Dataset, count: int) -> _Loaded:
    config, loop = parts.config, parts.config.train
    shares = sampling_shares(config.data, data.train)
    size = loop.images_per_pass
    order = TrainingOrder(len(data.train), size, 1, loop.drop_last, config.seed, shares=shares)
    requests = order.requests(0, count)
    loaded = load_batches(data.train, parts.pipeline(), requests, 0, parts.student.device, strict=False)
    return [(batch.pixels, batch.labels, batch.request.seed) for batch in map(without_unreadable, loaded)]


def _stored_batches(stored: dict[str, Tensor]) -> _Loaded:
    indices = itertools.takewhile(lambda index: f"{index}/seed" in stored, itertools.count())
    return [(stored[f"{i}/pixels"], stored[f"{i}/labels"], int(stored[f"{i}/seed"])) for i in indices]
