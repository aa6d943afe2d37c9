"""Models as users write them, for `model=custom`."""

import os
import signal
import time
from collections import OrderedDict

import torch
from torch import nn


class Plain(nn.Module):
    """It flattens with `view`, has a lazy layer, and has nothing random or batch-dependent."""

    def __init__(self, num_classes, in_chans, hidden=4):
        super().__init__()
        self.conv, self.head = nn.Conv2d(in_chans, hidden, 3), nn.LazyLinear(num_classes)

    def forward(self, x):
        x = self.conv(x).relu()
        return self.head(x.view(x.shape[0], -1))


class Overflowing(nn.Module):
    """Its convolution overflows float16 on the listed training batches, counted from 1."""

    def __init__(self, num_classes, in_chans, batches):
        super().__init__()
        self.batches, self.seen = batches, 0
        self.conv, self.norm = nn.Conv2d(in_chans, 4, 3), nn.BatchNorm2d(4)
        self.head = nn.Linear(4, num_classes)

    def forward(self, x):
        self.seen += self.training
        x = x * 1e6 if self.training and self.seen in self.batches else x
        return self.head(self.norm(self.conv(x)).relu().mean((2, 3)))


def with_sigmoid(num_classes, in_chans):
    return nn.Sequential(nn.Flatten(), nn.Linear(64 * in_chans, num_classes), nn.Sigmoid())


class Noisy(Plain):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x))


class FailsOnRankOne(Overflowing):
    """On the listed training batches, rank 1 overflows, raises, dies, freezes or hangs."""

    def __init__(self, num_classes, in_chans, batches, how="overflow"):
        mine = os.environ.get("RANK") == "1"
        super().__init__(num_classes, in_chans, batches if mine and how == "overflow" else [])
        self.fatal, self.how = batches if mine else [], how

    def forward(self, x):
        if self.training and self.seen + 1 in self.fatal:
            if self.how == "raise":
                raise ArithmeticError("planted")
            if self.how in ("die", "freeze"):
                os.kill(os.getpid(), signal.SIGKILL if self.how == "die" else signal.SIGSTOP)
            time.sleep(100 * (self.how == "hang"))
        return super().forward(x)


class WithSpareLayer(Plain):
    """Its hidden size of 1 leaves a second rank with empty shards."""

    def __init__(self, num_classes, in_chans):
        super().__init__(num_classes, in_chans, hidden=1)
        self.spare = nn.Linear(2, 2)


class Greedy(Plain):
    def forward(self, x):
        return super().forward(x) + torch.empty(2**50 if self.training else 0).sum()


class Measuring(nn.Module):
    """It adds up the heights and widths of its training images."""

    def __init__(self, num_classes, in_chans):
        super().__init__()
        self.head = nn.Linear(in_chans, num_classes)
        self.register_buffer("seen", torch.zeros(1, dtype=torch.int64))

    def forward(self, x):
        self.seen += self.training * len(x) * sum(x.shape[2:])
        return self.head(x.mean((2, 3)))


class _Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(64), nn.Linear(64, 64)

    def forward(self, x):
        return x + self.linear(self.norm(x)).tanh()


class Blocks(nn.Module):
    """Repeated blocks, with nothing random or batch-dependent."""

    def __init__(self, num_classes, in_chans):
        super().__init__()
        self.blocks, self.head = nn.Sequential(_Block(), _Block()), nn.Linear(64, num_classes)

    def forward(self, x):
        return self.head(self.blocks(x.flatten(1)))


class LateOverflow(nn.Module):
    """It overflows float16 from its fourth training batch on, and has no branch that would split a graph."""

    def __init__(self, num_classes, in_chans):
        super().__init__()
        self.head = nn.Linear(64 * in_chans, num_classes)
        self.register_buffer("seen", torch.zeros((), dtype=torch.int64))

    def forward(self, x):
        self.seen += self.training
        gain = 1 + 1023 * (self.seen > 3)
        return self.head(x.flatten(1)) * gain * gain / gain / gain


def brightness(num_classes, in_chans):
    layers = {"pool": nn.AdaptiveAvgPool2d(1), "flat": nn.Flatten(), "head": nn.Linear(in_chans, num_classes)}
    return nn.Sequential(OrderedDict(layers))
