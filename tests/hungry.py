"""Models that run out of memory, and a callback that caps a process's memory."""

import os

import psutil
import torch
from torch import nn


def exhaust():
    torch.empty(2**50, dtype=torch.uint8)


class Hungry(nn.Module):
    """From its step `start` on, an allocation fails for more than `room` images, on one `rank` or on all.

    Its head is so large that DDP sends those gradients apart, before a failure in the backward pass.
    """

    def __init__(
        self, num_classes, in_chans, room, where="forward", start=1, rank=None, norm=True, spare=False
    ):
        super().__init__()
        self.room, self.where, self.start = room, where, start
        self.is_affected = rank is None or os.environ.get("RANK") == str(rank)
        self.body = nn.Sequential(nn.Conv2d(in_chans, 4, 3), nn.BatchNorm2d(4) if norm else nn.Identity())
        self.head = nn.Sequential(nn.Linear(4, 600), nn.Dropout(0.1 * norm), nn.Linear(600, 600))
        self.last = nn.Linear(600, num_classes)
        self.spare = nn.Linear(2, 2) if spare else None
        self.step = 1

    def forward(self, x):
        x = self.body(x).relu().mean((2, 3))
        if self.is_affected and len(x) > self.room and self.step >= self.start:
            if self.where == ("forward" if self.training else "evaluation"):
                exhaust()
            if self.where == "backward" and x.requires_grad:
                x.register_hook(lambda _: exhaust())
        return self.last(self.head(x))


class TellsTheStep:
    def on_step(self, run):
        run.model.step = run.step + 1

    on_start = on_step


def hungry(**arguments):
    keys = ["model=custom", f"model._target_={__name__}.Hungry"]
    keys.append(f"callbacks=[{{_target_:{__name__}.TellsTheStep,every_rank:true}}]")
    return [*keys, "device=cpu", *(f"+model.{key}={value}" for key, value in arguments.items())]


def wide(num_classes, in_chans):
    """Its activations take about 4 MB an image in fp32, and little arithmetic."""
    layers = [nn.Upsample(size=64), nn.Conv2d(in_chans, 64, 1), nn.BatchNorm2d(64), nn.ReLU(), nn.GELU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, num_classes))


class Cap:
    """From the run's start, the process may grow by so many megabytes."""

    def __init__(self, megabytes):
        self.megabytes = megabytes

    def on_start(self, run):
        process = psutil.Process()
        limit = process.memory_info().vms + self.megabytes * 2**20
        process.rlimit(psutil.RLIMIT_AS, (limit, psutil.RLIM_INFINITY))
