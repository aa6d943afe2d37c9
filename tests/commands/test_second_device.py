"""The commands on a stand-in for a GPU, which raises when devices mix or the host waits in a step."""

import contextlib
import io

import pytest
import torch

import ampclas as api
from tests import second_device
from tests.support import EPS32, ampclas, assert_identical
from trainer.config.train import parse_train_config
from trainer.engine.objective import Objective
from trainer.engine.step import TrainingStep
from trainer.evaluation import scoring, tally
from trainer.evaluation.thresholds import Thresholds
from trainer.optim import MasterWeights

SHORT = ["train.max_steps=4", "train.batch_size=8", "eval.batch_size=400", "model.trial=false"]
TINY = [*SHORT, "model.width=2"]
LAST = "checkpoints/last.safetensors"
MASKS = "data.train_transforms=[flip,{name:random_erasing,p:1},cutout,grid_mask,hide_and_seek]"
MIXING = f"data.mix.mixup_alpha=0.2 data.mix.cutmix_alpha=1 {MASKS}"
FLOAT16 = "amp.dtype=float16 amp.loss_scale.init=1024"
# The dtype that bounds the difference from the CPU's run, and the settings.
RUNS = {
    "fp32": (torch.float32, "amp.level=O0 loss.class_weights=balanced train.accumulate=2 optimizer=momentum"),
    "mixed": (torch.float16, f"{FLOAT16} {MIXING} optimizer.clip_norm=1 train.ema_decay=0.9"),
    "O1": (torch.bfloat16, "amp.level=O1 amp.dtype=bfloat16 loss=bce optimizer=rmsprop"),
    "lamb": (torch.bfloat16, "amp.dtype=bfloat16 amp.master_grad=true optimizer=lamb train.ema_decay=0.9"),
}


@pytest.fixture(autouse=True)
def steps_may_not_wait(monkeypatch):
    """Nor may an evaluation's batches. The first step under a policy may: it moves state to the device."""
    take, stock_step, warm = TrainingStep.__call__, MasterWeights.step, []

    def watched(self, *args, **kwargs):
        is_warm = any(each is self for each in warm)
        warm.append(self)
        with second_device.no_waiting() if is_warm else contextlib.nullcontext():
            return take(self, *args, **kwargs)

    def deciding_on_the_host(*args, **kwargs):
        waits = second_device.state.waits
        with second_device.waiting_allowed():
            stock_step(*args, **kwargs)
        assert second_device.state.waits <= waits + 2  # for the skip, and for the clipping factors

    monkeypatch.setattr(TrainingStep, "__call__", watched)
    monkeypatch.setattr(scoring._Exchange, "_next", second_device.no_waiting()(scoring._Exchange._next))
    monkeypatch.setattr(MasterWeights, "step", deciding_on_the_host)


def on_both(command, folder, *overrides):
    return [ampclas(command, folder / name, *overrides, f"device={name}") for name in ("second", "cpu")]


def assert_same_losses(run, expected, dtype):
    ours, theirs = ([line["loss"] for line in each.lines("metrics.jsonl")] for each in (run, expected))
    # A step of the dtype, or for fp32 what a thousand operations can lose.
    assert ours == pytest.approx(theirs, rel=max(torch.finfo(dtype).eps, 1000 * EPS32))
    assert "device: second:0" in (run.folder / "config.yaml").read_text()


@pytest.mark.parametrize("name", RUNS)
@second_device.present
def test_training_gives_the_cpus_losses(tmp_path, name):
    dtype, keys = RUNS[name]
    assert_same_losses(*on_both("train", tmp_path, *TINY, *keys.split()), dtype)


@second_device.present
def test_a_multi_label_run_teaches_and_is_scored_and_predicts_as_on_the_cpu(tmp_path, colours):
    keys = ["data=list", f"data.root={colours}", "data.image_size=16", "loss=bce", "amp.level=O0", *TINY]
    keys += ["data.train_list=train_multi.txt", "data.val_list=val_multi.txt", "data.multilabel=true"]
    teacher = ampclas("train", tmp_path / "teacher", *keys)
    assert_same_losses(*on_both("train", tmp_path, *keys, f"distill.checkpoint={teacher}"), torch.float32)
    ours, theirs = on_both("eval", tmp_path / "eval", f"checkpoint={teacher}")
    assert ours.summary["val"] == pytest.approx(theirs.summary["val"], rel=1000 * EPS32)
    ours, theirs = on_both("infer", tmp_path / "infer", f"checkpoint={teacher}", f"input={colours}/val")
    for line, expected in zip(
        ours.lines("predictions.jsonl"), theirs.lines("predictions.jsonl"), strict=True
    ):
        assert line == expected | {"scores": pytest.approx(expected["scores"], rel=1000 * EPS32)}
    ours, theirs = (api.load(teacher.folder, device) for device in ("second", "cpu"))
    assert next(ours.module.parameters()).device == second_device.device()
    torch.testing.assert_close(ours.scores(colours / "val"), theirs.scores(colours / "val"))
    torch.testing.assert_close(ours.embed(colours / "val"), theirs.embed(colours / "val"))


@second_device.present
def test_a_healed_run_resumes_to_the_same_bits_and_is_diagnosed(tmp_path):
    keys = [*SHORT, "model=custom", "model._target_=tests.faults.planted", "+model.fault=conv"]
    keys += [*FLOAT16.split(), "train.log_every=4", "schedule=constant"]
    whole = ampclas("train", tmp_path / "whole", *keys, "train.max_steps=6")
    (heal,) = whole.summary["heals"]
    assert (heal["module"], heal["op"], whole.summary["skipped_steps"]) == ("middle.0", "conv2d", 0)
    halves = ampclas("train", tmp_path / "halves", *keys)
    ampclas("train", halves.folder, *keys, "train.max_steps=6", "resume=auto")
    assert_identical(halves.tensors(), whole.tensors())
    found = ampclas("diagnose", tmp_path / "diagnosis", *keys, "diagnose.timed_steps=0", "diagnose.batches=1")
    assert found.json("diagnosis.json")["overrides"] == heal["overrides"]


@pytest.mark.parametrize("has_float64", [True, False])
@pytest.mark.parametrize("multilabel", [False, True])
@second_device.present
def test_the_device_tallies_to_the_hosts_scores(monkeypatch, multilabel, has_float64):
    monkeypatch.setattr(tally, "_RANKED_AT_ONCE", 500)
    outputs = torch.randn(200, 7).round()  # Many tie.
    outputs[3, 2], outputs[9] = torch.inf, torch.nan
    labels = (torch.rand(200, 7) < 0.3).float() if multilabel else torch.randint(6, (200,))
    values = {"data": {"name": "list", "root": ".", "multilabel": multilabel}, "loss": {"name": "auto"}}
    values |= {"model": {"source": "small_cnn"}, "eval": {"metrics": ["auc", "f1"]}}
    values |= {"optimizer": {"name": "adamw", "lr": 1}, "schedule": {"name": "constant"}}
    chosen = Thresholds([{"name": str(each), "threshold": 0.3} for each in range(7)], None, None)

    def scores_on(device):
        counter = tally.Tally(parse_train_config(values), None, device, 200, io.BytesIO(), chosen)
        for block in zip(outputs.to(device).split(64), labels.to(device).split(64), strict=True):
            counter.add(*block)
        scores = counter.scores()
        return repr((scores.metrics, scores.at_thresholds)), (scores.state_dict(), scores.influences)

    limit = contextlib.nullcontext() if has_float64 else second_device.without_float64()
    with limit, second_device.recorded() as calls:
        text, arrays = scores_on(second_device.device())
    assert any("sort" in str(op) for op, _, _ in calls) == has_float64
    expected_text, expected = scores_on(torch.device("cpu"))
    assert text == expected_text
    torch.testing.assert_close(arrays, expected, rtol=0, atol=0, equal_nan=True)


@second_device.present
def test_it_refuses_what_a_gpu_refuses():
    there, here = torch.arange(4.0, device="second"), torch.arange(4.0)
    assert (there * here[2] + there[here.long()]).tolist() == [0, 3, 6, 9]
    for mix in (torch.add, torch.dot, lambda a, b: torch.cat([a, b]), lambda a, b: b[0].add_(a[0])):
        with pytest.raises(RuntimeError, match="same device"):
            mix(there, here)
    with pytest.raises(RuntimeError, match="same device"):
        here[there.long()]
    with pytest.raises(TypeError, match="convert second:0 device type tensor to numpy"):
        there.numpy()
    with second_device.without_float64(), pytest.raises(TypeError, match="no float64"):
        there.double()
    waiting = [there[0].item, there[0].__bool__, there.cpu, there.tolist, there.nonzero, there.unique]
    waiting += [there.long().bincount, lambda: there[there > 1], lambda: there[[0, 1]]]
    waiting += [lambda: here.to("second"), lambda: torch.tensor(1.0, device="second")]
    for wait in waiting:
        wait()
        with second_device.no_waiting(), pytest.raises(second_device.HostWaitsError):
            wait()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda loss: loss if loss > 0 else -loss, "host waits"),
        (lambda loss: loss + torch.zeros(1), "same device"),
    ],
)
@second_device.present
def test_a_planted_fault_ends_a_run(tmp_path, monkeypatch, fault, message):
    compute = Objective.__call__
    monkeypatch.setattr(Objective, "__call__", lambda *args: fault(compute(*args)))
    with pytest.raises((RuntimeError, AssertionError), match=message):
        ampclas("train", tmp_path, *TINY)
