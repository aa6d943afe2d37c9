"""Shows a diagnosis as text and as one self-contained HTML page."""

import math
from collections.abc import Callable
from html import escape
from typing import Any

from trainer.reporting.tables import text_table
from trainer.runtime import shell

_RANKED_IN_TEXT = 8
_HARDLY_ANY = 0.1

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
    if low_share < _HARDLY_ANY:
        return f"This gives up mixed precision: just {low_share:.1%} of the work stays in 16 bits."
    return f"The cure keeps {low_share:.1%} of the work in 16 bits."


def _advice(diagnosis: dict[str, Any]) -> tuple[str, str, str]:
    """What leads up to the overrides, the overrides as a shell takes them, and the alternative."""
    lead = ""
    if diagnosis["overrides"]:
        kept = f"{diagnosis['low_share']:.1%} of the work"
        lead = f"These overrides cure it, verified by a rerun, and keep {kept} in 16 bits:"
        if diagnosis["low_share"] < _HARDLY_ANY:
            lead = f"These overrides help only by giving up mixed precision: just {kept} stays in 16 bits."
    elif diagnosis["layers"] and not diagnosis["verified"]:
        lead = "No overrides were found that cure it. Train with amp.level=O0."
    alternative = "As an alternative, amp.dtype=bfloat16 passes without overrides, on hardware that has it."
    return lead, shell.join(diagnosis["overrides"]), alternative if diagnosis["bfloat16_works"] else ""


def as_text(diagnosis: dict[str, Any]) -> str:
    parts = []
    if diagnosis["layers"]:
        worst = _cells(_ranked(diagnosis)[:_RANKED_IN_TEXT], _LAYER_COLUMNS)
        parts.append(f"The layers furthest from fp32:\n{text_table(worst)}")
    if diagnosis["comparison"]:
        table = text_table(_cells(diagnosis["comparison"], _COMPARISON_COLUMNS))
        parts.append(f"A training step on this machine:\n{table}\n{diagnosis['verdict']}")
    lead, overrides, alternative = _advice(diagnosis)
    parts.append(
        "\n".join(filter(None, [diagnosis["explanation"], lead, overrides and f"  {overrides}", alternative]))
    )
    return "\n\n".join(parts)


_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif;
  max-width: 62rem; margin: 2rem auto; padding: 0 1rem; color: #1c2430; }
.finding { border-left: 5px solid #c0392b; background: #f6f7f9;
  padding: .3rem 1rem; overflow-wrap: anywhere; }
.finding.healthy { border-color: #2e8b57; }
pre { background: #1c2430; color: #fff; padding: .7rem; white-space: pre-wrap; user-select: all; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
td, th { text-align: right; padding: .2rem .6rem; border-bottom: 1px solid #dde1e6; }
td:first-child, th:first-child { text-align: left; overflow-wrap: anywhere; }
.charts { display: grid; gap: 1rem;
  grid-template-columns: repeat(auto-fit, minmax(min(24rem, 100%), 1fr)); }
figure, figure p { margin: 0; overflow-wrap: anywhere; } figcaption { font-weight: 600; }
svg { width: 100%; } svg text { font-size: 11px; fill: #556; }
svg line { stroke: #dde1e6; } rect { fill: #3b78b5; } rect.bad { fill: #c0392b; }
"""


def as_html(diagnosis: dict[str, Any]) -> str:
    lead, overrides, alternative = map(escape, _advice(diagnosis))
    policy, rows = diagnosis["amp"], diagnosis["layers"]
    body = [
        f"<h1>Precision diagnosis: {policy['level']}, {policy['dtype']}</h1>",
        f'<div class="finding {diagnosis["cause"]}">',
        f"<p><strong>{escape(diagnosis['explanation'])}</strong></p>",
        lead and f"<p>{lead}</p>",
        overrides and f"<pre>{overrides}</pre>",
        alternative and f"<p>{alternative}</p>",
        "</div>",
    ]
    if rows:
        charts = [
            _chart(
                rows, "Output error against fp32", "output_error", [1e-5, 1e-3, 0.1, 10], lambda v: v > 0.5
            ),
            _chart(
                rows,
                "Headroom to the dtype's maximum",
                "headroom",
                [0.01, 1, 100, 1e4, 1e6],
                lambda v: v <= 1,
            ),
            _chart(rows, "Gradient cosine with fp32", "gradient_cosine", [0, 0.5, 1], lambda v: v < 0.5),
            _chart(
                rows, "Share of the gradient flushed to zero", "flushed_share", [0, 0.5, 1], lambda v: v > 0.5
            ),
        ]
        body += ["<h2>Layers, from input to output</h2>", '<div class="charts">', *charts, "</div>"]
    if diagnosis["comparison"]:
        body += ["<h2>A training step on this machine</h2>", f"<p>{escape(diagnosis['verdict'])}</p>"]
        body.append(_html_table(_cells(diagnosis["comparison"], _COMPARISON_COLUMNS)))
    if rows:
        body += [
            "<h2>Layers, furthest from fp32 first</h2>",
            _html_table(_cells(_ranked(diagnosis), _LAYER_COLUMNS)),
        ]
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    head += "<title>Precision diagnosis</title>"
    return (
        f'<!doctype html>\n<html lang="en">{head}<style>{_STYLE}</style>\n'
        + "\n".join(filter(None, body))
        + "</html>\n"
    )


def _html_table(cells: list[list[str]]) -> str:
    rows = (
        "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row)
        for tag, row in zip(["th"] + ["td"] * len(cells), cells, strict=False)
    )
    return "<table>" + "\n".join(f"<tr>{row}</tr>" for row in rows) + "</table>"


def _chart(
    rows: list[dict[str, Any]], title: str, key: str, ticks: list[float], is_bad: Callable[[float], bool]
) -> str:
    """A bar for each layer. The axis is logarithmic unless it starts at zero."""
    left, width, top, height = 44, 430, 8, 130
    warp: Callable[[float], float] = math.log if ticks[0] else float

    def level(value: float) -> float:
        share = (warp(min(max(value, ticks[0]), ticks[-1])) - warp(ticks[0])) / (
            warp(ticks[-1]) - warp(ticks[0])
        )
        return top + height * (1 - share)

    shapes = [
        f'<line x1="{left}" x2="{left + width}" y1="{level(tick):.1f}" y2="{level(tick):.1f}"/>'
        f'<text x="{left - 4}" y="{level(tick) + 4:.1f}" text-anchor="end">{tick:g}</text>'
        for tick in ticks
    ]
    step = width / len(rows)
    for index, row in enumerate(rows):
        if (value := row[key]) is not None:
            y = min(level(value), top + height - 2)
            box = f'x="{left + index * step:.1f}" y="{y:.1f}" width="{step * 0.85:.1f}"'
            box += f' height="{top + height - y:.1f}" class="{"bad" * is_bad(value)}"'
            label = escape(f"{row['module'] or '(model)'}: {value:.3g}")
            shapes.append(f"<rect {box}><title>{label}</title></rect>")
    # Names would overlap under so many bars, so the ends and the worst one are named.
    known = [(row[key], index) for index, row in enumerate(rows) if row[key] is not None]
    names = [escape(row["module"] or "(model)") for row in rows]
    shapes.append(f'<text x="{left}" y="{top + height + 24}">{names[0]}</text>')
    shapes.append(f'<text x="{left + width}" y="{top + height + 24}" text-anchor="end">{names[-1]}</text>')
    note = ""
    if known:
        first_bad = next((each for each in known if is_bad(each[0])), None)
        value, index = first_bad or (min if is_bad(ticks[0]) else max)(known)
        middle = left + (index + 0.425) * step
        shapes.append(f'<text x="{middle:.1f}" y="{top + height + 11}" text-anchor="middle">▲</text>')
        figure = "not finite" if math.isinf(value) else f"{value:.3g}"
        note = f"<p>▲ {'First at fault' if first_bad else 'Worst'}: {names[index]}, {figure}</p>"
    if all(row[key] is None for row in rows):
        shapes.append(f'<text x="{left + 8}" y="{top + 40}">No gradients: the forward pass failed.</text>')
    picture = f'<svg viewBox="0 0 480 168" role="img">{"".join(shapes)}</svg>'
    return f"<figure><figcaption>{escape(title)}</figcaption>{picture}{note}</figure>"
