"""Temperature scaling: a model's logits are divided by one number, so that its scores are probabilities."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainer.config.losses import Activation
from trainer.models.factory import logits_of


@dataclass(frozen=True)
class Temperature:
    value: float
    activation: Activation

    def __call__(self, outputs: Tensor) -> Tensor:
        if self.activation == "none":  # The outputs are probabilities already.
            return torch.sigmoid(outputs.float().logit() / self.value)
        return outputs.float() / self.value

    def attach_to(self, model: nn.Module) -> None:
        """As a hook, so that the model keeps its class and the names of its weights."""
        model.register_forward_hook(self._on_output)
        vars(model)["ampclas_temperature"] = self

    def _on_output(self, model: nn.Module, inputs: Any, output: Any) -> Tensor:
        return self(logits_of(output))


def temperature_of(model: nn.Module) -> Temperature | None:
    """For code that gets logits without calling the model, and so passes the hook by."""
    return vars(model).get("ampclas_temperature")
