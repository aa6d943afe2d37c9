"""Takes a schedule that was made for one length through a run of another."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

Point = tuple[int, float]  # a step of the run, and where in the schedule that step is


@dataclass(frozen=True)
class Stretch:
    """Between two `points`, the schedule advances evenly. The last point joins the last steps of both."""

    points: Sequence[Point]

    @classmethod
    def evenly(cls, steps: int, schedule_steps: int) -> "Stretch":
        return cls([(0, 0.0), (max(1, steps) - 1, schedule_steps - 1.0)])

    @property
    def steps(self) -> int:
        return self.points[-1][0] + 1

    @property
    def schedule_steps(self) -> int:
        return round(self.points[-1][1]) + 1

    def place_of(self, step: int) -> float:
        steps, places = zip(*self.points, strict=True)
        return float(np.interp(step, steps, places))

    def ending_at(self, steps: int, taken: int) -> "Stretch":
        """For a run of `steps` in all. The steps that are `taken` keep their places, so no rate jumps."""
        latest = taken - 1
        past = [point for point in self.points if point[0] < latest]
        return Stretch([*past, (latest, self.place_of(latest)), (steps - 1, self.points[-1][1])])

    def scaled_to(self, steps: int) -> "Stretch":
        """The same course over another number of steps."""
        factor = (max(1, steps) - 1) / max(1, self.steps - 1)
        return Stretch([(round(step * factor), place) for step, place in self.points])
