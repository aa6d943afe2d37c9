"""Builds a model of timm or torchvision for a number of classes and channels, and an image size."""

import dataclasses
from typing import Any

from torch import nn

from trainer.config.model import LibraryModel


def from_library(config: LibraryModel, classes: int, channels: int, size: tuple[int, int]) -> nn.Module:
    # Only timm's EfficientNets and MobileNets take this argument themselves.
    config = dataclasses.replace(config, args=dict(config.args))
    momentum = config.args.pop("bn_momentum", None)
    if config.source == "timm":
        model = timm_model(config, size, num_classes=classes, in_chans=channels)
    else:
        model = _torchvision(config, classes, channels, size)
    if momentum is not None:
        if not (
            norms := [each for each in model.modules() if isinstance(each, nn.BatchNorm1d | nn.BatchNorm2d)]
        ):
            raise ValueError("it has no batch norm for bn_momentum")
        for norm in norms:
            norm.momentum = float(momentum)
    return model


def timm_model(config: LibraryModel, size: tuple[int, int], **options: Any) -> nn.Module:
    import timm

    card = None if ":" in config.name else timm.get_pretrained_cfg(config.name)
    if card is not None and card.fixed_input_size:
        options["img_size"] = size[0] if size[0] == size[1] else size
    args = {name: value for name, value in config.args.items() if name != "bn_momentum"}
    return timm.create_model(config.name, **{**options, **args})


def _torchvision(config: LibraryModel, classes: int, channels: int, size: tuple[int, int]) -> nn.Module:
    from torchvision import models

    options: dict[str, Any] = {"num_classes": classes}
    if config.name.startswith("vit_"):
        options["image_size"] = size[0]
    if config.name.startswith("maxvit"):
        options["input_size"] = size
    if config.name in ("googlenet", "inception_v3"):
        options |= {"aux_logits": False, "init_weights": True}
    model = models.get_model(config.name, **{**options, **config.args})
    if channels != 3:
        stem = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
        stem.in_channels, stem.weight = channels, nn.Parameter(stem.weight.detach()[:, :channels].clone())
    return model
