"""The loss scale, the buffers and the EMA, under each implementation."""

import copy

import pytest
import torch
from torch import nn

from tests.support import assert_identical, assert_matches
from trainer import amp, optim
from trainer.kernels import first_use
from trainer.kernels.optimizers import bookkeeping


def take_step(scaler, optimizer, *losses):
    for loss in losses:
        scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()


@pytest.mark.parametrize(
    ("settings", "gradients", "scales", "incurable"),
    [
        ({"init": 8, "growth_interval": 2}, "..x..x", [8, 16, 8, 8, 16, 8], 0),
        ({"init": 8, "backoff_after": 2, "backoff_factor": 0.25}, "x.xxxxx", [8, 8, 8, 2, 2, 0.5, 0.5], 1),
        ({"init": 2.0**126, "growth_interval": 1}, "00", [2.0**127] * 2, 0),
        ({"init": 2.0**-13}, "xx", [2.0**-14] * 2, 2),
        ({"init": 8, "dynamic": False}, "x.xx", [8] * 4, 2),
    ],
)
def test_the_scale_grows_and_backs_off(optimizer_device, settings, gradients, scales, incurable):
    weight, seen = nn.Parameter(torch.zeros((), device=optimizer_device)), []
    optimizer, scaler = (
        optim.Momentum([weight]),
        amp.LossScaler(amp.Policy("O1", "float16", loss_scale=settings)),
    )
    for gradient in gradients:
        scaler.scale(weight)
        weight.grad = torch.full_like(weight, {".": 1, "x": torch.inf, "0": 0}[gradient])
        take_step(scaler, optimizer)
        seen.append(scaler.loss_scale)
    assert torch.stack(seen).tolist() == scales
    assert (scaler.skipped_steps, scaler.state_dict()["incurable_steps"]) == (gradients.count("x"), incurable)


class Counting(nn.Module):
    """Its buffers are of every size and kind, and it rebinds one."""

    def __init__(self, strided):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))
        self.register_buffer("long", torch.zeros(bookkeeping.PIECE // 2 + 3))
        self.register_buffer("empty", torch.zeros(0))
        self.register_buffer("grid", torch.zeros(2, 3).T if strided else torch.zeros(3, 2))
        self.register_buffer("odd", torch.zeros(3, dtype=torch.bool))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, factor):
        self.long += torch.rand_like(self.long)
        self.grid += torch.rand_like(self.grid)
        self.odd[0] = ~self.odd[0]
        self.calls = self.calls + 1
        return self.weight * factor


@pytest.mark.parametrize("strided", [False, True])
def test_a_skipped_step_puts_every_buffer_back(optimizer_device, strided):
    model = amp.decorate(Counting(strided).to(optimizer_device), policy := amp.Policy("O0"))
    optimizer, scaler = optim.Momentum(model.parameters()), amp.LossScaler(policy)
    take_step(scaler, optimizer, model(1))
    before = copy.deepcopy(model.state_dict())
    take_step(scaler, optimizer, model(1), model(1), model(torch.inf))
    assert_identical(model.state_dict(), before)
    take_step(scaler, optimizer, model(1))
    assert model.calls == 2


def test_these_kernels_pass_their_checks(unchecked_triton_device):
    model = amp.decorate(Counting(False).to(unchecked_triton_device), policy := amp.Policy("O1", "float16"))
    optimizer = optim.AdamW(model.parameters(), clip_norm=1)
    optimizer.share_norms()
    optim.EMA(model, 0.9, optimizer=optimizer)
    take_step(amp.LossScaler(policy), optimizer, model(1))
    assert list(first_use.verdicts.values()) == [True] * 3


@pytest.mark.parametrize("warmup", [False, True])
def test_the_optimizer_averages_as_float64_does(optimizer_device, warmup):
    layers = [nn.Linear(40, 40), nn.BatchNorm1d(40), nn.Linear(40, 40), nn.Linear(40, 40), nn.Linear(40, 3)]
    layers[2].weight = layers[0].weight
    layers[3].bias.requires_grad_(False)
    model, policy = nn.Sequential(*layers).to(optimizer_device), amp.Policy("O2", "bfloat16")
    optimizer, scaler = optim.AdamW(model.parameters(), lr=0.1), amp.LossScaler(policy)
    ema = optim.EMA(amp.decorate(model, policy, optimizer), 0.6, warmup, optimizer)
    expected, updates = {name: value.double() for name, value in ema.weights.items()}, 0
    for depth, factor in ((5, 1), (5, torch.inf), (4, 1), (5, 1)):  # The head sits one step out.
        output = model[:depth](torch.randn(4, 40, device=optimizer_device))
        take_step(scaler, optimizer, output.float().square().mean() * factor)
        ema.update(scaler.skipped)
        for name, value in optim.fp32_state_dict(model).items() if factor == 1 else ():
            rate = max(0.4, 9 / (10 + updates) * warmup) if value.is_floating_point() else 1
            expected[name] += (value - expected[name]) * rate
        updates += factor == 1
    assert id(model[0].weight) in optimizer.averaged
    for name, value in ema.weights.items():
        assert_matches(value.float(), expected[name], 4)
