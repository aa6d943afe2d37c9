"""The sizes of a 2-d convolution, and the form in which the C kernels read them."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

LAYOUT = torch.channels_last


class Geometry(NamedTuple):
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]

    def out_size(self, x: Tensor, weight: Tensor) -> list[int]:
        sides = zip(x.shape[2:], weight.shape[2:], *self, strict=True)
        return [(side + 2 * pad - gap * (taps - 1) - 1) // step + 1 for side, taps, step, pad, gap in sides]

    def empty_result(self, x: Tensor, weight: Tensor) -> Tensor:
        shape = (x.shape[0], weight.shape[0], *self.out_size(x, weight))
        return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=LAYOUT)

    def for_c(self, x: Tensor, weight: Tensor) -> Tensor:
        axes = zip(x.shape[2:], self.out_size(x, weight), weight.shape[2:], *self, strict=True)
        return _table((x.shape[1], *(value for axis in axes for value in axis)))


@functools.lru_cache(1024)
def _table(values: tuple[int, ...]) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu")


def as_rows(images: Tensor) -> Tensor:
    """A row for each pixel of channels_last images."""
    return images.permute(0, 2, 3, 1).flatten(0, 2)


def runs(count: int, most: int) -> Iterator[tuple[int, int]]:
    """The start and the length of each of a few equal parts."""
    length = -(-count // -(-count // most))
    return ((start, min(length, count - start)) for start in range(0, count, length))
