"""Shows a diagnosis as text and as one self-contained HTML page."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from trainer.reporting.pages import render
from trainer.reporting.tables import text_table
from trainer.runtime import shell

_LAYERS_IN_TEXT = 8
_MIN_LOW_SHARE = 0.1  # With less of the work in 16 bits, a change does not count as a cure.

# For each column of a table: its heading, the key of its value, and how to write that.
_Columns = list[tuple[str, str, Callable[[Any], str]]]
_LAYER_COLUMNS: _Columns = [
    ("module", "module", lambda name: name or "(model)"),
    ("output error", "output_error", "{:.1e}".format),
    ("gradient cosine", "gradient_cosine", "{:.4f}".format),
    ("headroom", "headroom", "{:.3g}x".format),
    ("flushed to zero", "flushed_share", "{:.1%}".format),
]
_COMPARISON_COLUMNS: _Columns = [
    ("setting", "setting", str),
    ("step ms", "step_seconds", lambda seconds: f"{seconds * 1e3:.1f}"),
    ("spread", "spread", "{:.0%}".format),
    ("img/s", "images_per_s", "{:.0f}".format),
    ("peak MiB", "peak_tensor_bytes", lambda size: f"{size / 2**20:.1f}"),
    ("data wait", "data_wait", "{:.0%}".format),
    ("casts", "casts", str),
    ("gradient error", "gradient_error", "{:.1e}".format),
]


class _Chart(NamedTuple):
    title: str
    key: str  # of the value in a layer's row
    ticks: list[float]  # The axis is logarithmic, unless it starts at zero.
    is_bad: Callable[[float], bool]


_CHARTS = [
    _Chart("Output error against fp32", "output_error", [1e-5, 1e-3, 0.1, 10], lambda error: error > 0.5),
    _Chart("Headroom to the dtype's maximum", "headroom", [0.01, 1, 100, 1e4, 1e6], lambda room: room <= 1),
    _Chart("Gradient cosine with fp32", "gradient_cosine", [0, 0.5, 1], lambda cosine: cosine < 0.5),
    _Chart("Share of the gradient flushed to zero", "flushed_share", [0, 0.5, 1], lambda share: share > 0.5),
]


class _Advice(NamedTuple):
    lead: str
    overrides: str  # quoted for a shell
    alternative: str


def _cells(rows: list[dict[str, Any]], columns: _Columns) -> list[list[str]]:
    def cell(value: Any, write: Callable[[Any], str]) -> str:
        return "-" if value is None else "not finite" if value == math.inf else write(value)

    return [
        [title for title, _, _ in columns],
        *([cell(row.get(key), write) for _, key, write in columns] for row in rows),
    ]


def _ranked(diagnosis: dict[str, Any]) -> list[dict[str, Any]]:
    return sorted(diagnosis["layers"], key=lambda row: -row["concern"])


def work_kept(low_share: float) -> str:
    if low_share < _MIN_LOW_SHARE:
        return f"This gives up mixed precision: just {low_share:.1%} of the work stays in 16 bits."
    return f"The cure keeps {low_share:.1%} of the work in 16 bits."


def _advice(diagnosis: dict[str, Any]) -> _Advice:
    lead = ""
    if diagnosis["overrides"]:
        kept = f"{diagnosis['low_share']:.1%} of the work"
        lead = f"These overrides cure it, verified by a rerun, and keep {kept} in 16 bits:"
        if diagnosis["low_share"] < _MIN_LOW_SHARE:
            lead = f"These overrides help only by giving up mixed precision: just {kept} stays in 16 bits."
    elif diagnosis["layers"] and not diagnosis["verified"]:
        lead = "No overrides were found that cure it. Train with amp.level=O0."
    alternative = "As an alternative, amp.dtype=bfloat16 passes without overrides, on hardware that has it."
    return _Advice(
        lead, shell.join(diagnosis["overrides"]), alternative if diagnosis["bfloat16_works"] else ""
    )


def as_text(diagnosis: dict[str, Any]) -> str:
    parts = []
    if diagnosis["layers"]:
        worst = _cells(_ranked(diagnosis)[:_LAYERS_IN_TEXT], _LAYER_COLUMNS)
        parts.append(f"The layers furthest from fp32:\n{text_table(worst)}")
    if diagnosis["comparison"]:
        table = text_table(_cells(diagnosis["comparison"], _COMPARISON_COLUMNS))
        parts.append(f"A training step on this machine:\n{table}\n{diagnosis['verdict']}")
    lead, overrides, alternative = _advice(diagnosis)
    lines = [diagnosis["explanation"], lead, f"  {overrides}" if overrides else "", alternative]
    return "\n\n".join([*parts, "\n".join(filter(None, lines))])


def as_html(diagnosis: dict[str, Any]) -> str:
    return render(
        "diagnosis.html",
        **diagnosis,
        advice=_advice(diagnosis),
        names=[row["module"] or "(model)" for row in diagnosis["layers"]],
        charts=[_bar_chart(chart, diagnosis["layers"]) for chart in _CHARTS],
        layer_cells=_cells(_ranked(diagnosis), _LAYER_COLUMNS),
        comparison_cells=_cells(diagnosis["comparison"], _COMPARISON_COLUMNS),
    )


def _bar_chart(chart: _Chart, layers: list[dict[str, Any]]) -> dict[str, Any]:
    """The values for the template's `bar_chart`. Heights run from 0 to 1."""
    scale: Callable[[float], float] = math.log if chart.ticks[0] else float
    bottom, top = chart.ticks[0], chart.ticks[-1]

    def height(value: float) -> float:
        return (scale(min(max(value, bottom), top)) - scale(bottom)) / (scale(top) - scale(bottom))

    bars = []
    for index, row in enumerate(layers):
        if (value := row[chart.key]) is not None:
            text = "not finite" if math.isinf(value) else f"{value:.3g}"
            bar = {"layer": index, "value": value, "text": text, "height": height(value)}
            bars.append(bar | {"is_bad": chart.is_bad(value)})
    extreme = min if chart.is_bad(bottom) else max
    worst = extreme(bars, key=lambda bar: bar["value"], default=None)
    return {
        "title": chart.title,
        "ticks": [(height(tick), f"{tick:g}") for tick in chart.ticks],
        "bars": bars,
        "marked": next((bar for bar in bars if bar["is_bad"]), worst),
    }
