"""Finds the features from which a model's last layer computes its class scores."""

import threading
from typing import Any

from torch import Tensor, nn

from trainer.models.factory import logits_of
from trainer.models.temperature import temperature_of
from trainer.runtime.errors import UserError


def of_timm_model(model: Any, images: Tensor) -> tuple[Tensor, Tensor]:
    """The logits and the features, from one pass."""
    maps = model.forward_features(images)
    features = model.forward_head(maps, pre_logits=True).flatten(1)
    logits, temperature = logits_of(model.forward_head(maps)), temperature_of(model)
    return temperature(logits) if temperature else logits, features


def of_any_model(model: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
    """The logits, and the input of the last linear or convolutional layer that ran."""
    last: list[Tensor] = []
    caller = threading.get_ident()

    def keep(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if inputs and threading.get_ident() == caller:  # A server's other threads share the model.
            last[:] = inputs[0], output
            if isinstance(layer, nn.Conv2d):  # Such a head, as in SqueezeNet, is followed by the pooling.
                last[:] = [each.mean((2, 3)) for each in last]

    layers = (each for each in model.modules() if isinstance(each, nn.Linear | nn.Conv2d))
    hooks = [layer.register_forward_hook(keep) for layer in layers]
    try:
        logits = logits_of(model(images))
    finally:
        for hook in hooks:
            hook.remove()
    if not last or last[1].shape != logits.shape:
        raise UserError(
            "This model has no embeddings: its class scores do not come from a last Linear or Conv2d."
        )
    return logits, last[0]
