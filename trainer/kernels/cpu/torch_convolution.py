"""A convolution and its gradients by torch's own kernels, in the form of our C kernels."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.kernels.cpu.geometry import LAYOUT, Geometry

# With fewer channels, oneDNN's gradient of a strided 1x1 convolution in channels_last writes out of bounds.
_SAFE_CHANNELS = 16


class ByTorch(NamedTuple):
    """Computes in `dtype`, and rounds the result to the input's dtype."""

    dtype: torch.dtype

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
        bias = None if bias is None else bias.to(self.dtype)
        result = F.conv2d(x.to(self.dtype), weight.to(self.dtype), bias, *geometry)
        return result.to(x.dtype, memory_format=LAYOUT)

    def input_gradient(self, grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
        # Only the input's shape and layout are read.
        return self._gradient(0, grad, torch.empty_like(x, dtype=self.dtype), weight, geometry)

    def weight_gradient(self, grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
        return self._gradient(1, grad, x, weight, geometry)

    def _gradient(self, which: int, grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
        operands = [each.to(self.dtype) for each in (grad, x, weight)]
        if weight.shape[2:] == (1, 1) and max(geometry.stride) > 1 and weight.shape[1] < _SAFE_CHANNELS:
            operands = [each.clone(memory_format=torch.contiguous_format) for each in operands]
        settings = (*geometry[:3], False, [0, 0], geometry.groups, [which == 0, which == 1, False])
        result = torch.ops.aten.convolution_backward(*operands, None, *settings)[which]
        return result.to(grad.dtype, memory_format=LAYOUT)
