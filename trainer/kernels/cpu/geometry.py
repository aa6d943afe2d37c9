"""The sizes and layouts of a 2-d convolution, and the form in which the C kernels read them.

A *tap* is one place in the filter's window: a 3x3 filter has three taps along each axis.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Size, Tensor

LAYOUT = torch.channels_last
# A small model's step has hundreds of convolutions that each take less time than working out their windows.
_cached = functools.lru_cache(4096)


class Window(NamedTuple):
    """Along one axis, tap `t` of position `p` lies on pixel `start + p * step + t * gap`."""

    positions: int
    step: int = 1
    start: int = 0
    taps: int = 1
    gap: int = 1

    def trimmed(self, size: int) -> tuple[int, "Window"]:
        """The first tap that reaches an axis of `size` pixels, and the window of just the taps that do."""
        last_start = self.start + (self.positions - 1) * self.step
        first = min(self.taps - 1, max(0, -(last_start // self.gap)))
        end = max(first + 1, min(self.taps, (size - 1 - self.start) // self.gap + 1))
        return first, Window(self.positions, self.step, self.start + first * self.gap, end - first, self.gap)


class Phase(NamedTuple):
    """Along one axis, the input's pixels that a stride treats alike.

    Their gradient is a convolution of stride 1 over the result's gradient, with some of the taps in reverse.
    """

    pixels: Window
    over_result: Window
    first_tap: int
    tap_step: int


class Geometry(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int = 1

    def _window(self, dim: int, images: Size, weight: Size) -> Window:
        step, pad, gap, taps = self.stride[dim], self.padding[dim], self.dilation[dim], weight[2 + dim]
        return Window((images[2 + dim] + 2 * pad - gap * (taps - 1) - 1) // step + 1, step, -pad, taps, gap)

    @_cached
    def windows(self, images: Size, weight: Size) -> tuple[Window, ...]:
        """The windows down and across, for an input and a weight of these shapes."""
        return self._window(0, images, weight), self._window(1, images, weight)

    @_cached
    def trimmed_windows(self, images: Size, weight: Size) -> tuple[tuple[int, Window], ...]:
        return tuple(map(Window.trimmed, self.windows(images, weight), images[2:]))

    def result_shape(self, x: Tensor, weight: Tensor) -> tuple[int, ...]:
        # A compiler's symbolic sizes cannot be hashed, so this avoids the cache.
        down, across = self._window(0, x.shape, weight.shape), self._window(1, x.shape, weight.shape)
        return x.shape[0], weight.shape[0], down.positions, across.positions

    def empty_result(self, x: Tensor, weight: Tensor) -> Tensor:
        return torch.empty(self.result_shape(x, weight), dtype=x.dtype, device=x.device, memory_format=LAYOUT)

    def phases(self, x: Tensor, weight: Tensor) -> tuple[Tensor, list[tuple[Phase, Phase]]]:
        """A tensor for the input's gradient, and the phases that fill it. Pixels that no tap meets are 0."""
        pairs, complete = self._pairs_of_phases(x.shape, weight.shape)
        grad = torch.empty_like(x, memory_format=LAYOUT)
        return grad if complete else grad.zero_(), pairs

    @_cached
    def _pairs_of_phases(self, images: Size, weight: Size) -> tuple[list[tuple[Phase, Phase]], bool]:
        """Each pair of a phase down and a phase across, and whether the pairs reach every pixel."""
        downs, acrosses = map(_phases, self.windows(images, weight), images[2:])
        pairs = list(itertools.product(downs, acrosses))
        reached = sum(down.pixels.positions * across.pixels.positions for down, across in pairs)
        return pairs, reached == images[2] * images[3]


def _phases(window: Window, size: int) -> Iterator[Phase]:
    positions, step, start, taps, gap = window
    common = math.gcd(step, gap)
    for offset in range(min(step, size)):
        if met := [tap for tap in range(taps) if (offset - start - tap * gap) % step == 0]:
            pixels = Window(-((offset - size) // step), step, offset)
            first = (offset - start - met[-1] * gap) // step
            untrimmed = Window(pixels.positions, 1, first, len(met), gap // common)
            skipped, over_result = untrimmed.trimmed(positions)
            yield Phase(pixels, over_result, met[-1 - skipped], -step // common)


def patches(images: Tensor, windows: Sequence[Window] | None = None, groups: int = 1) -> tuple[int, ...]:
    """`Patches` in patches.h, for images whose channels lie side by side. By default a row is a pixel."""
    (count, channels, height, width), (by_image, _, by_row, by_column) = images.shape, images.stride()
    down, across = windows or (Window(height), Window(width))
    head = (images.data_ptr(), channels // groups, count, by_image, channels // groups)
    return (*head, *down, height, by_row, *across, width, by_column)


def axis(count: int, pitch: int) -> tuple[int, ...]:
    """An `Axis` of patches.h that visits `count` places, `pitch` values apart."""
    return (count, 1, 0, 1, 1, count, pitch)


def matrix(data: Tensor, rows: int, columns: int, by_row: int, by_group: int = 0) -> tuple[int, ...]:
    """`Patches` for a plain matrix."""
    return (data.data_ptr(), by_group, rows, by_row, columns, *axis(1, by_row) * 2)


def with_channels_together(images: Tensor) -> Tensor:
    """The images with each pixel's channels side by side. A slice of channels_last needs no copy."""
    return images if images.stride(1) == 1 else images.contiguous(memory_format=LAYOUT)


def suggests_channels_last(images: Tensor) -> bool:
    """Whether torch takes these strides for channels_last when it lays out a result.

    With one channel or one pixel, a tensor is contiguous in both layouts, so `is_contiguous` cannot tell.
    """
    least, strides = 0, images.stride()
    for dim in (1, 3, 2, 0):
        if strides[dim] < least or (dim == 0 and least == strides[1]):
            return False
        least = strides[dim] * images.shape[dim]
    return strides[1] > 0
