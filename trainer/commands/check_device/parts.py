"""The model, the data and the callback that the checks' runs name as their `_target_`."""

from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from PIL import Image
from torch import Tensor, nn

from trainer.engine.callbacks.interface import Run

CLASSES = 1000  # of the timed models


class Net(nn.Sequential):
    """A small network for the 8x8 digits. With cuDNN set to be deterministic, each of its operators is.

    With `overflows`, the second convolution's results exceed float16's range. `bytes_per_image` is memory
    that a training pass asks for, as a large model's activations would.
    """

    compiled_passes: Tensor

    def __init__(
        self,
        num_classes: int,
        in_chans: int,
        dropout: float = 0.1,
        overflows: bool = False,
        bytes_per_image: int = 0,
    ) -> None:
        first = nn.Conv2d(in_chans, 16, 3, padding=1, bias=False)
        second = nn.Conv2d(16, 32, 3, stride=2, padding=1, bias=False)
        head = nn.Flatten(), nn.Dropout(dropout), nn.Linear(32 * 4 * 4, num_classes)
        super().__init__(first, nn.BatchNorm2d(16), nn.ReLU(), second, nn.BatchNorm2d(32), nn.ReLU(), *head)
        if overflows:
            second.weight.detach().mul_(2e5)
        self.bytes_per_image = bytes_per_image
        self.register_buffer("compiled_passes", torch.zeros((), dtype=torch.int64))

    def forward(self, input: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            self.compiled_passes.add_(1)
        if self.bytes_per_image and self.training and torch.is_grad_enabled():
            input.new_empty(len(input) * self.bytes_per_image, dtype=torch.uint8)
        return super().forward(input)


class Noise:
    """A data set of `count` random images."""

    def __init__(self, split: str, count: int) -> None:
        self.classes, self.count, self.seed = list(range(CLASSES)), count, int(split == "train")

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        pixels = np.random.default_rng([self.seed, index]).integers(256, size=(32, 32, 3), dtype=np.uint8)
        return Image.fromarray(pixels), index % CLASSES


class SaveEachRank:
    """Leaves each rank's parameters in the working folder."""

    def on_end(self, run: Run, _summary: dict[str, Any]) -> None:
        parameters = {name: value.detach().cpu().contiguous() for name, value in run.model.named_parameters()}
        safetensors.torch.save_file(parameters, Path(f"rank{run.rank}.safetensors"))
