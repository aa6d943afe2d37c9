import json
import os
import platform
from dataclasses import dataclass
from typing import Literal

import hydra
import pytest
import torch
import yaml

import ampclas
from tests import processes, support
from tests.support import ROOT, assert_identical, refusal
from trainer.commands.cli import plain_values
from trainer.config.data import Digits
from trainer.config.losses import LossTerm
from trainer.config.optimizers import OptimizerConfig
from trainer.config.train import parse_train_config
from trainer.engine import checks

TINY = ["model.width=2", "train.max_steps=2"]


def test_train_gives_the_commands_run_also_inside_a_hydra_program(tmp_path):
    (tmp_path / "theirs.yaml").write_text("answer: 42\n")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        summary = ampclas.train(*TINY, f"output_dir={tmp_path / 'données (2)'}")
        assert hydra.compose("theirs").answer == 42
    run, command = support.Output(tmp_path / "données (2)"), support.ampclas("train", tmp_path / "cli", *TINY)
    assert summary == run.summary
    assert_identical(run.tensors(), command.tensors())


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("amp.levle=O1", "Did you mean 'amp.level'"),
        ("amp.level=O0,O1", "sweep"),
        ("-m", "as text"),
        ("data.image_size=3000000", "Out of memory"),
    ],
)
def test_train_raises_and_never_exits(tmp_path, override, expected):
    with pytest.raises(ampclas.UserError, match=expected):
        ampclas.train(override, f"output_dir={tmp_path}")


def test_train_takes_a_config_file_that_builds_on_ours(tmp_path):
    (tmp_path / "mine.yml").write_text(
        "defaults: [train, {override optimizer: sgd}, _self_]\namp: {level: O1}\n"
    )
    summary = ampclas.train(*TINY, f"output_dir={tmp_path / 'run'}", config=tmp_path / "mine.yml")
    assert summary["amp"]["level"] == "O1"
    assert "momentum" in support.Output(tmp_path / "run").json("op_stats.json")


def test_config_yaml_has_every_choice_and_repeats_the_run(tmp_path, on_colours):
    ampclas.train(*on_colours, *TINY, f"output_dir={tmp_path / 'a'}")
    saved = yaml.safe_load((tmp_path / "a/config.yaml").read_text())
    assert (saved["device"], saved["eval"]["monitor"], saved["eval"]["batch_size"]) == ("cpu", "top1", 8)
    assert (saved["amp"]["dtype"], saved["eval"]["metrics"]) == ("bfloat16", ["top1"])
    assert isinstance(saved["data"]["workers"], int)
    assert saved.pop("auto") is None
    assert "auto" not in json.dumps(saved).replace("autotune", "")
    ampclas.train(f"output_dir={tmp_path / 'b'}", config=tmp_path / "a/config.yaml")
    assert_identical(support.Output(tmp_path / "b").tensors(), support.Output(tmp_path / "a").tensors())
    ampclas.train("resume=auto", config=tmp_path / "a/config.yaml")
    assert "Settings differ" not in support.Output(tmp_path / "a").log


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("data.train_transforms=[{name:rand_augment,config:rand-x9}]", "not a timm string"),
        ("schedule.min_lr=1", "is above optimizer.lr"),
        ("loss=bce_probability distill.checkpoint=x", "a student must output logits"),
        ("distill.checkpoint=/no/such/run", "does not exist"),
        ("model=timm model.name=resnet81", "timm has no"),
        ("model.pretrained=/no/such/file", "there is no file"),
        ("model.pretrained=true", "no published weights"),
        ("data=folder data.root=x data.mean=[0.1,0.2]", "got 2 values"),
        ("loss=custom loss._target_=no.such.loss", "cannot import"),
        ("optimizer=lamb optimizer.args.betaz=1", "betaz"),
        ("callbacks=[no.such.Callback]", "cannot import"),
    ],
)
def test_a_mistake_that_needs_no_data_is_found_before_it_loads(tmp_path, monkeypatch, overrides, expected):
    monkeypatch.setattr(Digits, "build", lambda config: pytest.fail("the data was loaded"))
    assert expected in refusal("train", tmp_path, *overrides.split())


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("distributed.sync_batch_norm=true", "none for cpu"),
        ("distributed.strategy=stage2 optimizer=muon", "whole tensors"),
    ],
)
def test_so_is_what_several_ranks_cannot_do(overrides, expected):
    with hydra.initialize_config_dir(str(ROOT / "configs"), version_base="1.3"):
        config = parse_train_config(plain_values(hydra.compose("train", overrides.split())))
    checks.check(config, torch.device("cpu"), 1, False)
    with pytest.raises(ampclas.UserError, match=expected):
        checks.check(config, torch.device("cpu"), 2, False)


BYTES_GIVEN_BACK = """
import sys, ampclas, psutil

ampclas.train(*sys.argv[1:])
block = b"1" * 2**26
before = psutil.Process().memory_info().rss
del block
print(before - psutil.Process().memory_info().rss)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
@pytest.mark.parametrize(
    ("keys", "variables", "kept"),
    [([], {}, True), (["train.keep_freed_memory=false"], {}, False), ([], {"MALLOC_ARENA_MAX": "2"}, False)],
)
def test_freed_memory_is_kept_unless_a_key_or_a_variable_says_otherwise(
    tmp_path, monkeypatch, keys, variables, kept
):
    for name in [name for name in os.environ if name.startswith(("MALLOC_", "GLIBC_TUNABLES"))]:
        monkeypatch.delenv(name)
    printed = processes.output_of("-c", BYTES_GIVEN_BACK, *TINY, *keys, f"output_dir={tmp_path}", **variables)
    assert int(printed.splitlines()[-1]) == pytest.approx(0 if kept else 2**26, abs=2**24)


def test_one_class_adds_a_loss_or_an_optimizer(tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class Hinge(LossTerm):
        name: Literal["hinge"] = "hinge"
        margin: float = 1.0

        def build(self, classes, labels):
            return torch.nn.MultiMarginLoss(margin=self.margin)

    @dataclass(frozen=True, kw_only=True)
    class Adamax(OptimizerConfig):
        name: Literal["adamax"] = "adamax"

        def build(self, groups):
            return torch.optim.Adamax(groups, self.lr, weight_decay=self.weight_decay)

    chosen = ["~loss", "~optimizer", "+loss={name:hinge,margin:100}", "+optimizer={name:adamax,lr:0.01}"]
    summary = ampclas.train(*TINY, *chosen, "amp.level=O1", f"output_dir={tmp_path}")
    assert summary["val"]["loss"] == pytest.approx(90, abs=1)
    assert "optimizer/head.weight/exp_inf" in support.Output(tmp_path).tensors("checkpoints/last.safetensors")
