"""Models with one planted float16 fault each. All of them train in fp32."""

import os

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, num_classes, in_chans, middle):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(in_chans, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())
        self.middle = middle
        self.body = nn.Sequential(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.BatchNorm2d(32), nn.ReLU())
        self.head = nn.Linear(32 * 16, num_classes)

    def forward(self, x):
        return self.head(self.body(self.middle(self.stem(x))).flatten(1))


class Formula(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula = formula

    def forward(self, x):
        return self.formula(x)


def loud_conv():
    conv = nn.Conv2d(16, 16, 3, padding=1)
    with torch.no_grad():
        conv.weight *= 2e5
    return nn.Sequential(conv, nn.BatchNorm2d(16))


def exponential(x):
    weights = (x + 12).exp()
    return x + weights / weights.mean(1, keepdim=True)


def large_sum(x):
    return x * 1000 / (x * 500).sum((1, 2, 3), keepdim=True) * 200


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        tokens = x.flatten(2).transpose(1, 2)
        logits = (self.query(tokens) * 300) @ (self.key(tokens) * 300).transpose(1, 2)
        return x + ((logits / 360000).softmax(-1) @ tokens).transpose(1, 2).reshape(x.shape)


def tiny_epsilon(x):
    x = x * 1e-4
    return x * torch.rsqrt(x.square().mean(1, keepdim=True) + 1e-12)


def shrinks_gradients(factor):
    return Formula(lambda x: x.detach() + (x - x.detach()) * factor**0.5 * factor**0.5)


def cancellation(x):
    return (x + 4000) - 4000


MIDDLES = {
    "none": nn.Identity,
    "conv": loud_conv,
    "exp": lambda: Formula(exponential),
    "sum": lambda: Formula(large_sum),
    "attention": Attention,
    "epsilon": lambda: Formula(tiny_epsilon),
    "vanishing": lambda: shrinks_gradients(1e-13),
    "cancellation": lambda: Formula(cancellation),
    "range": lambda: Formula(lambda x: x * 1024 * 1024 / 1024 / 1024),
    "gradient": lambda: Formula(
        lambda x: x.detach() + (x - x.detach()) / 2**15 / 2**15 / 2**15 * 2**15 * 2**15 * 2**15
    ),
    "fp32": lambda: Formula(lambda x: (x - 1).log()),
}


def planted(num_classes, in_chans, fault):
    return Net(num_classes, in_chans, MIDDLES[fault]())


class Late(Net):
    """Its fault starts after `start` training batches, and strikes `when` and on the `rank` that it says."""

    calls = 0  # Unlike `seen`, it is not put back after a skipped step.

    def __init__(self, num_classes, in_chans, fault, start, when="always", rank=None):
        super().__init__(num_classes, in_chans, MIDDLES[fault]())
        self.start, self.when, self.spared = start, when, rank not in (None, int(os.environ.get("RANK", 0)))
        self.register_buffer("seen", torch.zeros((), dtype=torch.int64))

    def strikes(self, images):
        if self.spared or self.seen <= self.start:
            return False
        if self.when in ("counted", "drawn"):
            return self.training and (self.calls % 5 == 0 if self.when == "counted" else torch.rand(()) < 0.2)
        if self.when == "fifth":
            return int(images.double().abs().sum() * 100) % 5 == 0
        return not self.training if self.when == "evaluation" else True

    def forward(self, images):
        self.seen += self.training
        self.calls += self.training
        x = self.stem(images)
        if self.strikes(images):
            x = self.middle(x)
        elif list(self.middle.parameters()):  # Every rank must call each layer that has weights.
            x = x + 0 * self.middle(0 * x)
        return self.head(self.body(x).flatten(1))
