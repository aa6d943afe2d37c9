import importlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import DTYPES, assert_matches
from trainer import losses, optim
from trainer.kernels import building, first_use, native
from trainer.kernels.first_use import KernelFallbackWarning


def fails_to_build(original):
    def broken(*args):
        raise RuntimeError("ptxas failed")

    return broken


def is_one_percent_off(original):
    return lambda *args: tuple(result * 1.01 for result in original(*args))


def does_nothing(original):
    return lambda *args: None


def sabotage(monkeypatch, module, function, fault):
    module = importlib.import_module(f"trainer.kernels.{module}")
    monkeypatch.setattr(module, function, fault(getattr(module, function)))


@pytest.mark.parametrize("dtype", DTYPES)
def test_sound_kernels_pass_their_checks(unchecked_triton_device, dtype):
    x = nn.Parameter(torch.rand(33, 70, device=unchecked_triton_device).clamp(0.1, 0.9).to(dtype))
    for loss in (losses.cross_entropy, losses.binary_cross_entropy, losses.binary_cross_entropy_with_logits):
        loss(x, torch.rand_like(x)).backward()
    for kind in (optim.AdamW, optim.Momentum, optim.RMSProp):
        kind([x]).step()
    assert list(first_use.verdicts.values()) == [True] * 6


@pytest.mark.parametrize("fault", [fails_to_build, is_one_percent_off])
@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(
    ("module", "name"), [("bce", "binary_cross_entropy_with_logits"), ("cross_entropy", "cross_entropy")]
)
def test_a_bad_loss_kernel_is_replaced_with_one_warning(
    unchecked_triton_device, monkeypatch, fault, direction, module, name
):
    sabotage(monkeypatch, f"losses.{module}_triton", direction, fault)
    x, y = torch.rand(2, 8, 5, device=unchecked_triton_device)
    exact = x.double().requires_grad_()
    expected = getattr(F, name)(exact, y.double())
    expected.backward()
    with pytest.warns(KernelFallbackWarning) as warnings:
        for _ in range(2):
            ours = x.clone().requires_grad_()
            loss = getattr(losses, name)(ours, y)
            loss.backward()
            assert_matches(loss, expected)
            assert_matches(ours.grad, exact.grad)
    assert [warning.category for warning in warnings].count(KernelFallbackWarning) == 1


@pytest.mark.parametrize("margin", [9, 30, torch.nan], ids=["well-fitted", "certain", "overflowed"])
def test_the_first_batch_has_no_say_in_a_kernels_verdict(unchecked_triton_device, margin):
    labels = torch.arange(64, device=unchecked_triton_device) % 10
    x = (torch.randn(64, 10, device=labels.device) / 4 + F.one_hot(labels) * margin).requires_grad_()
    losses.cross_entropy(x, labels).backward()
    losses.binary_cross_entropy_with_logits(x, F.one_hot(labels)).backward()
    assert list(first_use.verdicts.values()) == [True, True]


def assert_falls_back(device, cause):
    param = nn.Parameter(torch.ones(3, device=device).half())
    param.grad = torch.ones_like(param)
    with pytest.warns(KernelFallbackWarning, match=cause):
        optim.Momentum([param], lr=0.25).step()
    assert param.tolist() == [0.75] * 3


@pytest.mark.parametrize(("fault", "cause"), [(fails_to_build, "ptxas failed"), (does_nothing, "disagrees")])
def test_a_bad_optimizer_kernel_never_touches_the_weights(unchecked_triton_device, monkeypatch, fault, cause):
    sabotage(monkeypatch, "optimizers.update_triton", "update", fault)
    assert_falls_back(unchecked_triton_device, cause)


def test_the_cpu_optimizer_falls_back_if_its_kernel_does_not_build(monkeypatch, tmp_path):
    monkeypatch.setattr(first_use, "verdicts", {})
    monkeypatch.setattr(native, "_kernels", {})
    monkeypatch.setattr(building, "load", building.load.__wrapped__)
    monkeypatch.setattr(building, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(building, "_ARITHMETIC", ["--no-such-flag"])
    assert_falls_back(torch.device("cpu"), "could not build")
