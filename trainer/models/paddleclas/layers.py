"""The few layers that PaddleClas computes otherwise than timm and torchvision do."""

import torch
import torch.nn.functional as F
from timm.models.swin_transformer import SwinTransformerBlock, window_partition, window_reverse
from torch import Tensor, nn


class ShrinkingDropout(nn.Dropout):
    """Paddle's `downscale_in_infer`: it scales down in evaluation, where torch scales up in training."""

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout(input, self.p, self.training) * (1 - self.p)


class SteepGate(nn.Module):
    """A hard sigmoid with a slope of 0.2, not 1/6."""

    def forward(self, x: Tensor) -> Tensor:
        return F.hardsigmoid(x * 1.2)


class LopsidedConv2d(nn.Conv2d):
    """Pads the bottom and the right by one stride more than the top and the left."""

    def forward(self, input: Tensor) -> Tensor:
        padded = F.pad(input, (0, self.stride[1], 0, self.stride[0]))
        return super().forward(padded)


class PaddedSwinBlock(SwinTransformerBlock):
    """Pads to whole windows before it shifts them, not after."""

    def forward(self, x: Tensor) -> Tensor:
        _, height, width, channels = x.shape
        window, shift = self.window_size, self.shift_size
        padded = F.pad(self.norm1(x), (0, 0, 0, -width % window[1], 0, -height % window[0]))
        windows = window_partition(torch.roll(padded, (-shift[0], -shift[1]), (1, 2)), window)
        attended = self.attn(windows.view(-1, self.window_area, channels), mask=self.attn_mask)
        joined = window_reverse(attended.view(-1, *window, channels), window, *padded.shape[1:3])
        x = x + self.drop_path1(torch.roll(joined, shift, (1, 2))[:, :height, :width])
        return x + self.drop_path2(self.mlp(self.norm2(x)))
