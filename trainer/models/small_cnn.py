"""The default model."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

_GRID = 3


class GridPool(nn.AdaptiveAvgPool2d):
    """Adaptive average pooling that also works on MPS, whose kernel needs sizes that divide evenly."""

    def forward(self, input: Tensor) -> Tensor:
        return cell_means(input, _GRID) if input.is_mps else super().forward(input)


def cell_means(x: Tensor, cells: int) -> Tensor:
    for dim in (-2, -1):
        edges = [
            (cell * x.shape[dim] // cells, -(-(cell + 1) * x.shape[dim] // cells)) for cell in range(cells)
        ]
        x = torch.stack([x.narrow(dim, start, end - start).mean(dim) for start, end in edges], dim)
    return x


def small_cnn(num_classes: int, in_chans: int, width: int = 32, dropout: float = 0.1) -> nn.Module:
    """Five convolutions with batch norm, for images of any size."""
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    channels = in_chans
    for index, outputs in enumerate((width, width, width, 2 * width, 2 * width), start=1):
        layers[f"conv{index}"] = nn.Conv2d(channels, outputs, 3, padding=1, bias=False)
        if index in (1, 3):
            # Pooling first leaves the norm and the activation a quarter of the work.
            layers[f"pool{index}"] = nn.MaxPool2d(2, ceil_mode=True)
        layers[f"norm{index}"] = nn.BatchNorm2d(outputs)
        layers[f"relu{index}"] = nn.ReLU()
        channels = outputs
    # A coarse grid keeps where things are, which a global average would lose.
    layers["grid"] = GridPool(_GRID)
    layers["flatten"] = nn.Flatten()
    layers["dropout"] = nn.Dropout(dropout)
    layers["head"] = nn.Linear(_GRID**2 * channels, num_classes)
    return nn.Sequential(layers)
