"""Optimizers that keep fp32 master weights and moments for parameters of any precision."""

from trainer.optim import *  # noqa: F403
from trainer.optim import __all__ as __all__
