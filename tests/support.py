import itertools
import json
import shlex
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

from trainer.commands import cli

ROOT = Path(__file__).parent.parent
LOW_DTYPES = [torch.float16, torch.bfloat16]
DTYPES = [*LOW_DTYPES, torch.float32]
EPS32 = torch.finfo(torch.float32).eps


def posix_only(reason):
    return pytest.mark.skipif(sys.platform == "win32", reason=reason)


def covering_pairs(*axes):
    """A few rows of the product of `axes`, in which each value meets each value of every other axis."""
    axes = [list(axis) for axis in axes]
    pairs_of = {
        row: set(itertools.combinations(enumerate(row), 2))
        for row in itertools.product(*(range(len(axis)) for axis in axes))
    }
    rows, missing = [], set().union(*pairs_of.values())
    while missing:
        row = max(pairs_of, key=lambda row: len(pairs_of[row] & missing))
        missing -= pairs_of[row]
        rows.append(tuple(axis[index] for axis, index in zip(axes, row, strict=True)))
    return rows


def pairwise(**axes):
    """Parametrizes a test by three or more arguments, with every pair of values but not every combination."""
    return pytest.mark.parametrize(tuple(axes), covering_pairs(*axes.values()), ids=str)


def as_the_shell_reads(command):
    if sys.platform != "win32":
        return shlex.split(command)
    import mslex  # Only here, since the GPU's tests run without the extras.

    # mslex refuses a !, which cmd.exe expands only if it was started with /V:ON.
    return [each.replace("\uf021", "!") for each in mslex.split(command.replace("!", "\uf021"), ucrt=True)]


def paddle(name):
    return json.loads((ROOT / "tests" / "paddle_reference" / f"{name}.json").read_text(encoding="utf-8"))


def numbers(values, dtype=torch.float32):
    """A tensor from JSON, where inf and NaN are strings."""
    return torch.tensor([float(value) for value in values], dtype=torch.float64).to(dtype)


def assert_matches(actual, exact, operations=16, scale=None):
    """`actual` is `exact`, but for some fp32 operations on terms of size `scale` and one final rounding.

    By default the terms are taken to be as large as the largest finite result.
    """
    actual, exact = actual.detach().cpu(), exact.detach().cpu().double()
    limits = torch.finfo(actual.dtype)
    if scale is None:
        scale = float(exact.nan_to_num(0, 0, 0).abs().max()) if exact.numel() else 0.0
    exact = torch.where(exact.to(actual.dtype).isinf(), exact * torch.inf, exact)
    torch.testing.assert_close(
        actual.double(),
        exact,
        rtol=limits.eps / 2 + operations * EPS32,
        atol=operations * EPS32 * scale + limits.eps * limits.smallest_normal,
        equal_nan=True,
    )


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class Output:
    """The folder that a command wrote."""

    def __init__(self, folder):
        self.folder = folder

    def __str__(self):
        return str(self.folder)

    def json(self, name):
        return json.loads((self.folder / name).read_text(encoding="utf-8"))

    def lines(self, name):
        return [json.loads(line) for line in (self.folder / name).read_text(encoding="utf-8").splitlines()]

    def tensors(self, name="weights.safetensors"):
        return safetensors.torch.load((self.folder / name).read_bytes())

    def metrics(self, split):
        return [record for record in self.lines("metrics.jsonl") if record["split"] == split]

    @property
    def summary(self):
        return self.json("summary.json")

    @property
    def log(self):
        return (self.folder / "train.log").read_text(encoding="utf-8")

    @property
    def warnings_before_the_end(self):
        """At its end, a run that has hardly trained is rightly warned of its score."""
        return [line for line in self.log.partition(" INFO Done: ")[0].splitlines() if " WARNING " in line]


def ampclas(command, folder, *overrides):
    """Run a command as the command line does, but in this process."""
    cli.run(command, [*overrides, f"output_dir={folder}"])
    return Output(folder)


def refusal(command, folder, *overrides):
    """The message with which a command exits."""
    with pytest.raises(SystemExit) as exited:
        ampclas(command, folder, *overrides)
    assert isinstance(exited.value.code, str)
    return exited.value.code
