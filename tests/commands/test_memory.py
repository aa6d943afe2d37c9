"""A step that runs out of memory is taken again in parts."""

import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from tests import faults, processes, second_device
from tests.hungry import exhaust, hungry
from tests.support import EPS32, Output, ampclas, assert_identical, refusal
from trainer.data.loading.order import TrainingOrder
from trainer.engine.training import Training

LAST = "checkpoints/last.safetensors"
SHORT = ["train.max_steps=4", "schedule=constant", "eval.batch_size=400"]
EVERYTHING = [
    "amp.dtype=float16",
    "amp.loss_scale.init=64",
    "train.ema_decay=0.9",
    "loss.class_weights={3:9}",
]
EVERYTHING += ["data.mix.mixup_alpha=0.4", "data.mix.p=0.5"]


@pytest.mark.parametrize(("where", "optimizer"), [("forward", "adamw"), ("backward", "lamb")])
def test_a_healed_run_is_the_one_that_accumulates_from_the_start(tmp_path, where, optimizer):
    shared = [*hungry(room=20, where=where), *SHORT, *EVERYTHING, f"optimizer={optimizer}"]
    healed = ampclas("train", tmp_path / "healed", *shared)
    told = ampclas("train", tmp_path / "told", *shared, "train.batch_size=16", "train.accumulate=4")
    assert_identical(healed.tensors(LAST), told.tensors(LAST))
    assert (healed.summary["micro_batch"], healed.summary["skipped_steps"]) == (16, 0)
    assert healed.log.count("Step 1 ran out of memory") == 2
    assert "Batch norm now takes its statistics from fewer images" in healed.log
    saved = OmegaConf.load(healed.folder / "config.yaml").train
    assert (saved.batch_size, saved.micro_batch) == (64, 16)


@second_device.present
def test_a_timed_run_heals_on_a_second_device(tmp_path):
    keys = [*hungry(room=20), *SHORT, *EVERYTHING, "train.minutes=60", "device=second"]
    run = ampclas("train", tmp_path, *keys)
    assert (run.summary["micro_batch"], run.summary["steps"], "on second" in run.log) == (16, 4, True)


@pytest.mark.parametrize("more", [["loss.class_weights={3:9}"], ["loss=bce", "train.accumulate=2"]])
def test_without_batch_norm_a_heal_changes_only_the_rounding(tmp_path, more):
    shared = [*SHORT, "amp.level=O0", "optimizer=momentum", "train.batch_size=50", *more]
    whole = ampclas("train", tmp_path / "whole", *hungry(room=50, norm=False), *shared)
    healed = ampclas("train", tmp_path / "healed", *hungry(room=20, norm=False, start=3), *shared)
    assert (whole.summary["micro_batch"], healed.summary["micro_batch"]) == (50, 13)
    assert "Batch norm" not in healed.log
    torch.testing.assert_close(healed.tensors(), whole.tensors(), rtol=0, atol=4 * EPS32)


def test_a_resumed_run_keeps_the_micro_batch_and_its_bits(tmp_path):
    shared = [*hungry(room=40, start=2, where="backward"), *SHORT, *EVERYTHING]
    straight = ampclas("train", tmp_path / "straight", *shared)
    resumed = ampclas("train", tmp_path / "resumed", *shared, "train.max_steps=3")
    ampclas("train", resumed, *shared, "resume=auto")
    assert (resumed.log.count("ran out of memory"), resumed.summary["micro_batch"]) == (1, 32)
    assert "micro_batch was" not in resumed.log
    assert_identical(resumed.tensors(LAST), straight.tensors(LAST))
    ampclas("train", resumed, *shared, "resume=auto")  # A finished run may be resumed with its first command.
    ampclas("train", resumed, *shared, "resume=auto", "train.max_steps=5", "train.micro_batch=40")
    assert resumed.summary["micro_batch"] == 40


def test_multi_label_images_of_several_sizes_are_each_trained_on_once_an_epoch(tmp_path, colours):
    data = ["data=list", f"data.root={colours}", "data.multilabel=true", "data.multi_scale=[8,12]"]
    data += [f"data.{split}_list={colours}/{split}_multi.txt" for split in ("train", "val")]
    shared = [*data, "data.image_size=8", "train.batch_size=12", "train.epochs=2", "amp.level=O0"]
    shared += ["optimizer=momentum", "data.workers=1"]
    whole = ampclas("train", tmp_path / "whole", *hungry(room=99, norm=False), *shared)
    healed = ampclas("train", tmp_path / "healed", *hungry(room=6, norm=False, start=2), *shared)
    assert healed.summary["micro_batch"] == 6
    torch.testing.assert_close(healed.tensors(), whole.tensors(), rtol=0, atol=4 * EPS32)
    ampclas("eval", tmp_path / "eval", f"checkpoint={healed}", "model._target_=tests.hungry.Hungry")


class LargerInFp32(torch.nn.Module):
    """It overflows float16, and the cure needs more memory."""

    is_healed = False

    def __init__(self, num_classes, in_chans):
        super().__init__()
        self.inner = faults.planted(num_classes, in_chans, "range")

    def forward(self, x):
        logits = self.inner(x)
        if LargerInFp32.is_healed and logits.requires_grad and len(x) > 32:
            exhaust()
        return logits


def test_memory_may_run_out_in_the_steps_that_an_overflow_heal_takes_again(tmp_path, monkeypatch):
    recast = Training.recast
    monkeypatch.setattr(LargerInFp32, "is_healed", False)
    monkeypatch.setattr(
        Training, "recast", lambda *args: setattr(LargerInFp32, "is_healed", True) or recast(*args)
    )
    model = ["model=custom", f"model._target_={__name__}.LargerInFp32", "amp.dtype=float16"]
    run = ampclas(
        "train", tmp_path, *model, "train.max_steps=8", "train.log_every=4", "amp.loss_scale.init=8"
    )
    assert (len(run.summary["heals"]), run.summary["micro_batch"], run.summary["skipped_steps"]) == (1, 32, 0)
    assert run.log.count("ran out of memory") == 1


def test_an_evaluation_that_does_not_fit_is_taken_in_parts(tmp_path):
    shared = [*SHORT, "amp.level=O0"]
    whole = ampclas("train", tmp_path / "whole", *hungry(room=999, where="evaluation"), *shared)
    parts = ampclas("train", tmp_path / "parts", *hungry(room=70, where="evaluation"), *shared)
    assert parts.summary["val"] == pytest.approx(whole.summary["val"], rel=16 * EPS32)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ([*hungry(room=20), "train.on_out_of_memory=stop"], "take it in parts: train.micro_batch=32"),
        ([*hungry(room=1), "model.trial=false"], "Not even 2 image(s) at a time"),
    ],
)
def test_a_run_that_is_not_healed_says_what_to_change(tmp_path, keys, expected):
    assert expected in refusal("train", tmp_path, *keys)
    assert Output(tmp_path).summary["status"] == "failed"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on the address space")
@pytest.mark.parametrize("level", ["O0", "O2"])
def test_a_run_heals_under_a_real_cap_on_its_memory(tmp_path, level):
    shared = ["model=custom", "model._target_=tests.hungry.wide", "device=cpu", f"amp.level={level}"]
    shared += ["train.batch_size=128", "train.max_steps=1", "eval.batch_size=400"]
    cap = "callbacks=[{_target_:tests.hungry.Cap,megabytes:200}]"
    done = processes.run(processes.TRAIN_SCRIPT, *shared, cap, f"output_dir={tmp_path / 'capped'}")
    assert done.returncode == 0, done.stderr
    capped = Output(tmp_path / "capped")
    micro_batch = capped.summary["micro_batch"]
    assert micro_batch < 128
    free = ampclas("train", tmp_path / "free", *shared, f"train.micro_batch={micro_batch}")
    assert_identical(capped.tensors(), free.tensors())


@given(
    images=st.integers(2, 90),
    batch_size=st.integers(2, 24),
    micro_batch=st.integers(2, 24),
    accumulate=st.integers(1, 3),
    ranks=st.integers(1, 3),
)
def test_the_parts_of_a_step_weigh_each_of_its_images_alike(
    images, batch_size, micro_batch, accumulate, ranks
):
    whole = TrainingOrder(images, batch_size, accumulate, False, 0, 0, ranks)
    for step in range(whole.steps_per_epoch):
        weights, counts = np.zeros(images), set()
        for rank in range(ranks):
            order = TrainingOrder(
                images, batch_size, accumulate, False, 0, rank, ranks, micro_batch=micro_batch
            )
            requests = list(order.requests(step, step + 1))
            counts.add(len(requests))
            assert [each.ends_step for each in requests] == [False] * (len(requests) - 1) + [True]
            for each in requests:
                assert 2 <= len(each.indices) <= micro_batch + 1
                np.add.at(weights, each.indices, each.weight / len(each.indices) / ranks)
        own = whole.images_of(step)
        assert len(counts) == 1
        assert weights[own] == pytest.approx(1 / len(own))
        assert weights.sum() == pytest.approx(1)
