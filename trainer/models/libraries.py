"""Builds a model of timm or torchvision for a number of classes and channels, and an image size."""

from typing import Any

from torch import nn

from trainer.config.model import LibraryModel


def from_library(config: LibraryModel, classes: int, channels: int, size: tuple[int, int]) -> nn.Module:
    if config.source == "timm":
        model = timm_model(config, size, num_classes=classes, in_chans=channels)
    else:
        model = _torchvision(config, classes, channels, size)
    if (momentum := config.args.get("bn_momentum")) is not None:
        norms = [each for each in model.modules() if isinstance(each, nn.BatchNorm1d | nn.BatchNorm2d)]
        if not norms:
            raise ValueError("it has no batch norm for bn_momentum")
        for norm in norms:
            norm.momentum = float(momentum)
    return model


def timm_model(config: LibraryModel, size: tuple[int, int], **options: Any) -> nn.Module:
    import timm

    card = None if ":" in config.name else timm.get_pretrained_cfg(config.name)
    if card is not None and card.fixed_input_size:
        options["img_size"] = size[0] if size[0] == size[1] else size
    return timm.create_model(config.name, **(options | _constructor_args(config)))


def _torchvision(config: LibraryModel, classes: int, channels: int, size: tuple[int, int]) -> nn.Module:
    from torchvision import models

    options: dict[str, Any] = {"num_classes": classes}
    if config.name.startswith("vit_"):
        options["image_size"] = size[0]
    if config.name.startswith("maxvit"):
        options["input_size"] = size
    if config.name in ("googlenet", "inception_v3"):
        options |= {"aux_logits": False, "init_weights": True}
    model = models.get_model(config.name, **(options | _constructor_args(config)))
    if channels != 3:
        stem = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
        stem.in_channels, stem.weight = channels, nn.Parameter(stem.weight.detach()[:, :channels].clone())
    return model


def _constructor_args(config: LibraryModel) -> dict[str, Any]:
    """Few constructors take `bn_momentum`, so `from_library` sets it on the finished model."""
    return {name: value for name, value in config.args.items() if name != "bn_momentum"}
