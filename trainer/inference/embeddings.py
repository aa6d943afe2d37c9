"""Finds the features from which a model's last layer computes its class scores."""

import threading
from typing import Any

from torch import Tensor, nn

from trainer.models.factory import logits_of
from trainer.runtime.errors import UserError


class WithEmbedding(nn.Module):
    """Gives the model's output, and keeps the `embedding` of that batch from the same pass."""

    embedding: Tensor

    def __init__(self, model: nn.Module, from_timm: bool) -> None:
        super().__init__()
        self.model: Any = model
        self.from_timm = from_timm

    def forward(self, images: Tensor) -> Tensor:
        if not self.from_timm:
            return self._from_last_layer(images)
        features = self.model.forward_features(images)
        self.embedding = self.model.forward_head(features, pre_logits=True).flatten(1)
        return self.model.forward_head(features)

    def _from_last_layer(self, images: Tensor) -> Tensor:
        last: list[Tensor] = []
        caller = threading.get_ident()

        def keep(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            if inputs and threading.get_ident() == caller:  # A server's other threads share the model.
                # A head that is a convolution, as in SqueezeNet, is followed by the pooling.
                last[:] = (
                    each.mean((2, 3)) if isinstance(layer, nn.Conv2d) else each
                    for each in (inputs[0], output)
                )

        layers = (each for each in self.model.modules() if isinstance(each, nn.Linear | nn.Conv2d))
        hooks = [layer.register_forward_hook(keep) for layer in layers]
        try:
            logits = logits_of(self.model(images))
        finally:
            for hook in hooks:
                hook.remove()
        if not last or last[1].shape != logits.shape:
            raise UserError(
                "This model has no embeddings: its class scores do not come from a last Linear or Conv2d."
            )
        self.embedding = last[0]
        return logits
