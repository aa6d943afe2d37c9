"""Builds the model that a config names."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainer.config.model import LibraryModel
from trainer.config.patterns import select
from trainer.models.libraries import as_published, from_library
from trainer.models.paddleclas import catalogue
from trainer.runtime.errors import UserError, first_line, suggest


def require_known(config: LibraryModel, key: str = "model") -> None:
    """Raise if the library has no model of this name. `key` is the section, for the message."""
    if config.source == "paddleclas":
        catalogue.require_exact(config.name, f"{key}.name")
    elif config.source == "torchvision":
        from torchvision import models

        if config.name not in (names := models.list_models(models)):
            way_out = _other_source(config.name, key) or suggest(config.name, names)
            raise UserError(f"{key}.name: torchvision has no classifier {config.name!r}.{way_out}")
    else:
        import timm

        architecture = config.name.split(".")[0]
        if ":" not in config.name and not timm.is_model(architecture):
            way_out = _other_source(config.name, key) or suggest(architecture, timm.list_models())
            raise UserError(f"{key}.name: timm has no {config.name!r}.{way_out}")


def _other_source(name: str, key: str) -> str:
    """Advice for a name that belongs to another source of models, or an empty string."""
    choose = "model=" if key == "model" else f"{key}.source="
    if catalogue.is_exact(name):
        return f" For PaddleClas's architecture of that name, use {choose}paddleclas."
    if name.startswith("timm/"):
        return f" timm's name for that Hugging Face model is {name.removeprefix('timm/')}."
    if "/" in name:
        return (
            f" For a Hugging Face model or folder, use {choose}transformers. For one that timm saved, put "
            "hf-hub: or local-dir: before the name."
        )
    return ""


def library_model(config: LibraryModel, classes: int, channels: int, size: tuple[int, int]) -> nn.Module:
    require_known(config)
    with _building(config, f"Check model.name, model.args and data.image_size, which is {list(size)}."):
        if config.source == "paddleclas":
            from trainer.models.paddleclas.building import paddleclas_architecture

            return paddleclas_architecture(config.name, config.args, classes, channels, size)
        return from_library(config, classes, channels, size)


def library_config(config: LibraryModel) -> LibraryModel:
    """The config for a new run, with what the library would add for the weights in `pretrained`."""
    with _building(config, "Check model.name."):
        return as_published(config)


@contextlib.contextmanager
def _building(config: LibraryModel, advice: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, AssertionError, RuntimeError, OSError, KeyError) as error:
        if config.name.startswith(("hf-hub:", "hf_hub:", "local-dir:")):
            advice += " A model that transformers saved needs model=transformers, and no prefix."
        raise UserError(
            f"model: {config.source} cannot build {config.name} ({first_line(error)}). {advice}"
        ) from None


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    params = dict(model.named_parameters())
    for name in select(params, patterns, "model.freeze"):
        params[name].requires_grad_(False)
    if not any(param.requires_grad for param in params.values()):
        raise UserError("model.freeze: no parameter is left to train.")


def norms_with_statistics(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if getattr(module, "running_mean", None) is not None]


def frozen_norms(model: nn.Module) -> list[nn.Module]:
    """The norm layers whose weights are frozen. Their running statistics must not change either."""
    return [
        module
        for module in norms_with_statistics(model)
        if (own := list(module.parameters(recurse=False))) and not any(param.requires_grad for param in own)
    ]


def logits_of(output: Any) -> Tensor:
    """The class scores among what a model returned."""
    if isinstance(output, dict):
        output = output.get("logits", next(iter(output.values()), None))
    elif isinstance(output, tuple | list):
        output = output[0]
    if not isinstance(output, Tensor):
        raise UserError(f"model: expected a tensor of class scores, got {type(output).__name__}.")
    return output


def place(model: nn.Module, device: torch.device, channels_last: bool) -> nn.Module:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    for module in model.to(device).modules():
        # Models call `view` on their other 4-d parameters, which would fail in channels_last.
        if type(module) is nn.Conv2d:
            module.to(memory_format=layout)  # type: ignore[call-overload]
    return model
