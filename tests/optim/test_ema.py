import pytest
import torch
from torch import nn

from tests.support import assert_identical
from trainer import amp, optim


def held_at(value):
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, value)
    return amp.decorate(model, amp.Policy("O2", "bfloat16"))


def test_the_average_of_a_bfloat16_model_moves_in_fp32():
    model = held_at(1.0)
    ema = optim.EMA(model, 0.999)
    nn.init.constant_(model.weight, 2.0)
    for _ in range(1000):
        ema.update()
    assert ema.weights["weight"].dtype == torch.float32
    assert ema.weights["weight"].item() == pytest.approx(1.6323, abs=1e-3)


def test_the_average_follows_the_masters_not_the_rounded_weights():
    model = held_at(1.0)
    optimizer, ema = optim.Momentum(model.parameters(), lr=2**-12), optim.EMA(model, 0.5)
    model.weight.grad = torch.ones_like(model.weight)
    optimizer.step()
    ema.update()
    assert (model.weight.item(), ema.weights["weight"].item()) == (1, 1 - 2**-13)


def test_buffers_are_averaged_where_that_makes_sense():
    model = nn.BatchNorm1d(2)
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    ema = optim.EMA(model, 0.5)
    model(torch.randn(4, 2))
    ema.update()
    expected = {
        "running_mean": model.running_mean / 2,
        "mask": model.mask,
        "num_batches_tracked": torch.tensor(1),
    }
    assert_identical({name: ema.weights[name] for name in expected}, expected)
