"""Parts such as a user would write, and broken ones."""

import json
import os
import random
import time
from pathlib import Path

import numpy as np
import psutil
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import nn
from torchvision.datasets import ImageFolder


class Tempered(nn.Module):
    """Cross-entropy with a learnt temperature and offsets, and a running figure."""

    def __init__(self, num_classes, activation=None):
        super().__init__()
        self.activation = activation
        self.temperature = nn.Parameter(torch.ones(()))
        self.offsets = nn.Parameter(torch.randn(num_classes) / 10)
        self.register_buffer("mean", torch.zeros(num_classes))

    def forward(self, logits, targets):
        if self.training:
            self.mean += (logits.detach().mean(0) - self.mean) / 10
        return F.cross_entropy(logits * self.temperature + self.offsets, targets)


def failing_loss(how):
    def loss(logits, targets):
        each = F.cross_entropy(logits, targets, reduction="none")
        return {"unreduced": each, "float": each.mean().item(), "detached": each.mean().detach()}[how]

    return loss


def overflowing_loss(step):
    class Overflowing(Tempered):
        calls = 0

        def forward(self, logits, targets):
            self.calls += self.training
            return super().forward(logits, targets) * (
                torch.inf if self.calls == step and self.training else 1
            )

    return Overflowing(10)


def folder(split, root):
    return ImageFolder(Path(root, split))


class Noise:
    """It draws random numbers, has no list of its labels, and does not pickle."""

    classes = ("dark", "light")

    def __init__(self, split, label=None, fails_at=None, fails_in="train"):
        self.size, self.label = (
            24 if split == "train" else 8,
            lambda index: index % 2 if label is None else label,
        )
        self.fails_at = fails_at if split == fails_in else None

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index == self.fails_at:
            raise KeyError("lost row")
        pixels = np.random.randint(0, 100, (12, 12, 3)) + 150 * (index % 2)
        return Image.fromarray(pixels.astype(np.uint8)), self.label(index)


def other_classes(split):
    data = Noise(split)
    data.classes = ["dark", "light"] if split == "train" else ["light", "dark"]
    return data


def tensors(split):
    data = torch.utils.data.TensorDataset(torch.zeros(4, 3, 8, 8), torch.zeros(4))
    data.classes = ["a", "b"]
    return data


def inverted(p=1.0):
    return lambda image: ImageOps.invert(image) if random.random() < p else image


def halving(lr, total_steps):
    return lambda step: lr / 2 ** (4 * step // total_steps)


def negative():
    return lambda step: 1 - step


def raises(*_, **__):
    return {}["planted"]


def nothing(*_, **__):
    return None


def lamb(groups, lr):
    from timm.optim import Lamb

    return Lamb(groups, lr)


def regrouped(groups, lr):
    params = [param for group in groups for param in group["params"]]
    return torch.optim.SGD([{"params": params[:1], "lr": 0.0}, {"params": params[1:]}], lr)


def head_only(groups, lr):
    return torch.optim.SGD(groups[0]["params"][-1:], lr)


class Langevin(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                param.grad += torch.randn_like(param) * random.random()
        super().step()


class Recorder:
    """Notes each call in a file of its rank's, and counts the lines that it has seen."""

    def __init__(self, stop_at=None, fails_in=None):
        self.stop_at, self.fails_in, self.lines, self.total = stop_at, fails_in, 0, torch.zeros(())

    def _note(self, run, hook, record=None):
        with (run.folder / f"calls{os.environ.get('RANK', 0)}.jsonl").open("a") as file:
            print(
                json.dumps({"hook": hook, "step": run.step, "record": record, "lines": self.lines}), file=file
            )
        if hook == self.fails_in:
            raise ConnectionError("the server is down")

    def on_start(self, run):
        self._note(run, "on_start")

    def on_log(self, run, record):
        self.lines, self.total = self.lines + 1, self.total + record["loss"]
        self._note(run, "on_log", record)
        record.clear()
        run.model.eval()
        if run.step == self.stop_at:
            run.stop()

    def on_evaluation(self, run, record):
        self._note(run, "on_evaluation", record)

    def on_end(self, run, summary):
        self._note(run, "on_end", summary)

    def state_dict(self):
        return {"lines": self.lines, "total": self.total}

    def load_state_dict(self, state):
        self.lines, self.total = state["lines"], state["total"]


class Fingerprint:
    def on_end(self, run, summary):
        stepped = [param.detach() for group in run.optimizer.param_groups for param in group["params"]]
        (run.folder / f"sum{run.rank}.txt").write_text(str([float(each.double().sum()) for each in stepped]))


class ProcessIds:
    """Notes the id of its rank's process, and then those of the loader's workers."""

    def on_log(self, run, record):
        if run.step == 1:
            workers = [child.pid for child in psutil.Process().children()]
            (run.folder / f"pids{run.rank}.json").write_text(json.dumps([os.getpid(), *workers]))


class Waits:
    """Holds rank 0 at step 3, for as long as the file `waiting` is there."""

    def on_log(self, run, record):
        if run.step == 3 and not (run.folder / "waited").exists():
            (run.folder / "waiting").touch()
            while (run.folder / "waiting").exists():
                time.sleep(0.02)


class Misspelt:
    def on_evaluate(self, run, record): ...


class Short:
    def on_log(self, record): ...
