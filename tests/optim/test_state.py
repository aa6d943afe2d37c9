import copy
import io

import pytest
import torch
from torch import nn

from tests.support import LOW_DTYPES, assert_identical
from trainer import amp, optim

OPTIMIZERS = [optim.AdamW, optim.Momentum, optim.RMSProp]


def build(kind, dtype="float16", **policy):
    model = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(6, 2))
    optimizer = kind(model.parameters(), lr=0.01, clip_norm=1.0)
    return amp.decorate(model, amp.Policy("O2", dtype, **policy), optimizer), optimizer


def train(model, optimizer, batches):
    for batch in batches:
        model(batch).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("dtype", LOW_DTYPES)
@pytest.mark.parametrize("optimizer_first", [False, True])
def test_state_round_trips_bit_for_bit(kind, dtype, optimizer_first):
    batches = torch.randn(6, 8, 4)
    model, optimizer = build(kind, dtype)
    train(model, optimizer, batches[:3])
    file = io.BytesIO()
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    file.seek(0)

    restored = build(kind, dtype)
    loads = list(zip(restored, torch.load(file, weights_only=True), strict=True))
    for part, state in reversed(loads) if optimizer_first else loads:
        part.load_state_dict(state)
    assert_identical(restored[1].state_dict()["state"], optimizer.state_dict()["state"])
    train(model, optimizer, batches[3:])
    train(*restored, batches[3:])
    assert_identical(restored[1].state_dict()["state"], optimizer.state_dict()["state"])
    assert_identical(restored[0].state_dict(), model.state_dict())


def test_loaded_state_shares_no_memory_with_its_source():
    model, optimizer = build(optim.AdamW)
    train(model, optimizer, torch.randn(1, 8, 4))
    before = copy.deepcopy(optimizer.state_dict()["state"])
    other = build(optim.AdamW)
    other[1].load_state_dict(optimizer.state_dict())
    train(*other, torch.randn(1, 8, 4))
    assert_identical(optimizer.state_dict()["state"], before)


def test_a_deep_copy_trains_like_its_original():
    batches = torch.randn(4, 8, 4)
    pair = build(optim.AdamW)
    train(*pair, batches[:2])
    twin = copy.deepcopy(pair)
    train(*pair, batches[2:])
    train(*twin, batches[2:])
    assert_identical(optim.fp32_state_dict(twin[0]), optim.fp32_state_dict(pair[0]))


def test_state_of_another_optimizer_is_refused():
    model, optimizer = build(optim.AdamW)
    train(model, optimizer, torch.randn(1, 8, 4))
    with pytest.raises(ValueError, match="not from Momentum"):
        build(optim.Momentum)[1].load_state_dict(optimizer.state_dict())


def test_weights_loaded_later_are_not_overwritten_by_old_masters():
    model, optimizer = build(optim.Momentum)
    train(model, optimizer, torch.randn(1, 8, 4))
    model.load_state_dict({key: torch.full_like(value, 3) for key, value in model.state_dict().items()})
    train(model, optimizer, torch.randn(1, 8, 4))
    assert (model[0].weight - 3).abs().max() < 0.1


def test_updates_too_small_for_the_parameter_add_up_in_its_master():
    param = nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
    optimizer = optim.Momentum([param], lr=2**-12, momentum=0)
    for _ in range(64):
        param.grad = torch.ones_like(param)
        optimizer.step()
    assert param.item() == 1 - 2**-6


def test_autograd_notices_an_update_between_forward_and_backward():
    model, optimizer = build(optim.AdamW)
    loss = model(torch.randn(8, 4)).sum()
    loss.backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("settings", [{"lr": -1}, {"betas": (0.9, 1.0)}, {"eps": -1}, {"clip_norm": 0}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        optim.AdamW([nn.Parameter(torch.ones(1))], **settings)


def test_groups_by_decay_and_multiplier():
    model = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm((2, 2)), nn.Linear(2, 2), nn.Linear(2, 2))
    groups = optim.parameter_groups(
        model, 0.1, decay_norms_and_biases=False, no_decay=["3.w*"], lr_multipliers={"2": 0.5}
    )
    optimizer = optim.AdamW(groups, weight_decay=0.3)
    settings = {id(p): (g["lr"], g["weight_decay"]) for g in optimizer.param_groups for p in g["params"]}
    assert {name: settings[id(param)] for name, param in model.named_parameters()} == {
        **dict.fromkeys(["0.bias", "1.weight", "1.bias", "3.weight", "3.bias"], (0.1, 0)),
        "0.weight": (0.1, 0.3),
        "2.weight": (0.05, 0.3),
        "2.bias": (0.05, 0),
    }
