"""How many steps a run starts out to take: by its epochs or steps, or by the time that it is given."""

from typing import NamedTuple

from trainer.config.train import Loop
from trainer.optim.stretch import Stretch
from trainer.runs.checkpoint import Checkpoint

_ENDLESS = 10**12
_FIRST_GUESS = 1000  # at the least, so that the steps before the first timing use little of the schedule


class Length(NamedTuple):
    steps: int
    most_steps: int  # that a timed run may come to
    stretch: Stretch | None = None
    earlier_seconds: float = 0.0  # of the commands that a timed run continues

    @property
    def schedule_steps(self) -> int:
        """The length that the schedule is made for, before it is stretched."""
        return self.stretch.schedule_steps if self.stretch else self.steps


def of_run(loop: Loop, steps_per_epoch: int, resumed: Checkpoint | None) -> Length:
    stated = loop.epochs * steps_per_epoch if loop.max_steps is None else loop.max_steps
    if loop.minutes is None or not stated:
        return Length(stated, stated, Stretch(loop.stretch).scaled_to(stated) if loop.stretch else None)
    most = _ENDLESS if loop.fill_minutes else stated
    timed, taken = (resumed.state["timed"], resumed.state["steps"]) if resumed else (None, 0)
    if not (resumed and timed):
        steps = min(most, max(stated, taken + _FIRST_GUESS))
        return Length(steps, most, Stretch.evenly(steps, stated))
    earlier, planned = timed["seconds"], Stretch([(step, place) for step, place in timed["stretch"]])
    keys = ("minutes", "fill_minutes", "epochs", "max_steps")
    if all(getattr(resumed.config.train, key) == getattr(loop, key) for key in keys):
        return Length(planned.steps, most, planned, earlier)
    # The run is now as far through its schedule as through its time. If unfinished, it needs a last step.
    fewest = min(taken + 1, planned.steps)
    steps = min(most, max(fewest, round(taken * 60 * loop.minutes / earlier)))
    return Length(steps, most, Stretch.evenly(steps, stated), earlier)
