"""Line charts for pages. The browser draws their text, so that it shows in any script."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.ticker import MaxNLocator

_COLOURS = "#3b6fb6 #d97706 #15803d #be123c #7e22ce #78350f #db2777 #475569 #65a30d #0891b2".split()
_MAX_POINTS = 400  # of one line
# The area inside the axes, in the units of the `chart` macro of report.html.
_LEFT = 48
_TOP = 8
_WIDTH = 340
_HEIGHT = 200


class Line(NamedTuple):
    label: str
    x: Any
    y: Any
    dashed: bool = False


def usual_range(values: Sequence[float | None]) -> tuple[float, float] | None:
    """Limits for an axis that a spike would otherwise flatten. None if there is no spike."""
    finite = np.array([value for value in values if value is not None and math.isfinite(value)])
    if len(finite) < 4:
        return None
    # A loss starts high, and that is no spike. The first value stays in view, up to ten times the second.
    top = max(np.quantile(finite, 0.95, method="lower"), min(finite[0], 10 * finite[1]))
    low, reach = finite.min(), top - finite.min()
    return (low - 0.05 * reach, top + 0.25 * reach) if 0 < 3 * reach < finite.max() - low else None


def chart(
    title: str,
    x_name: str,
    lines: Sequence[Line],
    y_range: tuple[float, float] | None = None,
    x_range: tuple[float, float] | None = None,
    marks: Sequence[float] = (),
) -> dict[str, Any]:
    """The values for the template's `chart` macro. `marks` are the steps at which overflow was healed."""
    points = [np.array([line.x, line.y], dtype=float).T for line in lines]
    points = [each[np.isfinite(each).all(1)] for each in points]
    every = np.concatenate(points) if any(map(len, points)) else np.zeros((1, 2))
    (left, right), (low, high) = (
        given or _widened(column.min(), column.max())
        for given, column in zip((x_range, y_range), every.T, strict=True)
    )

    def across(x: Any) -> Any:
        return np.round(_LEFT + (x - left) / (right - left) * _WIDTH, 1)

    def down(y: Any) -> Any:
        return np.round(_TOP + (high - np.clip(y, low, high)) / (high - low) * _HEIGHT, 1)

    drawn = []
    for index, (line, each) in enumerate(zip(lines, points, strict=True)):
        kept = each[np.linspace(0, len(each) - 1, min(len(each), _MAX_POINTS)).astype(int)]
        places = list(zip(across(kept[:, 0]).tolist(), down(kept[:, 1]).tolist(), strict=True))
        drawn.append({**line._asdict(), "colour": _COLOURS[index % len(_COLOURS)], "points": places})
    return {
        "title": title,
        "x_name": x_name,
        "lines": drawn,
        "marks": [across(mark) for mark in marks],
        "x_ticks": [(across(tick), f"{tick:g}") for tick in _ticks(left, right)],
        "y_ticks": [(down(tick), f"{tick:.4g}") for tick in _ticks(low, high)],
    }


def _widened(low: float, high: float) -> tuple[float, float]:
    margin = 0.04 * (high - low) or 0.1 * abs(high) or 1.0
    return low - margin, high + margin


def _ticks(low: float, high: float) -> list[float]:
    ticks = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(low, high)
    return [tick + 0.0 for tick in ticks if low <= tick <= high + 1e-9 * abs(high)]
