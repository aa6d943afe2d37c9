"""A decorated model beside torch's own tools for mixed precision and for several devices."""

import pytest
import torch
from torch import nn

from tests.support import assert_identical
from trainer import amp


def product(cast_inputs, device_type="cpu"):
    class Product(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type=device_type, cast_inputs=cast_inputs)
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x @ weight

        @staticmethod
        @torch.amp.custom_bwd(device_type=device_type)
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            return grad @ weight.T, x.T @ grad

    return Product


class Model(nn.Module):
    """Its values are small whole numbers, so no dtype rounds them."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function = function
        self.first, self.second = (nn.Parameter(torch.randint(-2, 3, (3, 3)).float()) for _ in range(2))

    def forward(self, x):
        return self.function.apply(x @ self.first, self.second)


def outcome(model, output):
    return [output, *(grad.float() for grad in torch.autograd.grad(output.sum(), list(model.parameters())))]


@pytest.mark.parametrize("cast_inputs", [None, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("way", ["decorated", "compiled", "block", "written for cuda"])
def test_a_custom_function_behaves_as_under_autocast(cast_inputs, level, way):
    x, policy = torch.randint(-2, 3, (4, 3)).float(), amp.Policy(level, "bfloat16")
    peer = Model(product(cast_inputs))
    with torch.autocast("cpu", torch.bfloat16):
        expected = peer(x)
    model = Model(product(cast_inputs, "cuda" if "cuda" in way else "cpu"))
    if way == "block":
        with amp.auto_cast(policy):
            actual = model(x)
    else:
        torch.compiler.reset()
        amp.decorate(model, policy)
        actual = (torch.compile(model, backend="aot_eager") if way == "compiled" else model)(x)
    assert_identical(outcome(model, actual), outcome(peer, expected))


def test_outside_a_policy_a_custom_function_is_as_it_was():
    function, x = product(torch.bfloat16), torch.ones(4, 3)
    amp.decorate(Model(function), amp.Policy("O1", "float16"))
    plain = Model(function)
    assert outcome(plain, plain(x))[0].dtype == torch.float32
    with torch.autocast("cpu", torch.float16):
        assert plain(x).dtype == torch.bfloat16


def test_data_parallel_is_refused_with_the_way_out(monkeypatch):
    model = amp.decorate(nn.Sequential(nn.Linear(2, 2)), amp.Policy("O2"))
    replicate = torch.nn.parallel.replicate
    # Two devices' copies of the parameters, which is all that needs a GPU.
    copies = lambda tensors, devices, *_, **__: [list(tensors) for _ in devices]  # noqa: E731
    monkeypatch.setitem(replicate.__globals__, "_broadcast_coalesced_reshape", copies)
    for wrapped in (model, model[0], nn.Sequential(model)):
        with pytest.raises(TypeError, match="Use DistributedDataParallel"):
            replicate(wrapped, [0, 1])
