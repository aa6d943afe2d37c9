"""Loads pretrained weights into a model that may have a new head or other input channels."""

import logging
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from trainer.config.model import LibraryModel, ModelConfig
from trainer.models.factory import timm_model
from trainer.runtime.errors import UserError, first_line

log = logging.getLogger(__name__)

_NONE_PUBLISHED = "{key}: {source} has no published weights. Give a file or a run folder."

Statistics = tuple[tuple[float, ...], tuple[float, ...]]


class Pretrained(NamedTuple):
    origin: str
    weights: dict[str, Tensor]
    statistics: Statistics | None  # the mean and std that the weights were trained with


def require_source(config: ModelConfig, key: str) -> None:
    if isinstance(config.pretrained, str):
        if config.pretrained and not (path := Path(config.pretrained).expanduser()).exists():
            raise UserError(
                f"{key}: there is no file {path}. Give true, false, a file of weights or a run folder."
            )
    elif config.pretrained and not isinstance(config, LibraryModel):
        raise UserError(_NONE_PUBLISHED.format(key=key, source=config.source))


def from_hub(config: ModelConfig, size: tuple[int, int], key: str) -> Pretrained:
    if not isinstance(config, LibraryModel):
        raise UserError(_NONE_PUBLISHED.format(key=key, source=config.source))
    try:
        if config.source == "timm":
            model = timm_model(config, size, pretrained=True)
        else:
            from torchvision import models

            model = models.get_model(config.name, weights="DEFAULT")
    except Exception as error:  # Each download library has errors of its own.
        raise UserError(
            f"{key}: cannot get weights for {config.name} from {config.source} ({first_line(error)}). "
            f"To use a local file, set {key}=FILE."
        ) from None
    return Pretrained(
        f"{config.source}'s {config.name}", model.state_dict(), published_statistics(config, model)
    )


def published_statistics(config: ModelConfig, model: nn.Module) -> Statistics | None:
    card: Any = getattr(model, "pretrained_cfg", None)
    if card and "mean" in card:
        return tuple(card["mean"]), tuple(card["std"])
    if isinstance(config, LibraryModel) and config.source == "torchvision":
        from torchvision import models

        transform = models.get_model_weights(config.name).DEFAULT.transforms()
        if config.name in ("googlenet", "inception_v3"):
            return (0.5,) * 3, (0.5,) * 3  # What their transform_input, which is off here, converts to.
        return tuple(transform.mean), tuple(transform.std)
    return None


def read_weights(path: Path, key: str) -> dict[str, Tensor]:
    """A safetensors or torch file's tensors. No code in the file is run."""
    try:
        if path.suffix == ".safetensors":
            content: Any = safetensors.torch.load_file(path)
        else:
            content = torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, KeyError, pickle.UnpicklingError, safetensors.SafetensorError):
        raise UserError(f"{key}: {path} is not a safetensors or torch file of plain weights.") from None
    for wrapper in ("state_dict", "model_state_dict", "model"):
        if isinstance(content, dict) and isinstance(content.get(wrapper), dict):
            content = content[wrapper]
    if not isinstance(content, dict):
        raise UserError(f"{key}: {path} does not hold a state_dict.")
    return {name: value for name, value in content.items() if isinstance(value, Tensor)}


def load_matching(model: nn.Module, pretrained: Pretrained, key: str) -> list[str]:
    """Load each tensor that fits, report the rest, and return the names that keep their fresh values."""
    own, given = model.state_dict(), pretrained.weights
    for prefix in ("module.", "_orig_mod.", "model."):  # left by wrappers
        if all(name.startswith(prefix) and name not in own for name in given):
            given = {name.removeprefix(prefix): value for name, value in given.items()}
    given = {
        name: _adapt_channels(value, own[name]) if name in own else value for name, value in given.items()
    }
    fitting = {name: value for name, value in given.items() if name in own and value.shape == own[name].shape}
    if not any(value.dim() > 1 for value in fitting.values()):
        raise UserError(
            f"{key}: no weight of {pretrained.origin} fits this model. Is it another architecture?"
        )
    model.load_state_dict(fitting, strict=False)
    fresh = [name for name in own if name not in fitting and not name.endswith("num_batches_tracked")]
    log.info(f"Loaded {len(fitting)} of {len(own)} tensors from {pretrained.origin}.")
    for names, fate in (
        (fresh, "Not loaded, so newly initialised"),
        ([n for n in given if n not in own], "Unused"),
    ):
        if names:
            log.warning(f"{fate}: {', '.join(names)}")
    return fresh


def _adapt_channels(weight: Tensor, wanted: Tensor) -> Tensor:
    """A first convolution for grey images from one for colour, or the reverse. Grey input gives the same."""
    if weight.dim() == wanted.dim() == 4 and {weight.shape[1], wanted.shape[1]} == {1, 3}:
        return weight.float().sum(1, keepdim=True).expand(-1, wanted.shape[1], -1, -1) / wanted.shape[1]
    return weight
