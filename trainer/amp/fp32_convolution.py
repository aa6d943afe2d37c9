"""Gives a model that trains in fp32 on a CPU the faster convolutions that the 16-bit levels get."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from trainer.compat.torch_private import replace_convolution
from trainer.kernels.cpu import convolution
from trainer.kernels.cpu.geometry import Geometry


def conv2d(input: Tensor, weight: Tensor, bias: Tensor | None, **geometry: Any) -> Tensor:
    """`F.conv2d`, by our kernel where that applies. A mode sees one call, so counting changes no result."""
    if torch.compiler.is_compiling():
        return F.conv2d(input, weight, bias, **geometry)
    if has_torch_function((input,)):
        return handle_torch_function(conv2d, (input,), input, weight, bias, **geometry)
    in_fp32 = input.dtype is weight.dtype is torch.float32 and not torch.is_autocast_enabled("cpu")
    trains = weight.requires_grad and torch.is_grad_enabled()
    if in_fp32 and trains and convolution.applies(input, weight, bias, shape := Geometry(**geometry)):
        return convolution.Convolution.apply(input, weight, bias, *shape)
    return F.conv2d(input, weight, bias, **geometry)


def install(model: nn.Module) -> None:
    for module in model.modules():
        plain = type(module) is nn.Conv2d and module.groups == 1 and module.padding_mode == "zeros"
        if plain and not isinstance(module.padding, str):
            geometry = {name: getattr(module, name) for name in ("stride", "padding", "dilation")}
            replace_convolution(module, functools.partial(conv2d, **geometry))
