"""Lists the rates of a user's own schedule before the first step.

So a mistake in it shows at once, and a resumed run gets the same rates whatever state it keeps.
"""

import logging
import math
from typing import Any

import torch

from trainer.runtime.user_code import UserCode

log = logging.getLogger(__name__)

_STAND_IN_MOMENTUM = 0.5  # any value that shows whether a scheduler changes it


def rates_of_function(code: UserCode, arguments: dict[str, Any], steps: int) -> list[float]:
    rate_at = code(**arguments)
    if not callable(rate_at):
        raise code.wrong_result(rate_at, "a function from a step to its learning rate")
    with code.running():
        return _checked(code, [rate_at(step) for step in range(steps)])


def rates_of_scheduler(code: UserCode, arguments: dict[str, Any], lr: float, steps: int) -> list[float]:
    """The rates of a torch or timm scheduler, found by stepping it on a stand-in optimizer."""
    optimizer = torch.optim.SGD([torch.zeros(())], lr, momentum=_STAND_IN_MOMENTUM)
    scheduler, rates = code(optimizer=optimizer, **arguments), []
    if not callable(getattr(scheduler, "step", None)):
        raise code.wrong_result(scheduler, "a learning-rate scheduler")
    with code.running():
        optimizer.step()  # torch's schedulers warn if they are stepped before their optimizer.
        for step in range(steps):
            if hasattr(scheduler, "step_update"):  # A timm scheduler follows one of these two calls.
                scheduler.step(step)
                scheduler.step_update(step)
            elif step:
                scheduler.step()
            rates.append(optimizer.param_groups[0]["lr"])
    if optimizer.param_groups[0]["momentum"] != _STAND_IN_MOMENTUM:
        log.warning(f"{code.key}: {code.target} changes the momentum too, which has no effect here.")
    return _checked(code, rates)


def _checked(code: UserCode, rates: list[Any]) -> list[float]:
    for step, rate in enumerate(rates):
        if not hasattr(rate, "__float__") or not 0 <= float(rate) < math.inf:
            raise code.error(f"gave {rate!r} for step {step}, not a learning rate of 0 or more.")
    return list(map(float, rates))
