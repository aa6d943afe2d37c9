"""Measures the range that each activation's 256 levels should cover, and each layer's mean input."""

from collections.abc import Iterable

import numpy as np
import onnx

from trainer.inference.sessions import open_session

Ranges = dict[str, tuple[float, float]]

# A bin is a float's sign, exponent and first 5 bits, so it is 3% wide or less, and needs no range up front.
_DROPPED_BITS = 18
_BINS = 2 ** (32 - _DROPPED_BITS)
_MIDDLES = ((np.arange(_BINS, dtype=np.uint32) << _DROPPED_BITS) + 2 ** (_DROPPED_BITS - 1)).view(np.float32)


class Statistics:
    """Histograms of `tensors`, and sums of the `averaged`. Memory is the same for any number of images."""

    def __init__(self, model: onnx.ModelProto, tensors: Iterable[str], averaged: Iterable[str]) -> None:
        self.images = 0
        self._sums = {name: np.zeros((), np.float32) for name in averaged}
        self._counts = {name: np.zeros(_BINS, np.int64) for name in tensors}
        self._extremes: Ranges = dict.fromkeys(self._counts, (0.0, 0.0))
        exposed = onnx.ModelProto()
        exposed.CopyFrom(model)
        del exposed.graph.output[:]
        exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in self._counts)
        self._session = open_session(exposed.SerializeToString())

    def add(self, image: np.ndarray) -> None:
        """Measure the activations for a batch of one image."""
        self.images += 1
        tensors = self._session.run(None, {"images": image})
        for (name, counts), values in zip(self._counts.items(), tensors, strict=True):
            if name in self._sums:
                self._sums[name] = self._sums[name] + values
            (lowest, highest), values = self._extremes[name], _finite(values)
            self._extremes[name] = float(values.min(initial=lowest)), float(values.max(initial=highest))
            counts += np.bincount(values.reshape(-1).view(np.uint32) >> _DROPPED_BITS, minlength=_BINS)

    def means(self) -> dict[str, np.ndarray]:
        return {name: total / np.float32(self.images) for name, total in self._sums.items()}

    def ranges(self, power: float) -> Ranges:
        """The ranges with the least mean of |error| ** power. A higher power clips fewer outliers."""
        return {
            name: _best_range(counts, *self._extremes[name], power) for name, counts in self._counts.items()
        }


def _finite(values: np.ndarray) -> np.ndarray:
    return values if np.isfinite(values.sum()) else values[np.isfinite(values)]


def _best_range(counts: np.ndarray, lowest: float, highest: float, power: float) -> tuple[float, float]:
    """One tensor's range. It is never wider than the values, since it also replaces a ReLU6 before it."""
    seen = np.flatnonzero(counts)
    seen = seen[np.abs(_MIDDLES[seen]) > np.finfo(np.float32).tiny]  # Zero is exact in any range.
    values, weights = _MIDDLES[seen].astype(np.float64).clip(lowest, highest), counts[seen]
    shares = 2 ** -np.linspace(0, 8, 129)
    lows, highs = lowest * shares, highest * shares
    below = (lows[:, None] - values).clip(0) ** power @ weights
    above = (values - highs[:, None]).clip(0) ** power @ weights
    # The rounding error is spread evenly, up to half a step.
    rounding = weights.sum() * ((highs - lows[:, None]) / 255 / 2) ** power / (power + 1)
    low, high = np.unravel_index((below[:, None] + above + rounding).argmin(), rounding.shape)
    return float(lows[low]), float(highs[high])
