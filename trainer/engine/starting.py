"""The classifier that a new run starts from, or its teacher: with random or pretrained weights."""

import dataclasses
import logging

import torch

from trainer.config.model import ModelConfig
from trainer.config.train import TrainConfig
from trainer.data.sources import Dataset
from trainer.models import pretrained
from trainer.models.auxiliary import note_further_heads
from trainer.models.classifier import Classifier, preprocessing_for, preprocessing_of
from trainer.runs.checkpoint import is_checkpoint
from trainer.runs.opening import open_run
from trainer.runtime.errors import UserError, first_few

log = logging.getLogger(__name__)


def student(config: TrainConfig, data: Dataset, device: torch.device) -> Classifier:
    built = Classifier.build(config.model, data.classes, preprocessing_of(config.data, data))
    note_further_heads(built.model, (data.channels, *built.preprocessing.size), len(data.classes))
    if config.model.pretrained:
        _load_pretrained(built, config.model, "model.pretrained")
        built.preprocessing = preprocessing_for(config.data, built.preprocessing)
    return built.to(device, config.train.channels_last)


def teacher(config: TrainConfig, model: ModelConfig, data: Dataset, device: torch.device) -> Classifier:
    """The teacher that `distill.model` names."""
    built = Classifier.build(model, data.classes, preprocessing_of(config.data, data))
    if missing := _load_pretrained(built, model, "distill.model.pretrained"):
        raise UserError(
            f"distill.model: a teacher must be trained on these classes, but has no weights for {missing[0]}."
        )
    # data.mean and data.std are the student's.
    own = dataclasses.replace(config.data, mean=config.distill.mean, std=config.distill.std)
    built.preprocessing = preprocessing_for(own, built.preprocessing)
    return built.to(device, config.train.channels_last)


def _load_pretrained(built: Classifier, config: ModelConfig, key: str) -> list[str]:
    """Gives `built` the weights and their mean and std. Returns the tensors and classes that had none."""
    size, new_classes = built.preprocessing.size, list[str]()
    if not isinstance(config.pretrained, str):
        found = pretrained.from_hub(config, size, key)
    elif (path := pretrained.file_of(config.pretrained)).is_dir() or is_checkpoint(path):
        run = open_run(path, key)
        weights, saved = run.saved.tensors["model"], run.preprocessing
        if run.classes != built.classes:
            new_classes = built.set_head(weights, run.classes)
            weights = _with_matched_head(built, weights, new_classes)
        found = pretrained.Pretrained(str(run.path), weights, (saved.mean, saved.std), saved.size)
    else:
        found = pretrained.from_file(path, config, built.model, size, key)
    fresh = pretrained.load_matching(built.model, found, key, size, len(built.classes))
    if found.statistics:
        mean, std = found.statistics
        built.preprocessing = dataclasses.replace(built.preprocessing, mean=mean, std=std)
    return fresh or [f"the class {name!r}" for name in new_classes]


def _with_matched_head(
    built: Classifier, weights: dict[str, torch.Tensor], new_classes: list[str]
) -> dict[str, torch.Tensor]:
    """`weights` with the head that `set_head` has put together, or with none if every class is new."""
    head = built.head()
    if len(new_classes) == len(built.classes):
        return {name: value for name, value in weights.items() if name not in head}
    if new_classes:
        listed = first_few(list(map(repr, new_classes)))
        log.info(f"Each class that the run knew keeps its weights. These start afresh: {listed}")
    return weights | head
