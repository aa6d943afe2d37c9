"""On an accelerator, layer, group and RMS norms run torch's 16-bit kernels with rounded weights."""

import pytest
import torch
from torch import nn

from benchmarks.counting import Counts
from tests.support import LOW_DTYPES
from trainer import amp

NORMS = {
    "layer": lambda: nn.LayerNorm(64),
    "group": lambda: nn.GroupNorm(4, 64),
    "rms": lambda: nn.RMSNorm(64),
}


@pytest.mark.parametrize("name", NORMS)
def test_only_the_weights_are_cast(name):
    pytest.importorskip("triton", reason="Triton has no build here")
    norm = amp.decorate(NORMS[name]().to("meta"), amp.Policy("O2", "bfloat16"))
    x = torch.empty(32, 64, 64, dtype=torch.bfloat16, device="meta", requires_grad=True)
    twin = NORMS[name]().to("meta", torch.bfloat16)
    counts = []
    for layer in (norm, twin):
        with Counts() as count:
            gradients = torch.autograd.grad(layer(x), [x, layer.weight], x)
        assert gradients[1].dtype == layer.weight.dtype
        counts.append(count.bytes)
    assert 0 < counts[0] - counts[1] < x.numel()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", LOW_DTYPES)
@pytest.mark.parametrize("size", [1, 1e-3])
@pytest.mark.parametrize("name", NORMS)
def test_on_a_gpu_they_stay_within_a_few_roundings(name, size, dtype):
    norm, twin = amp.decorate(NORMS[name]().cuda(), amp.Policy("O2", dtype)), NORMS[name]().cuda().double()
    twin.eps = twin.eps or torch.finfo(torch.float32).eps
    for param in norm.parameters():
        nn.init.normal_(param, 1)
    twin.load_state_dict(norm.state_dict())
    x, upstream = (torch.randn(2, 400, 64, 64, device="cuda") * size).to(dtype)
    results = []
    for layer, given in ((norm, x.requires_grad_()), (twin, x.detach().double().requires_grad_())):
        result = layer(given)
        results.append(
            [result, *torch.autograd.grad(result, [given, *layer.parameters()], upstream.to(result))]
        )
    assert (results[0][0].dtype, results[0][2].dtype) == (dtype, torch.float32)
    for ours, exact in zip(*results, strict=True):
        # Of the weight, the result and, in a group norm, the two statistics: half a step each.
        assert (ours - exact).norm() < 2 * torch.finfo(dtype).eps * exact.norm()
