"""A model at an image size, as `experiment=auto` tries it, and the config that stands for it."""

import dataclasses
import functools
from typing import Any, NamedTuple

import timm
import torch
from timm.models import VisionTransformer

from trainer.config.model import LibraryModel, ModelConfig
from trainer.config.train import TrainConfig
from trainer.config.transforms import Letterbox, RandomZoom, Resize
from trainer.plans.shapes import Shapes

_STRIDE = 32  # of most networks' last feature map


class Candidate(NamedTuple):
    model: str | None  # timm's name, or None for the config's own model
    side: int  # of a square with as many pixels
    letterbox: bool = False

    def config(self, given: TrainConfig, shapes: Shapes) -> TrainConfig:
        """What the user has set stays."""
        model = given.model if self.model is None else pooled(given.model, self.model)
        multiple = outline(model).patch if model.source == "timm" else _STRIDE
        size = given.data.image_size or shapes.size(self.side, multiple)
        data = dataclasses.replace(given.data, image_size=size)
        if self.letterbox:
            data = dataclasses.replace(data, train_transforms=(Letterbox(),), eval_transforms=(Letterbox(),))
        return dataclasses.replace(given, model=model, data=data)


def leaves_the_fit_open(config: TrainConfig) -> bool:
    """A fold's is not, since the models of all folds must take the same input."""
    steps = config.data.train_transforms, config.data.eval_transforms
    return steps == ((RandomZoom(),), (Resize(),)) and not config.data.folds


class Outline(NamedTuple):
    """What is known of a model of timm's before it has weights."""

    parameters: int
    patch: int = _STRIDE  # An image's sides are multiples of it.
    blocks: int | None = None  # of a vision transformer with a class token


def outline(model: ModelConfig) -> Outline:
    return _outline_of(model.title) if timm.is_model(model.title) else Outline(0)


@functools.cache
def _outline_of(name: str) -> Outline:
    with torch.device("meta"):
        model: Any = timm.create_model(name, num_classes=0)
    parameters = sum(each.numel() for each in model.parameters())
    if type(model) is VisionTransformer and model.global_pool == "token":
        return Outline(parameters, model.patch_embed.patch_size[0], len(model.blocks))
    return Outline(parameters)


def pooled(given: ModelConfig, name: str) -> LibraryModel:
    """timm's pretrained model of that name. A vision transformer's head reads several of its blocks."""
    model = LibraryModel(source="timm", name=name, pretrained=True, trial=given.trial)
    if blocks := outline(model).blocks:
        chosen = sorted({max(0, blocks * twelfths // 12 - 1) for twelfths in (3, 8, 12)})
        return dataclasses.replace(model, args={"pooled_blocks": chosen})
    return model


def licence_of(model: ModelConfig) -> str | None:
    """That of published weights, as timm records it."""
    if model.source != "timm" or model.pretrained is not True or not timm.is_model(model.title):
        return None
    card = timm.get_pretrained_cfg(model.title)
    return card.license if card else None
