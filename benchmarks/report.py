"""What the benchmarks are told, and how they print their results."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from trainer.reporting.tables import text_table

Samples = Mapping[str, Sequence[float]]


@dataclass
class Bench:
    """With `tiny`, every benchmark runs the same code on sizes too small to mean anything."""

    device: torch.device
    scratch: Path
    tiny: bool = False
    verdicts: list[list[str]] = field(default_factory=list)

    def size(self, real: int, tiny: int = 1) -> int:
        return tiny if self.tiny else real

    @property
    def on_cpu(self) -> bool:
        return self.device.type == "cpu"

    def table(self, title: str, samples: Samples, unit: str, against: str) -> None:
        """`unit` is ms for samples in seconds. Ratios are taken round by round."""
        scale = 1e3 if unit == "ms" else 1
        rows = [["", f"median {unit}", "spread", "n", f"over {against}"]]
        for name, values in samples.items():
            scaled = sorted(value * scale for value in values)
            quarter = len(scaled) // 4
            spread = f"{_figure(scaled[quarter])} to {_figure(scaled[-1 - quarter])}"
            over = _figure(ratio(values, samples[against]))
            rows.append([name, _figure(statistics.median(scaled)), spread, str(len(values)), over])
        print(f"\n{title}\n{text_table(rows)}", flush=True)

    def target(
        self, work: str, value: float, at_least: float | None = None, at_most: float | None = None
    ) -> None:
        met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
        bound = f"at least {at_least:g}" if at_most is None else f"at most {at_most:g}"
        self.verdicts.append([work, _figure(value), bound, "-" if self.tiny else "met" if met else "MISSED"])


def ratio(values: Sequence[float], others: Sequence[float]) -> float:
    """The median of the rounds' ratios, which a slow spell of the machine does not move."""
    if len(values) != len(others):
        return statistics.median(values) / statistics.median(others)
    return statistics.median(value / other for value, other in zip(values, others, strict=True))


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
