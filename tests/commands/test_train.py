import json
import os
import signal
import subprocess
import sys

import pytest
import torch
import yaml
from torch._dynamo.utils import counters

from tests.processes import TRAIN_SCRIPT, Process
from tests.support import EPS32, ROOT, Output, ampclas, assert_identical, posix_only, refusal
from trainer.data.readers import public
from trainer.models.small_cnn import small_cnn


def custom(name, *more):
    return ["model=custom", f"model._target_=tests.models.{name}", *more]


def test_the_default_job_learns_the_digits_and_leaves_a_run_folder(tmp_path):
    command = [sys.executable, TRAIN_SCRIPT, "amp.use_promote=false"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    (folder,) = (tmp_path / "outputs").iterdir()
    run = Output(folder)
    summary = run.summary
    assert (summary["status"], summary["steps"], summary["classes"]) == ("completed", 230, list("0123456789"))
    assert summary["val"]["top1"] >= 0.98
    assert (summary["amp"]["level"], summary["amp"]["use_promote"]) == ("O2", False)
    assert min(summary["train_images_per_s"], summary["peak_memory_bytes"]) > 0
    assert yaml.safe_load((folder / "config.yaml").read_text())["amp"] == summary["amp"]
    assert len(run.metrics("val")) == 10
    assert (folder / "curves.png").read_bytes().startswith(b"\x89PNG")

    counts = run.json("op_stats.json")
    assert counts["conv2d"][summary["amp"]["dtype"]] == 5
    assert (counts["adamw"][summary["amp"]["dtype"]], counts["adamw"]["float32"]) == (7, 10)
    for expected in ("conv2d", "use_promote decides none", "img/s", "loss scale"):
        assert expected in done.stdout
        assert expected in run.log
    assert "\r" not in done.stdout
    assert done.stderr == ""

    weights, model, data = run.tensors(), small_cnn(10, 1).eval(), public.digits()
    model.load_state_dict(weights)
    assert weights["conv2.weight"].dtype == torch.float32
    assert not torch.equal(weights["conv2.weight"], weights["conv2.weight"].bfloat16().float())
    predicted = model((data.val.pixels / 255 - data.mean[0]) / data.std[0]).argmax(1)
    assert (predicted == data.val.labels).float().mean() >= 0.98


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["amp.dtype=float16", "amp.dtype=bfloat16", "amp.level=O1"])
def test_the_default_job_learns_on_a_gpu(tmp_path, precision):
    assert ampclas("train", tmp_path, "device=cuda", precision).summary["val"]["top1"] >= 0.98


@pytest.mark.gpu
def test_on_a_gpu_a_compiled_run_resumes_and_its_model_can_be_used(tmp_path, colours):
    shared = [
        "device=cuda",
        "data=folder",
        f"data.root={colours}",
        "data.image_size=16",
        "train.batch_size=10",
    ]
    shared += ["train.compile=true", "train.ema_decay=0.9", "amp.dtype=float16", "amp.loss_scale.init=64"]
    ampclas("train", tmp_path / "run", *shared, "train.epochs=3")
    run = ampclas("train", tmp_path / "run", *shared, "train.epochs=12", "resume=auto")
    assert (run.summary["steps"], run.summary["val"]["top1"]) == (36, 1)
    assert ampclas("eval", tmp_path / "eval", f"checkpoint={run}").summary["val"]["top1"] == 1
    answers = ampclas("infer", tmp_path / "infer", f"checkpoint={run}", f"input={colours}/val/red")
    assert [line["labels"][0] for line in answers.lines("predictions.jsonl")] == ["red"] * 2


def test_use_promote_visibly_matters_in_its_experiment(tmp_path):
    runs = [
        ampclas(
            "train", tmp_path / flag, "experiment=promote", f"amp.use_promote={flag}", "train.max_steps=2"
        )
        for flag in ("true", "false")
    ]
    assert [run.json("op_stats.json")["relu"]["float32"] for run in runs] == [5, 0]
    assert [run.summary["promote_decided_calls"] for run in runs] == [7, 5]
    assert "use_promote=false decided 5 calls" in runs[1].log
    assert not torch.equal(*(run.tensors()["head.weight"] for run in runs))


def test_accumulation_equals_a_larger_batch_even_with_a_short_last_one(tmp_path):
    shared = custom("Plain", "amp.level=O0", "optimizer=momentum", "train.epochs=1", "optimizer.clip_norm=1")
    whole = ampclas("train", tmp_path / "whole", *shared, "train.batch_size=600")
    parts = ampclas("train", tmp_path / "parts", *shared, "train.batch_size=200", "train.accumulate=3")
    assert whole.summary["steps"] == parts.summary["steps"] == 3
    torch.testing.assert_close(parts.tensors(), whole.tensors(), rtol=0, atol=EPS32)
    assert "train.channels_last has no effect" in whole.log


FLOAT16 = ["amp.dtype=float16", "amp.loss_scale.init=1024", "schedule=constant", "train.log_every=1"]


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_an_overflowing_batch_changes_nothing_that_is_saved(tmp_path, level):
    shared = custom(
        "Overflowing", "+model.batches=[3]", *FLOAT16, f"amp.level={level}", "train.ema_decay=0.9"
    )
    two, three, six = (
        ampclas("train", tmp_path / f"{n}", *shared, f"train.max_steps={n}") for n in (2, 3, 6)
    )
    assert_identical(*(run.tensors("checkpoints/last.safetensors") for run in (three, two)))
    assert (six.summary["skipped_steps"], six.summary["status"]) == (1, "completed")
    assert all(value.isfinite().all() for value in six.tensors("checkpoints/last.safetensors").values())
    assert six.summary["val"]["loss"] > 0


def test_skipped_steps_are_reported_and_the_schedule_goes_on(tmp_path):
    overrides = custom(
        "Overflowing", "+model.batches=[1,2]", *FLOAT16, "schedule=linear", "optimizer.lr=0.005"
    )
    run = ampclas("train", tmp_path, *(o for o in overrides if o != "schedule=constant"), "train.max_steps=5")
    assert "2 skipped so far for a non-finite loss or gradient; the loss scale is 256" in run.log
    assert run.tensors("checkpoints/last.safetensors")["optimizer/conv.weight/step"] == 3
    lines = run.metrics("train")
    assert [line["lr"] for line in lines] == pytest.approx([0.005, 0.004, 0.003, 0.002, 0.001])
    assert [line["loss"] is None for line in lines] == [True, True, False, False, False]


@pytest.mark.parametrize("steps", [5, 100])
def test_persistent_overflow_ends_the_run(tmp_path, steps):
    overrides = custom(
        "Overflowing", f"+model.batches={list(range(101))}", *FLOAT16, f"train.max_steps={steps}"
    )
    assert "diagnose" in refusal("train", tmp_path, *overrides, "amp.on_overflow=stop")
    assert (Output(tmp_path).summary["status"], Output(tmp_path).summary["steps"]) == (
        "failed",
        min(steps, 20),
    )


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_model_that_ends_in_a_sigmoid_learns(tmp_path, level):
    overrides = custom("with_sigmoid", "loss=bce_probability", "optimizer.lr=0.03", "train.epochs=3")
    run = ampclas("train", tmp_path, *overrides, f"amp.level={level}", "amp.dtype=float16")
    assert run.summary["val"]["top1"] > 0.85


def test_settings_without_an_effect_are_named(tmp_path):
    overrides = ["amp.level=O1", "amp.master_grad=true", "amp.dtype=bfloat16", "amp.loss_scale.init=8"]
    run = ampclas("train", tmp_path, *overrides, "amp.custom_black_list=[gelu,relu]", "train.max_steps=1")
    for key in ("amp.master_grad", "amp.loss_scale.init", "train.epochs"):
        assert f"{key} has no effect" in run.log
    assert "'gelu' matched no call" in run.log
    assert "'relu' matched" not in run.log


def test_a_run_never_overwrites_another(tmp_path):
    before = ampclas("train", tmp_path, "train.max_steps=1").summary
    assert "holds another run" in refusal("train", tmp_path, "train.max_steps=2")
    assert Output(tmp_path).summary == before


@posix_only("Windows can send Ctrl-C only to a whole console")
def test_an_interrupted_run_resumes_to_the_same_bits(tmp_path):
    overrides = [
        "amp.dtype=float16",
        "train.epochs=4",
        "train.ema_decay=0.9",
        "train.log_every=1",
        "device=cpu",
    ]
    overrides += ["data.train_transforms=[{name:random_shift,pixels:1}]", "data.mix.mixup_alpha=0.2"]
    with Process(TRAIN_SCRIPT, *overrides, f"output_dir={tmp_path / 'cut'}") as process:
        process.wait_for_text(" step 5/")
        process.send_signal(signal.SIGINT)
        assert (process.wait(), Output(tmp_path / "cut").summary["status"]) == (130, "interrupted")
    assert "resume=" in process.stderr

    resumed = ampclas("train", tmp_path / "cut", *overrides, "resume=auto")
    straight = ampclas("train", tmp_path / "straight", *overrides)
    assert_identical(*(run.tensors("checkpoints/last.safetensors") for run in (resumed, straight)))
    assert resumed.metrics("val") == straight.metrics("val")
    assert [line["step"] for line in resumed.metrics("train")] == list(range(1, 93))


def test_a_run_resumes_at_another_precision_but_not_with_another_model(tmp_path):
    first = ampclas("train", tmp_path / "first", "train.max_steps=2", "amp.dtype=float16")
    second = ampclas("train", tmp_path / "second", f"resume={first}", "train.max_steps=4", "amp.level=O0")
    assert [line["step"] for line in second.metrics("val")] == [2, 4]
    assert "model.width was 32 and is 8" in refusal(
        "train", tmp_path / "third", f"resume={first}", "model.width=8"
    )


def test_the_wheel_trains_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    site = tmp_path / "site"
    install = ["install", "--quiet", "--no-deps", "--no-index", "--target", site, *tmp_path.glob("*.whl")]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    command = [site / "bin/ampclas", "train", "train.max_steps=2", "output_dir=run"]
    environment = {**os.environ, "PYTHONPATH": str(site)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
    assert json.loads((tmp_path / "run/summary.json").read_text())["status"] == "completed"
    assert done.stderr == ""
    for name in ("trainer/configs/train.yaml", "ampclas/py.typed", "trainer/py.typed"):
        assert (site / name).is_file()
    script = "import ampclas; ampclas.train('train.max_steps=1', 'output_dir=api'); print(ampclas.__file__)"
    printed = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True
    )
    assert printed.splitlines()[-1] == str(site / "ampclas/__init__.py")


def test_a_compiled_run_is_one_graph_that_still_sees_overflow(tmp_path):
    torch.compiler.reset()
    counters.clear()
    overrides = [
        "model=custom",
        "model._target_=tests.faults.planted",
        "+model.fault=none",
        "amp.dtype=float16",
    ]
    overrides += ["amp.loss_scale.init=1e7", "train.max_steps=20", "train.activation_checkpointing=[body]"]
    eager = ampclas("train", tmp_path / "eager", *overrides)
    compiled = ampclas("train", tmp_path / "compiled", *overrides, "train.compile=true")
    assert (counters["stats"]["unique_graphs"], dict(counters["graph_break"])) == (1, {})
    assert compiled.summary["skipped_steps"] == eager.summary["skipped_steps"] > 2
    assert compiled.json("op_stats.json") == eager.json("op_stats.json")
    assert compiled.summary["val"]["loss"] == pytest.approx(eager.summary["val"]["loss"], rel=16 * 2**-10)
