"""A small network with the mistakes that people make in their own, and with oddities that are none."""

import random

import torch
import torch.nn.functional as F
from torch import nn

OUTSIDE = nn.Linear(8, 8)


class Net(nn.Module):
    """`middle` changes the pooled features, and `end` the logits. The head starts at zero."""

    def __init__(self, num_classes, in_chans, middle="plain", end="plain", depth=1):
        super().__init__()
        blocks = [
            nn.Sequential(nn.Conv2d(inputs, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
            for inputs in [in_chans] + [8] * (depth - 1)
        ]
        self.stem, self.middle, self.end = nn.Sequential(*blocks), MIDDLES[middle](), ENDS[end]
        self.head = nn.Linear(8, num_classes)
        nn.init.zeros_(self.head.weight)

    def forward(self, x):
        return self.end(self, self.head(self.middle(self.stem(x).mean((2, 3)))))


class Part(nn.Module):
    def __init__(self, formula, **attributes):
        super().__init__()
        self.formula = formula
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.formula(self, x)


def with_buffer(part, value, persistent=True):
    part.register_buffer("table", value, persistent)
    return part


def remade(self, x):
    self.layer = nn.Linear(8, 8)
    return self.layer(x)


def made_once(self, x):
    if self.layer is None:
        self.layer = nn.Linear(x.shape[1], 8)
    return self.layer(x)


def centred(self, x, always=False):
    if self.training or always:
        self.table = 0.9 * self.table + 0.1 * x.detach().mean(0)
    return x - self.table


def in_groups_of_four(self, x):
    return x.view(-1, 4, 8).flatten(0, 1) if self.training else x


def in_16_bits(self, x):
    with torch.autocast("cpu", torch.bfloat16):
        return self.layer(x).float()


def clipping(self, x):
    if self.training:
        self.layer.weight.data.clamp_(-0.1, 0.1)
    return self.layer(x)


def seeded():
    return torch.randn(8, generator=torch.Generator().manual_seed(1))


def watched(self, x):
    self.kept = x.detach().requires_grad_()
    return x + self.kept


class OwnNorm(nn.Module):
    def __init__(self, follows_mode=False, frozen=False):
        super().__init__()
        self.follows_mode = follows_mode
        self.register_buffer("mean", torch.zeros(8))
        self.register_buffer("variance", torch.ones(8))
        self.weight = torch.ones(8) if frozen else nn.Parameter(torch.ones(8))

    def forward(self, x):
        mode = {"training": self.training} if self.follows_mode else {}
        return F.batch_norm(x, self.mean, self.variance, self.weight, **mode)


class WithExtraState(nn.Identity):
    def get_extra_state(self):
        return {"rate": 1}

    def set_extra_state(self, state): ...


MISTAKES = {
    "list": lambda: Part(lambda self, x: self.blocks[0](x), blocks=[nn.Linear(8, 8)]),
    "dict": lambda: Part(lambda self, x: self.blocks["a"][0](x), blocks={"a": (nn.Linear(8, 8),)}),
    "norm_in_a_list": lambda: Part(lambda self, x: self.norms[0](x), norms=[nn.LayerNorm(8)]),
    "only_in_training": lambda: Part(
        lambda self, x: self.extra[0](x) if self.training else x, extra=[nn.Linear(8, 8)]
    ),
    "parameters": lambda: Part(lambda self, x: x * self.gains[0], gains=[nn.Parameter(torch.ones(8))]),
    "tensor": lambda: Part(lambda self, x: x * self.gain, gain=torch.ones(8, requires_grad=True)),
    "product": lambda: Part(lambda self, x: x * self.gain, gain=nn.Parameter(torch.ones(8)) * 0.5),
    "made_in_forward": lambda: Part(lambda self, x: nn.Linear(8, 8)(x)),
    "remade": lambda: Part(remade),
    "outside": lambda: Part(lambda self, x: OUTSIDE(x)),
    "random_tensor": lambda: Part(lambda self, x: x @ self.mixer, mixer=torch.randn(8, 8)),
    "random_order": lambda: Part(lambda self, x: x[:, self.order], order=random.sample(range(8), 8)),
    "unsaved_buffer": lambda: with_buffer(Part(lambda self, x: x + self.table), torch.randn(8), False),
    "running_tensor": lambda: Part(centred, table=torch.zeros(8)),
    "extra_state": WithExtraState,
    "dropout": lambda: Part(lambda self, x: F.dropout(x, 0.3)),
    "rare_dropout": lambda: Part(lambda self, x: F.dropout(x.repeat(1, 64), 0.01).view(-1, 64, 8).mean(1)),
    "dropout_in_forward": lambda: Part(lambda self, x: nn.Dropout(0.5)(x)),
    "dropout_in_a_list": lambda: Part(lambda self, x: self.drops[0](x), drops=[nn.Dropout(0.5)]),
    "noise": lambda: Part(lambda self, x: x + 0.01 * torch.randn_like(x)),
    "coin": lambda: Part(lambda self, x: x.flip(1) if random.random() < 0.5 else x),
    "remembers": lambda: with_buffer(Part(lambda self, x: centred(self, x, True)), torch.zeros(8)),
    "batch_norm": lambda: Part(
        lambda self, x: F.batch_norm(x[..., None].expand(-1, -1, 2), None, None, training=True)[..., 0]
    ),
    "idle_norm": OwnNorm,
    "batch_mean": lambda: Part(lambda self, x: x - x.mean()),
    "wrong_dim": lambda: Part(lambda self, x: F.normalize(x, dim=0)),
    "recurrent": lambda: Part(lambda self, x: self.rnn(x[:, None])[0][:, 0], rnn=nn.GRU(8, 8)),
    "positions": lambda: Part(lambda self, x: x + torch.arange(len(x))[:, None]),
    "squeeze": lambda: Part(lambda self, x: x[..., None].squeeze()),
    "squeeze_and_norm": lambda: Part(lambda self, x: self.norm(x.squeeze()), norm=nn.BatchNorm1d(8)),
    "fixed_batch": lambda: Part(lambda self, x: x.view(2, 8)),
}

ODDITIES = {
    "plain": nn.Identity,
    "lazy": lambda: nn.LazyLinear(8),
    "made_once": lambda: Part(made_once, layer=None),
    "constant": lambda: Part(lambda self, x: x * self.gain, gain=torch.arange(8.0)),
    "seeded": lambda: Part(lambda self, x: x * self.gain, gain=seeded()),
    "random_buffer": lambda: with_buffer(Part(lambda self, x: x + self.table), torch.randn(8)),
    "running_buffer": lambda: with_buffer(Part(centred), torch.zeros(8)),
    "listed_twice": lambda: Part(
        lambda self, x: self.order[0](x), layer=(layer := nn.Linear(8, 8)), order=[layer]
    ),
    "unused_list": lambda: Part(lambda self, x: x, spare=[nn.Linear(8, 8)]),
    "relu_in_forward": lambda: Part(lambda self, x: nn.ReLU()(x)),
    "fresh_state": lambda: Part(lambda self, x: x + torch.zeros(8, requires_grad=True)),
    "proper_dropout": lambda: Part(lambda self, x: F.dropout(x, 0.3, training=self.training)),
    "idle_draw": lambda: Part(lambda self, x: x + self.training * torch.randn_like(x)),
    "detached": lambda: Part(lambda self, x: x.detach()),
    "frozen": lambda: nn.Linear(8, 8).requires_grad_(False),
    "own_norm": lambda: OwnNorm(follows_mode=True),
    "frozen_norm": lambda: OwnNorm(frozen=True),
    "watched": lambda: Part(watched),
    "scripted": lambda: torch.jit.script(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))),
    "spectral": lambda: nn.utils.spectral_norm(nn.Linear(8, 8)),
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
    "groups": lambda: Part(in_groups_of_four),
    "autocast": lambda: Part(in_16_bits, layer=nn.Linear(8, 8)),
    "clipping": lambda: Part(clipping, layer=nn.Linear(8, 8)),
    "compiled": lambda: torch.compile(nn.Linear(8, 8), backend="eager"),
}
MIDDLES = MISTAKES | ODDITIES

ENDS = {
    "plain": lambda self, x: x,
    "softmax": lambda self, x: x.softmax(1),
    "softmax_in_evaluation": lambda self, x: x if self.training else x.softmax(1),
    "softmax_in_training": lambda self, x: x.softmax(1) if self.training else x,
    "softmax_by_hand": lambda self, x: x.exp() / x.exp().sum(1, keepdim=True),
    "log_softmax": lambda self, x: F.log_softmax(x, 1),
    "sigmoid": lambda self, x: torch.sigmoid(x[..., None]).flatten(1),
    "tanh": lambda self, x: x.tanh(),
    "relu": lambda self, x: F.relu(x, inplace=True),
    "capped": lambda self, x: 30 * (x / 30).tanh(),
    "tiny": lambda self, x: x.abs() * 1e-6,
    "beside_scores": lambda self, x: (x.abs(), x.sigmoid()),
    "detached": lambda self, x: x.detach(),
}
