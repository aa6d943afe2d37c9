import copy
import warnings

import pytest
import torch
from torch import nn

from tests.support import assert_identical, paddle
from trainer import amp, losses, optim
from trainer.optim import rollback

REFERENCE = paddle("grad_scaler")
OUR_KEYS = {
    "init_loss_scaling": "init",
    "incr_every_n_steps": "growth_interval",
    "decr_every_n_nan_or_inf": "backoff_after",
    "incr_ratio": "growth_factor",
    "decr_ratio": "backoff_factor",
    "use_dynamic_loss_scaling": "dynamic",
}


def take_step(scaler, optimizer, loss):
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()


def one_weight(kind=optim.Momentum, dtype="float16", **loss_scale):
    weight = nn.Parameter(torch.zeros(()))
    return (
        weight,
        kind([weight], lr=1, momentum=0),
        amp.LossScaler(amp.Policy("O1", dtype, loss_scale=loss_scale)),
    )


@pytest.mark.parametrize("kind", [optim.Momentum, torch.optim.SGD])
@pytest.mark.parametrize(
    "case", REFERENCE["cases"], ids=lambda case: f"{case['amp_dtype']}-{case['settings']}"
)
def test_matches_paddle(case, kind):
    settings = {OUR_KEYS[key]: value for key, value in case["settings"].items()}
    weight, optimizer, scaler = one_weight(kind, case["amp_dtype"], **settings)
    scales, weights = [], []
    for gradient in REFERENCE["pattern"]:
        take_step(scaler, optimizer, weight * float(gradient.replace("ok", "1")))
        scales.append(scaler.get_scale())
        weights.append(weight.item())
    assert (scaler.enabled, scales) == (case["enabled"], case["scale_after_update"])
    # Exception: bfloat16 skips steps too, where Paddle's weights go to NaN.
    assert weights == (case if case["enabled"] else REFERENCE["cases"][0])["weight_after_step"]


def conv_bn(policy, pass_optimizer=True, kind=optim.AdamW, **options):
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3))
    optimizer = kind(model.parameters(), lr=0.01, **options)
    return (
        amp.decorate(model, policy, optimizer if pass_optimizer else None),
        optimizer,
        amp.LossScaler(policy),
    )


LABELS = torch.arange(6) % 3


@pytest.mark.parametrize(
    ("level", "dtype", "size", "kind"),
    [
        ("O1", "float16", 1e6, optim.AdamW),
        ("O1", "float16", 1e6, torch.optim.AdamW),
        ("O2", "float16", 1e6, optim.AdamW),
        ("O2", "bfloat16", torch.inf, optim.Momentum),
        ("O0", "float16", torch.nan, optim.AdamW),
    ],
)
@pytest.mark.parametrize("pass_optimizer", [True, False])
def test_a_forward_overflow_leaves_no_trace(level, dtype, size, kind, pass_optimizer):
    model, optimizer, scaler = conv_bn(
        amp.Policy(level, dtype, loss_scale={"init": 128}), pass_optimizer, kind
    )
    states = []
    for step in range(1, 7):
        # The first of two accumulated batches is sound, and is forgotten along with the second.
        scaler.scale(losses.cross_entropy(model(torch.randn(6, 1, 4, 4)), LABELS)).backward()
        images = torch.randn(6, 1, 4, 4) * (size if step == 3 else 1)
        take_step(scaler, optimizer, losses.cross_entropy(model(images), LABELS))
        states.append(copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]]))
    assert_identical(states[2], states[1])
    assert (scaler.skipped_steps, model[1].num_batches_tracked) == (1, 10)
    assert model.eval()(torch.randn(6, 1, 4, 4)).isfinite().all()


@pytest.mark.parametrize("skipped", [True, False])
def test_buffers_are_restored_by_selection_as_on_a_device(skipped):
    norm = nn.BatchNorm1d(2)
    guard, before = rollback.BufferRollback(norm), copy.deepcopy(norm.state_dict())
    guard.remember()
    norm(torch.randn(4, 2))
    after = copy.deepcopy(norm.state_dict())
    guard.end_step(torch.tensor(skipped))
    assert_identical(norm.state_dict(), before if skipped else after)


@pytest.mark.parametrize("master_grad", [True, False])
def test_float16_gradients_train_with_scaling_and_clipping(master_grad):
    policy = amp.Policy("O2", "float16", master_grad=master_grad, loss_scale={"init": 1024})
    model, optimizer, scaler = conv_bn(policy, clip_norm=0.5)
    images, history = torch.randn(6, 1, 4, 4), []
    for _ in range(5):
        history.append(losses.cross_entropy(model(images), LABELS))
        take_step(scaler, optimizer, history[-1])
        for param in (*model[0].parameters(), *model[4].parameters()):
            assert optimizer.state[param]["master"].dtype == torch.float32
            assert_identical(param, optimizer.state[param]["master"].half())
    assert history == sorted(history, reverse=True)
    assert scaler.skipped_steps == 0


def test_unscale_gives_true_gradients_and_the_same_step():
    results = []
    for explicit in (False, True):
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        optimizer, policy = optim.Momentum(model.parameters(), lr=1), amp.Policy("O2", "float16")
        scaler = amp.LossScaler(policy)
        amp.decorate(model, policy, optimizer)
        for _ in range(2):
            scaler.scale(model(torch.ones(1)).float() * 2**-30).backward()
            if explicit:
                scaler.unscale_(optimizer)
                assert model.weight.grad.item() == 2**-30
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        results.append(optimizer.state[model.weight]["master"].item())
    assert results[0] == results[1] < 0


def test_a_non_finite_loss_with_finite_gradients_is_skipped():
    weight, optimizer, scaler = one_weight(dtype="bfloat16")
    take_step(scaler, optimizer, weight + torch.inf)
    assert (weight.item(), bool(scaler.skipped)) == (0, True)


def test_a_bce_gradient_too_large_for_float16_never_reaches_the_weights():
    weight = nn.Parameter(torch.tensor([1e-7]).half())
    optimizer, scaler, before = (
        optim.AdamW([weight]),
        amp.LossScaler(amp.Policy(dtype="float16")),
        weight.item(),
    )
    take_step(scaler, optimizer, losses.binary_cross_entropy(weight, torch.ones(1)))
    assert (weight.item(), scaler.skipped_steps) == (before, 1)


@pytest.mark.parametrize("kind", [optim.AdamW, torch.optim.AdamW])
def test_skipped_steps_advance_the_schedule_but_not_adam(kind):
    weight, scaler = nn.Parameter(torch.zeros(())), amp.LossScaler(amp.Policy(dtype="float16"))
    optimizer = kind([weight], lr=1.0)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for gradient in (torch.inf, torch.inf, 1, 1, 1):
            take_step(scaler, optimizer, weight * gradient)
            schedule.step()
    assert (scaler.skipped_steps, optimizer.state[weight]["step"], schedule.get_last_lr()) == (2, 3, [2**-5])


def test_a_scale_that_is_too_high_is_no_error_however_long_it_takes_to_fall():
    weight, optimizer, scaler = one_weight(init=2.0**60, patience=3)
    for _ in range(50):
        take_step(scaler, optimizer, weight.half().float())
        scaler.check()
    assert (scaler.skipped_steps, scaler.get_scale()) == (45, 2**15)


@pytest.mark.parametrize(
    ("loss_scale", "gradients", "message"),
    [
        ({}, [torch.nan] * 20, "last 20 steps"),
        ({"dynamic": False}, [1] * 20, "fixed at 65536"),
        ({"init": 1}, [1, torch.nan] * 14, "gradients vanish"),
    ],
)
def test_overflow_that_no_scale_cures_is_an_error(loss_scale, gradients, message):
    weight, optimizer, scaler = one_weight(**loss_scale)
    for gradient in gradients:
        scaler.check()
        take_step(scaler, optimizer, weight.half().float() * gradient)
    with pytest.raises(amp.PersistentOverflowError, match=message):
        scaler.check()


def test_state_round_trips():
    weight, optimizer, scaler = one_weight(growth_interval=3)
    for gradient in (torch.inf, 1, 1):
        take_step(scaler, optimizer, weight * gradient)
    restored = one_weight(growth_interval=3)[2]
    restored.load_state_dict(scaler.state_dict())
    take_step(restored, optimizer, weight * 1)
    assert (restored.get_scale(), restored.skipped_steps) == (65536, 1)
