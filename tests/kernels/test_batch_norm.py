import copy

import pytest
import torch
from torch import nn

from tests.support import LOW_DTYPES, assert_identical, assert_matches
from trainer import amp
from trainer.kernels import first_use
from trainer.kernels.norms import batch_norm


@pytest.fixture
def device(norm_device, monkeypatch):
    """The kernels serve even the smallest tensors here."""
    for name, (module, _) in batch_norm.BACKENDS.items():
        monkeypatch.setitem(batch_norm.BACKENDS, name, (module, 0))
    return norm_device


def layer_and_twin(channels, dtype, device):
    layer = nn.BatchNorm2d(channels, momentum=0.3)
    for values in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        nn.init.uniform_(values, 0.5, 2)
    return amp.decorate(copy.deepcopy(layer).to(device), amp.Policy("O2", dtype)), layer.double()


def images(values, dtype, device):
    return values.to(device, dtype, memory_format=torch.channels_last).requires_grad_()


@pytest.mark.parametrize("dtype", LOW_DTYPES)
@pytest.mark.parametrize("shape", [(2, 8, 1, 3), (3, 24, 11, 13), (5, 136, 7, 9)])
@pytest.mark.parametrize("offset", [0, 100], ids=["centred", "large-mean"])
def test_it_rounds_once_and_keeps_the_statistics(device, dtype, shape, offset):
    layer, twin = layer_and_twin(shape[1], dtype, device)
    x, upstream = images(torch.randn(shape) + offset, dtype, device), torch.randn(shape).to(dtype)
    exact = x.detach().cpu().double().requires_grad_()
    result, expected = layer(x), twin(exact)
    assert "_BatchNorm" in result.grad_fn.name()
    result.mul_(1).backward(upstream.to(device))
    expected.backward(upstream.double())
    # The mean is an fp32 number, so what is taken from it has an error of the mean's size.
    for ours, theirs in ((result, expected), (x.grad, exact.grad), (layer.weight.grad, twin.weight.grad)):
        assert_matches(ours, theirs, 16 + offset)
    assert_matches(layer.bias.grad, twin.bias.grad)
    assert_matches(layer.running_mean, twin.running_mean)
    assert_matches(layer.running_var, twin.running_var, 16 + offset)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", LOW_DTYPES)
def test_at_its_real_size_it_is_used_and_repeats_its_bits(dtype):
    layer, twin = layer_and_twin(72, dtype, "cuda")
    x, upstream = (images(torch.randn(37, 72, 57, 59), dtype, "cuda") for _ in range(2))
    exact = x.detach().double().requires_grad_()
    runs = [(y := layer(x), *torch.autograd.grad(y, [x, *layer.parameters()], upstream)) for _ in range(2)]
    expected = twin.cuda()(exact)
    assert "_BatchNorm" in runs[0][0].grad_fn.name()
    assert_identical(*runs)
    gradients = torch.autograd.grad(expected, [exact, *twin.parameters()], upstream.double())
    for ours, theirs in zip(runs[0], (expected, *gradients), strict=True):
        assert_matches(ours, theirs)


def test_an_overflow_stays_in_its_channel_and_a_constant_channel_gives_its_bias(device):
    layer, _ = layer_and_twin(8, torch.float16, device)
    x = torch.randn(4, 8, 9, 9)
    x[2, 1, 4, 4], x[:, 2] = torch.inf, 1234.0
    result = layer(images(x, torch.float16, device))
    assert result.isfinite().all((0, 2, 3)).tolist() == [channel != 1 for channel in range(8)]
    assert (result[:, 2] == layer.bias[2].half()).all()


def test_it_can_be_differentiated_twice(device):
    layer, twin = layer_and_twin(8, torch.float16, device)
    x, penalties = images(torch.randn(4, 8, 5, 5), torch.float16, device), []
    for module, given in ((layer, x), (twin, x.detach().cpu().double().requires_grad_())):
        (slope,) = torch.autograd.grad(module(given).double().sin().sum(), given, create_graph=True)
        penalties += torch.autograd.grad(slope.double().square().sum(), module.weight)
    assert (penalties[0].cpu() - penalties[1]).norm() < 8 * torch.finfo(torch.float16).eps * penalties[
        1
    ].norm()


@pytest.mark.parametrize("dtype", LOW_DTYPES)
def test_it_passes_its_check(device, monkeypatch, dtype):
    monkeypatch.setattr(first_use, "verdicts", {})
    layer_and_twin(8, dtype, device)[0](images(torch.randn(2, 8, 3, 3), dtype, device))
    assert set(first_use.verdicts.values()) == {True}


def test_other_forms_go_to_torch(device):
    x = images(torch.randn(2, 8, 3, 3), torch.float16, device)
    forms = [
        (nn.BatchNorm2d(8).eval(), x),
        (nn.BatchNorm2d(8, affine=False), x),
        (nn.BatchNorm2d(8, track_running_stats=False), x),
        (nn.BatchNorm2d(8), x.contiguous()),
        (nn.BatchNorm2d(5), images(torch.randn(2, 5, 3, 3), torch.float16, device)),
    ]
    for layer, given in forms:
        result = amp.decorate(layer.to(device), amp.Policy("O2", "float16"))(given)
        assert "_BatchNorm" not in result.grad_fn.name()
