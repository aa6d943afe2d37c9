"""A model together with what it takes to call it on pixels."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from trainer.data.transforms.device_stage import Normalize
from trainer.data.transforms.pipeline import Preprocessing
from trainer.models.factory import logits_of


@dataclass
class Classifier:
    model: nn.Module
    preprocessing: Preprocessing
    normalize: Normalize

    @property
    def device(self) -> torch.device:
        return self.normalize.device

    @property
    def channels_last(self) -> bool:
        return self.normalize.layout is torch.channels_last

    def __call__(self, pixels: Tensor) -> Tensor:
        return logits_of(self.model(self.normalize(pixels)))
