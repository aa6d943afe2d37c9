"""Short runs follow recorded losses, so a change to the code that alters training cannot pass unseen.

A processor may add in another order, and so now and then round the other way. Record anew, with
`python -m tests.commands.test_trajectories`, only for a change that is meant to alter results.
"""

import json
import tempfile
from pathlib import Path

import pytest
import torch

from tests.support import ampclas

RECORDED = Path(__file__).with_name("trajectories.json")
# A model without ReLU or pooling, in which a rounding cannot flip a choice.
SMOOTH = ["model=timm", "model.name=test_vit", "+model.args.patch_size=4", "+model.args.depth=2"]
SHORT = [*SMOOTH, "train.max_steps=8", "train.log_every=1", "train.batch_size=32", "device=cpu"]
RUNS = {
    "adamw": (torch.float32, "amp.level=O0 schedule.warmup_steps=2 loss.label_smoothing=0.1"),
    "momentum": (torch.float32, "amp.level=O0 optimizer=momentum train.accumulate=2 optimizer.clip_norm=1"),
    "rmsprop": (torch.float32, "amp.level=O0 optimizer=rmsprop schedule=linear loss=bce"),
    "augmented": (
        torch.float32,
        "amp.level=O0 data.mix.mixup_alpha=0.5 data.train_transforms=[random_shift,flip,cutout]",
    ),
    "O1": (torch.float16, "amp.level=O1 amp.dtype=float16 amp.loss_scale.init=1024"),
    "O2": (torch.float16, "amp.dtype=float16 amp.master_grad=true amp.loss_scale.init=1024"),
    "bfloat16": (torch.bfloat16, "amp.dtype=bfloat16"),
}


def losses(name, folder, *more):
    run = ampclas("train", folder, *SHORT, *RUNS[name][1].split(), *more)
    return [line["loss"] for line in (*run.metrics("train"), *run.metrics("val"))]


def as_recorded(name):
    # A step of the dtype, or for fp32 what a thousand operations can lose.
    tolerance = max(torch.finfo(RUNS[name][0]).eps, 1000 * torch.finfo(torch.float32).eps)
    return pytest.approx(json.loads(RECORDED.read_text())[name], rel=tolerance)


@pytest.mark.parametrize("name", RUNS)
def test_training_follows_the_recorded_losses(tmp_path, name):
    assert losses(name, tmp_path) == as_recorded(name)


@pytest.mark.parametrize(("name", "lr"), [("adamw", 0.00202), ("O2", 0.0021), ("bfloat16", 0.003)])
def test_a_slightly_different_rate_leaves_them(tmp_path, name, lr):
    assert losses(name, tmp_path, f"optimizer.lr={lr}") != as_recorded(name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        rows = [f'  "{name}": {json.dumps(losses(name, Path(scratch, name)))}' for name in RUNS]
    RECORDED.write_text("{\n" + ",\n".join(rows) + "\n}\n")
