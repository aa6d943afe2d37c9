"""Builds a model of timm or torchvision for a number of classes and channels, and an image size."""

import dataclasses
from typing import Any

from torch import nn

from trainer.config.model import LibraryModel
from trainer.config.schema import Natural, convert, to_plain

# timm adds these arguments only while it loads the published weights, which were trained with them.
_WITH_PUBLISHED_WEIGHTS = {"fbnetc_100": {"bn_eps": 1e-3}}
_WITHOUT_PUBLISHED_WEIGHTS = {"fbnetc_100": {"bn_eps": 1e-5}}
# What a saved model's card says of its images and layers. The rest describes its weights and their place.
_CARD_KEYS = """
    tag input_size test_input_size min_input_size fixed_input_size interpolation crop_pct test_crop_pct
    crop_mode mean std pool_size first_conv classifier license
""".split()
# A stranger's file may not have timm fetch or unpickle further files.
_LOADING_ARGS = ("pretrained", "checkpoint_path", "cache_dir")


def from_library(config: LibraryModel, classes: int, channels: int, size: tuple[int, int]) -> nn.Module:
    if config.source == "timm":
        model = timm_model(config, size, num_classes=classes, in_chans=channels)
    else:
        model = _torchvision(config, classes, channels, size)
    if blocks := config.args.get("pooled_blocks"):
        from trainer.models.pooled_blocks import pool_blocks

        pool_blocks(model, convert(tuple[Natural, ...], blocks, "model.args.pooled_blocks"))
    if (momentum := config.args.get("bn_momentum")) is not None:
        norms = [each for each in model.modules() if isinstance(each, nn.BatchNorm1d | nn.BatchNorm2d)]
        if not norms:
            raise ValueError("it has no batch norm for bn_momentum")
        for norm in norms:
            norm.momentum = float(momentum)
    return model


def timm_model(config: LibraryModel, size: tuple[int, int], **options: Any) -> nn.Module:
    """`options` are for timm's `create_model`. A checkpoint keeps the model's `definition`."""
    import timm

    definition, name = config.definition.get(config.untagged) or _saved_definition(config), config.name
    if card := definition.get("card"):
        takes_one_size = card.get("fixed_input_size")
        if not (options | config.args).get("pretrained"):  # Only the weights need the folder or the hub.
            name, options["pretrained_cfg"] = card["architecture"], card
    else:
        takes_one_size = (listed := timm.get_pretrained_cfg(name)) and listed.fixed_input_size
    if takes_one_size:
        options["img_size"] = size[0] if size[0] == size[1] else size
    args = _for_building(definition.get("args", {})) | options | _constructor_args(config)
    model: Any = timm.create_model(name, **args)
    model.definition = definition
    return model


def as_published(config: LibraryModel) -> LibraryModel:
    """The config with the arguments that timm adds for the weights in `pretrained`, in its `definition`."""
    if config.source != "timm" or config.untagged in config.definition:
        return config
    if not (config.pretrained or config.args.get("pretrained")):
        return config
    definition = _saved_definition(config)
    architecture = definition["card"]["architecture"] if definition else config.untagged
    if added := _WITH_PUBLISHED_WEIGHTS.get(architecture):
        definition["args"] = added | definition.get("args", {})
    return dataclasses.replace(config, definition={config.untagged: definition})


def args_to_save(config: LibraryModel, model: Any) -> dict[str, Any]:
    """The arguments with which timm builds this `model` again, while it loads the weights from a folder."""
    usual = _WITHOUT_PUBLISHED_WEIGHTS.get(model.pretrained_cfg["architecture"], {})
    return _for_building(usual | model.definition.get("args", {}) | _constructor_args(config))


def _for_building(args: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in args.items() if not name.startswith(_LOADING_ARGS)}


def _saved_definition(config: LibraryModel) -> dict[str, Any]:
    """What the config.json of a `local-dir:` or `hf-hub:` model says. It is empty for timm's own names."""
    from timm import models

    from trainer.compat.timm_private import saved_in

    if ":" not in config.name:
        return {}
    source, place = models.parse_model_name(config.name)
    if source == "local-dir":
        card, architecture, args = saved_in(place)
    else:
        card, architecture, args = models.load_model_config_from_hf(place, config.args.get("cache_dir"))
    kept = {key: card[key] for key in _CARD_KEYS if key in card} | {"architecture": architecture}
    # The run's data decides these, though the size only of a model that takes one size.
    decided = ["num_classes", "in_chans", *(["img_size"] if card.get("fixed_input_size") else [])]
    args = {name: value for name, value in _for_building(args).items() if name not in decided}
    return to_plain({"card": kept, "args": args})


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
    """Without the arguments that `from_library` applies to the finished model."""
    return {
        name: value for name, value in config.args.items() if name not in ("bn_momentum", "pooled_blocks")
    }
