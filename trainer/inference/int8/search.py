"""Chooses the layers that stay in float. It sees only training images."""

import bisect
import functools
import logging
from collections.abc import Callable, Collection, Iterator

import numpy as np
import onnx

from trainer.inference.int8.calibration import Statistics
from trainer.inference.int8.graph import Graph
from trainer.inference.sessions import open_session
from trainer.runtime.progress import progress_bar

log = logging.getLogger(__name__)

_POWERS = (2, 3, 6)  # from clipping many outliers to clipping almost none
_MAX_RETRIES = 4  # How many of the chosen float layers are tried in int8 once more.
# Each later choice keeps at most this share of the first choice's error.
_HARM_LEFT = (1 / 2, 1 / 4, 1 / 16, 1 / 256)


class Search:
    """`probes` are a few normalised images. `holds` tells whether a model keeps the budget on many more."""

    def __init__(
        self,
        graph: Graph,
        statistics: Statistics,
        probes: np.ndarray,
        softmax: bool,
        holds: Callable[[onnx.ModelProto, str], bool],
    ) -> None:
        self.graph, self._probes, self._softmax, self._holds = graph, probes, softmax, holds
        self._exact = self._outputs(graph.model)
        options = [statistics.ranges(power) for power in _POWERS]
        graph.correct_biases(options[0], statistics.means())
        self._ranges = min(options, key=lambda ranges: self._error(graph.quantized(graph.layers, ranges)))

    def model(self, in_float: Collection[str]) -> onnx.ModelProto:
        in_int8 = [name for name in self.graph.layers if name not in in_float]
        return self.graph.quantized(in_int8, self._ranges)

    def choices(self) -> Iterator[frozenset[str]]:
        """Sets of layers to keep in float: the cheapest that holds the budget, and then ever larger ones."""
        chosen = self._cheapest()
        yield chosen
        first = self._harm_left(chosen)
        for share in _HARM_LEFT:
            before = chosen
            for name in self._ranked:
                if self._harm_left(chosen) > share * first and len(chosen) < len(self._ranked) - 1:
                    chosen |= {name}
            if chosen != before:
                yield chosen

    def _cheapest(self) -> frozenset[str]:
        @functools.cache
        def holds(in_float: frozenset[str]) -> bool:
            return self._holds(self.model(in_float), f"{len(in_float)} layer(s) in float")

        if holds(frozenset()):
            return frozenset()
        # A few layers usually do most of the harm, so the count doubles before it is bisected.
        most, low, high = len(self._ranked) - 1, 1, 1
        while high < most and not holds(frozenset(self._ranked[:high])):
            low, high = high + 1, 2 * high
        high = min(high, most)
        count = bisect.bisect(
            range(high), False, min(low, high), key=lambda n: holds(frozenset(self._ranked[:n]))
        )
        chosen = frozenset(self._ranked[:count])
        # A layer may rank high only for being cheap, and be needless once the later layers are in float.
        for name in sorted(self._ranked[: max(0, count - 1)], key=self._harms.__getitem__)[:_MAX_RETRIES]:
            if self._harms[name] < self._harms[self._ranked[count - 1]] and holds(chosen - {name}):
                chosen -= {name}
        return chosen

    @functools.cached_property
    def _harms(self) -> dict[str, float]:
        """The error in the outputs with each layer alone in int8. Such errors roughly add up."""
        log.info(f"Ranking {len(self.graph.layers)} layers by the harm that int8 does in each.")
        names = progress_bar(self.graph.layers, "ranking", unit="layer")
        return {name: self._error(self.graph.quantized([name], self._ranges)) for name in names}

    @functools.cached_property
    def _ranked(self) -> list[str]:
        """The layers, by the error that float avoids per cost. Even a tiny layer costs two conversions."""
        costs = self.graph.costs()
        return sorted(costs, key=lambda name: -self._harms[name] / (costs[name] + 0.5 / len(costs)))

    def _harm_left(self, in_float: Collection[str]) -> float:
        return sum(harm for name, harm in self._harms.items() if name not in in_float)

    def _outputs(self, model: onnx.ModelProto) -> np.ndarray:
        session = open_session(model.SerializeToString())
        outputs = np.concatenate([session.run(None, {"images": image[None]})[0] for image in self._probes])
        return outputs - outputs.mean(1, keepdims=True) if self._softmax else outputs

    def _error(self, model: onnx.ModelProto) -> float:
        return float(np.nan_to_num(np.square(self._outputs(model) - self._exact).mean(), nan=np.inf))
