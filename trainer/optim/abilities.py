"""Which optimizers the trainer can step, and which of them may be given a shard of each tensor."""

import inspect

import torch
from torch.optim import Optimizer

from trainer.optim.base import MultiPrecisionOptimizer

# Each element's update depends on that element alone. The tests compare every one on shards and whole.
ELEMENTWISE = {
    "torch": "ASGD Adadelta Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD".split(),
    "timm": "AdaBelief AdamWLegacy Adan Adopt LaProp Lion NAdamW RMSpropTF SGDW".split(),
}


def works_on_shards(optimizer: Optimizer) -> bool:
    if isinstance(optimizer, MultiPrecisionOptimizer):
        return True
    library, *modules = type(optimizer).__module__.split(".")
    listed = modules[:1] == ["optim"] and type(optimizer).__name__ in ELEMENTWISE.get(library, ())
    # timm's cautious variants scale an update by the share of its tensor that agrees with the gradient.
    return listed and not any(group.get("caution") for group in optimizer.param_groups)


def why_not_steppable(optimizer: Optimizer) -> str | None:
    """Why one dense gradient for each step is not enough for this optimizer, or None if it is."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        return "computes the loss several times in a step"
    if getattr(optimizer, "is_second_order", False):
        return "needs second derivatives"
    if isinstance(optimizer, torch.optim.SparseAdam):
        return "takes only sparse gradients"
    return None
