"""A decorated model under `torch.func`, forward-mode differentiation and batched gradients."""

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.autograd import forward_ad

from trainer import amp


class Everything(nn.Module):
    """A layer for each C kernel, at a size at which that kernel serves it."""

    def __init__(self):
        super().__init__()
        convolutions = [
            nn.Conv2d(3, 32, 3, 1, 1),
            nn.Conv2d(32, 32, 3, 1, 1),
            nn.Conv2d(32, 32, 3, 1, 1, groups=32),
        ]
        self.body = nn.Sequential(*convolutions, nn.BatchNorm2d(32), nn.SiLU())
        self.norm, self.head = nn.LayerNorm(32), nn.Linear(32, 4)

    def forward(self, x):
        x = self.body(x)
        x = F.max_pool2d(x * x.mean((2, 3), keepdim=True).sigmoid(), 2)
        tokens = self.norm(x.flatten(2).mT)[:, None]
        with nn.attention.sdpa_kernel(
            nn.attention.SDPBackend.MATH
        ):  # torch's other ones lack a forward mode.
            tokens = tokens + F.scaled_dot_product_attention(tokens, tokens, tokens)
        return self.head((tokens.mT @ tokens / 16)[:, 0, 0])


def loss_of(model):
    def loss(params, x, labels):
        return F.cross_entropy(func.functional_call(model, params, (x,)).float(), labels)

    return loss


def by_forward_mode(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.flip(0)))).tangent


def flat(grads):
    return torch.cat([grad.float().flatten() for grad in grads.values()])


def second_derivative(model, x):
    (slope,) = torch.autograd.grad(model(x.requires_grad_()).float().square().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.norm(), model.body[0].weight)[0]


LABELS = torch.tensor([1, 3])
WAYS = {
    "grad": lambda model, x: flat(func.grad(loss_of(model))(dict(model.named_parameters()), x, LABELS)),
    "gradients of each image": lambda model, x: flat(
        func.vmap(func.grad(loss_of(model)), (None, 0, 0))(
            dict(model.named_parameters()), x[:, None], LABELS[:, None]
        )
    ),
    "vmap": lambda model, x: func.vmap(model)(x[:, None]),
    "jvp": lambda model, x: func.jvp(model, (x,), (x.flip(0),))[1],
    "jacrev": lambda model, x: func.jacrev(model)(x),
    "forward mode": by_forward_mode,
    "batched gradients": lambda model, x: torch.autograd.functional.jacobian(model, x, vectorize=True),
    "second derivative": second_derivative,
}


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("way", WAYS)
def test_a_transform_gives_what_it_gives_in_fp32(way, level):
    model, x = Everything().eval(), torch.randn(2, 3, 32, 32).to(memory_format=torch.channels_last)
    expected = WAYS[way](model, x.clone())
    amp.decorate(model, amp.Policy(level, "float16"))
    model(x)  # Layers learn from this which calls to pass by the mode.
    with amp.auto_cast(amp.Policy(level, "float16")):
        actual = WAYS[way](model, x.clone())
    # A rounding now and then changes which pixel a pool takes.
    assert (actual - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_linear_layer_in_training_is_transformed_as_under_autocast(dtype):
    layer, x = nn.Linear(4, 2), torch.randint(-3, 4, (3, 4)).float()

    def outcomes():
        slope = func.grad(lambda x: layer(x).float().sum())(x)
        return slope, func.vmap(layer)(x), func.jvp(layer, (x,), (x,))[1]

    with torch.autocast("cpu", getattr(torch, dtype)):
        expected = outcomes()
    amp.decorate(layer, amp.Policy("O2", dtype))
    for actual, peer in zip(outcomes(), expected, strict=True):
        torch.testing.assert_close(
            actual, peer.to(actual.dtype), rtol=0, atol=4 * torch.finfo(layer.weight.dtype).eps
        )
