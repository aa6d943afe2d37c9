"""A 3x3 convolution of stride 1 and its gradients in a quarter of the multiplications, by `winograd.c`.

It loses about a digit of fp32's seven, which does not show in a result that is rounded to 16 bits.
"""

import torch
from torch import Tensor

from trainer.kernels.cpu.geometry import LAYOUT, Geometry
from trainer.kernels.native import call


def fits(weight: Tensor, geometry: Geometry) -> bool:
    is_dense = {*geometry.stride, *geometry.dilation} == {1}
    return is_dense and weight.shape[2:] == (3, 3) and weight.itemsize == 2


def _run(
    function: str,
    x: Tensor,
    result: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    turned: bool,
) -> None:
    """Call a kernel for each group. `turned` flips the weight, which gives the input's gradient."""
    x, result, weight = (each.contiguous(memory_format=LAYOUT) for each in (x, result, weight))
    padding, groups = [2 - pad if turned else pad for pad in geometry.padding], geometry.groups
    for group in range(groups):
        fields: list[int] = []
        for images in (x, result):
            _, channels, height, width = images.shape
            first = images.data_ptr() + group * channels // groups * images.itemsize
            fields += first, height, width, channels // groups, channels
        fields += [
            0 if each is None else each.data_ptr() + group * each.nbytes // groups for each in (weight, bias)
        ]
        call("cpu/winograd", function, *fields, x.shape[0], *padding, turned, dtype=x.dtype)


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    result = geometry.empty_result(x, weight)
    _run("convolve", x, result, weight, bias, geometry, False)
    return result


def input_gradient(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    result = torch.empty_like(x, memory_format=LAYOUT)
    _run("convolve", grad, result, weight, None, geometry, True)
    return result


def weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    result = torch.empty_like(weight, memory_format=LAYOUT)
    _run("weight_gradient", x, grad, result, None, geometry, False)
    return result
