"""A user's own parts that take a secret and a path. Each notes the arguments that reached it."""

from pathlib import Path

import torch
from torch import nn

received = {}


class Net(nn.Module):
    def __init__(self, num_classes, in_chans, token=None, notes=None, width=4):
        super().__init__()
        received["model"] = token, notes
        self.conv, self.head = nn.Conv2d(in_chans, width, 3), nn.Linear(width, num_classes)

    def forward(self, images):
        with torch.no_grad():
            images = images * 2  # a private remark
        return self.head(self.conv(images).relu().mean((2, 3)))  # a private remark


def unchanged(token, notes):
    received["transform"] = token, notes
    return lambda image: image


class Tracker:
    """Its state repeats its arguments."""

    def __init__(self, token, notes, expected=None):
        received["callback"] = token, notes
        assert expected is None or token[::-1] == expected
        self.token, self.notes = token, notes

    def on_start(self, run):
        Path(run.folder, "tracked.txt").write_text(repr(run.settings), encoding="utf-8")

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        received["state"] = state["token"], state["notes"]
