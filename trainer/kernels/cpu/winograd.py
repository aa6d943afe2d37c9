"""A 3x3 convolution of stride 1 and its gradients in a quarter of the multiplications, by `winograd.c`.

It loses about a digit of fp32's seven, which does not show in a result that is rounded to 16 bits.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from trainer.kernels.cpu.geometry import LAYOUT, Geometry
from trainer.kernels.native import call


def fits(weight: Tensor, geometry: Geometry) -> bool:
    plain = {*geometry.stride, *geometry.dilation, geometry.groups} == {1}
    return plain and weight.shape[2:] == (3, 3) and weight.itemsize == 2


def _run(
    function: str,
    x: Tensor,
    result: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: Sequence[int],
    turned: bool,
) -> None:
    x, result, weight = (each.contiguous(memory_format=LAYOUT) for each in (x, result, weight))
    images = (x, *x.shape[2:], x.shape[1], result, *result.shape[2:], result.shape[1])
    call("cpu/winograd", function, *images, weight, bias, x.shape[0], *padding, turned, dtype=x.dtype)


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    result = geometry.empty_result(x, weight)
    _run("convolve", x, result, weight, bias, geometry.padding, False)
    return result


def input_gradient(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    result = torch.empty_like(x, memory_format=LAYOUT)
    _run("convolve", grad, result, weight, None, [2 - pad for pad in geometry.padding], True)
    return result


def weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    result = torch.empty_like(weight, memory_format=LAYOUT)
    _run("weight_gradient", x, grad, result, None, geometry.padding, False)
    return result
