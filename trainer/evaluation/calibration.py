"""`eval.calibrate`: finds the temperature under which held-out images have the lowest log loss."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.config.train import TrainConfig
from trainer.evaluation.tally import THRESHOLD, log_losses
from trainer.models.temperature import Temperature

_WIDEST = math.log(100)  # A temperature lies between 1/100 and 100.


def fitted(outputs: Tensor, labels: Tensor, config: TrainConfig) -> dict[str, Any]:
    """What a summary holds as its `calibration`."""
    from scipy import optimize  # Every run imports this module, and few of them calibrate.

    true = labels >= THRESHOLD if config.multilabel else F.one_hot(labels, outputs.shape[1]).bool()

    def loss(log_value: float) -> float:
        return float(
            log_losses(temperature(math.exp(log_value), config)(outputs), true, config)[usable].mean()
        )

    usable = log_losses(outputs, true, config).isfinite()
    found = optimize.minimize_scalar(loss, bounds=(-_WIDEST, _WIDEST), method="bounded")
    # Without a mistake, the loss falls all the way to a temperature of 0, which would claim certainty.
    has_a_minimum = bool(usable.any()) and loss(-_WIDEST - 1) > found.fun + torch.finfo().eps
    best = float(found.x) if has_a_minimum else 0.0
    return {"temperature": math.exp(best), "log_loss_before": loss(0), "log_loss": loss(best)}


def temperature(value: float, config: TrainConfig) -> Temperature:
    return Temperature(value, config.activation)


def describe(calibration: dict[str, Any]) -> str:
    if calibration["temperature"] == 1:
        return "eval.calibrate: the scores stay as they are. A temperature can only be fitted to mistakes."
    return (
        "The logits are divided by a temperature of {temperature:.3g}. That takes the log loss of the images "
        "which chose it from {log_loss_before:.4f} to {log_loss:.4f}.".format(**calibration)
    )
