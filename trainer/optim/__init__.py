"""Optimizers that keep fp32 masters and moments for parameters of any precision."""

from trainer.kernels.optimizers.update_portable import clip_factors
from trainer.optim.base import MultiPrecisionOptimizer
from trainer.optim.ema import EMA
from trainer.optim.groups import parameter_groups
from trainer.optim.master_weights import MasterWeights, with_masters
from trainer.optim.masters import fp32_state_dict
from trainer.optim.rules import AdamW, Momentum, RMSProp
from trainer.optim.schedule import Schedule

__all__ = [
    "EMA",
    "AdamW",
    "MasterWeights",
    "Momentum",
    "MultiPrecisionOptimizer",
    "RMSProp",
    "Schedule",
    "clip_factors",
    "fp32_state_dict",
    "parameter_groups",
    "with_masters",
]
