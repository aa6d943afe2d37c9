"""`train.compile=auto`: compiles if the run is long enough to repay that, and keeps the faster step.

All timing is done in rehearsals, which change nothing. So the run is one with `compile` true, or with false.
"""

import logging
import time
from typing import NamedTuple

from trainer import amp
from trainer.compat.dynamo_private import BackendCompilerFailed
from trainer.data.loading.batches import Batch
from trainer.engine.training import Training
from trainer.runtime import device as hardware
from trainer.runtime.errors import first_line, is_out_of_memory

log = logging.getLogger(__name__)

# The time that compiling takes with an empty cache. docs/tuning.md says where these figures come from.
_SECONDS_TO_START = 30.0
_SECONDS_PER_CALL = 0.3
# The share of a step that compiling may be hoped to save. Our own kernels leave it less to gain on a CPU.
_HOPED_GAIN = {"cpu": 0.02, "accelerator": 0.2}
_LEAST_GAIN = 0.02  # A smaller difference between two timings may be noise.
_TIMED_STEPS = 3


class FirstStep(NamedTuple):
    """The operator calls of a run's first step, and its time, which includes the warm-up."""

    calls: int
    seconds: float

    @classmethod
    def of(cls, stats: amp.OperatorStats, seconds: float) -> "FirstStep":
        return cls(sum(sum(row.values()) for op, row in stats.counts.items() if op != "cast"), seconds)


def settle(training: Training, first: FirstStep, index: int, batches: list[Batch]) -> None:
    """Sets `train.compile` to true or false, alike on every rank. `batches` are those of step `index`."""
    compiles, reason = _choose(training, first, index, batches)
    training.config = training.config.with_train(compile=compiles)
    training.progress.chose_compile = True
    if training.step.is_compiled and not compiles:
        training.recast(training.policy)
    log.info(f"train.compile=auto: the run is {'compiled' if compiles else 'not compiled'}. {reason}")


def _choose(training: Training, first: FirstStep, index: int, batches: list[Batch]) -> tuple[bool, str]:
    steps_left, shapes = training.most_steps - training.progress.steps, training.order.usual_shapes
    calls = first.calls / training.order.parts_in_a_step
    cost = _SECONDS_TO_START + _SECONDS_PER_CALL * calls * len(shapes)
    cost, eager = map(max, zip(*training.world.gather((cost, first.seconds)), strict=True))
    seconds_left = training.world.gather(training.seconds_left)[0]
    hope = _HOPED_GAIN["cpu" if training.device.type == "cpu" else "accelerator"]

    def could_pay(step_seconds: float) -> bool:
        return (
            min(steps_left * step_seconds, seconds_left) * hope > cost + 2 * (_TIMED_STEPS + 1) * step_seconds
        )

    # The first step is the slowest. If even steps like it could not repay the cost, none need be timed.
    if not (could_pay(eager) and could_pay(eager := _step_seconds(training, index, batches))):
        return False, f"Its remaining steps would not repay about {cost:.0f} s of compiling."
    log.info(f"train.compile=auto: trying the compiler, for about {cost:.0f} s.")
    training.step.compile(shapes)
    try:
        compiled = _step_seconds(training, index, batches)
    except BackendCompilerFailed as error:  # as on a machine without a C++ compiler
        if is_out_of_memory(error):
            raise
        training.step.abandon()
        return False, f"Compiling failed ({first_line(error.inner_exception)})."
    timings = f"A step takes {1000 * compiled:.0f} ms compiled, and {1000 * eager:.0f} ms eagerly."
    return compiled < eager * (1 - _LEAST_GAIN), timings


def _step_seconds(training: Training, index: int, batches: list[Batch]) -> float:
    """The shortest of a few rehearsals, on the slowest rank. The extra one is for compiling."""
    seconds = []
    for _ in range(_TIMED_STEPS + 1):
        started = time.perf_counter()
        training.step.rehearse(index, batches)
        hardware.synchronize(training.device)
        seconds.append(time.perf_counter() - started)
    return max(training.world.gather(min(seconds)))
