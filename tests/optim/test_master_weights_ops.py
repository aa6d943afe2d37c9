"""What `MasterWeights` adds to another optimizer's step does not grow with the number of parameters."""

import pytest
import torch
from torch import nn

from trainer import amp, optim
from trainer.compat.torch_private import TorchDispatchMode


class Count(TorchDispatchMode):
    ops = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ops += 1
        return func(*args, **(kwargs or {}))


def ops_in_a_step(blocks, clipping):
    layers = [layer for _ in range(blocks) for layer in (nn.Linear(4, 4), nn.BatchNorm1d(4))]
    model = amp.decorate(nn.Sequential(*layers), amp.Policy("O2", "bfloat16"))
    stepper = optim.with_masters(torch.optim.SGD(model.parameters(), 0.1, foreach=True))
    stepper.clip_norm = stepper.clip_tensor_norm = clipping
    for _ in range(2):  # The first step makes the masters.
        model(torch.randn(8, 4)).sum().backward()
        with Count() as count:
            stepper.step(loss_scale=torch.tensor(2.0))
    assert not stepper.skipped
    return count.ops


@pytest.mark.parametrize("clipping", [None, 1.0])
def test_a_step_takes_a_few_dozen_ops_at_any_depth(clipping):
    assert ops_in_a_step(2, clipping) == ops_in_a_step(12, clipping) < 48
