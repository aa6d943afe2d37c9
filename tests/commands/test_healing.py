import json

import pytest
import torch
from torch import nn

from tests import faults
from tests.support import Output, ampclas, assert_identical, refusal
from trainer.diagnosis.comparison import _Allocations
from trainer.engine.healing import replay
from trainer.engine.healing.healer import OverflowHealer
from trainer.engine.loop import Loop
from trainer.engine.step import TrainingStep
from trainer.engine.symptoms import Symptoms
from trainer.engine.training import Training
from trainer.runs import checkpoint

TARGET, LAST = "model._target_=tests.faults.Late", "checkpoints/last.safetensors"
SHORT = ["amp.dtype=float16", "amp.loss_scale.init=1024", "train.batch_size=16", "eval.batch_size=128"]
SHORT += ["train.max_steps=16", "train.log_every=4", "optimizer.lr=0.004", "device=cpu"]


def late(fault, start, *more):
    return ["model=custom", TARGET, f"+model.fault={fault}", f"+model.start={start}", *SHORT, *more]


def places(run):
    return [(heal["module"], heal["op"]) for heal in run.summary["heals"]]


@pytest.mark.parametrize(
    ("fault", "module", "op"),
    [
        ("conv", "middle.0", "conv2d"),
        ("exp", "middle", "exp"),
        ("sum", "middle", "sum"),
        ("attention", "middle", "matmul"),
        ("epsilon", "middle", "rsqrt"),
        ("gradient", "middle", "mul"),
    ],
)
def test_a_fault_that_starts_in_mid_run_is_healed_and_no_step_is_lost(tmp_path, fault, module, op):
    run = ampclas("train", tmp_path, *late(fault, 6, "train.max_steps=32", "amp.loss_scale.init=32768"))
    assert places(run) == [(module, op)]
    assert (run.summary["skipped_steps"], run.tensors(LAST)["optimizer/head.weight/step"]) == (0, 32)
    assert run.metrics("train")[-1]["loss_scale"] >= 256
    assert run.json("op_stats.json")["conv2d"]["float16"] == 2
    assert run.log.count("Healed at step") == 1


@pytest.mark.parametrize(
    "more",
    [
        [],
        ["amp.level=O1", "optimizer=lion", "train.accumulate=2"],
        ["train.activation_checkpointing=true", "amp.master_grad=true", "model.freeze=[stem]"],
        ["loss=custom", "loss._target_=tests.own_parts.Tempered", "optimizer=lamb"],
    ],
)
def test_a_healed_run_is_the_run_that_was_cured_just_in_time(tmp_path, more):
    shared = late("conv", 6, "train.ema_decay=0.9", "schedule=constant", *more)
    healed = ampclas("train", tmp_path / "healed", *shared)
    before = 3 if "train.accumulate=2" in more else 6
    by_hand = ampclas("train", tmp_path / "by hand", *shared, f"train.max_steps={before}")
    ampclas("train", by_hand, *shared, "resume=auto", *healed.summary["heals"][0]["overrides"])
    assert by_hand.summary["heals"] == []
    assert healed.metrics("train")[-1]["loss_scale"] == 1024
    assert_identical(healed.tensors(LAST), by_hand.tensors(LAST))


@pytest.mark.parametrize("when", ["fifth", "counted", "drawn"])
def test_overflow_on_a_fifth_of_the_batches_is_healed(tmp_path, when):
    run = ampclas("train", tmp_path, *late("range", 0, f"+model.when={when}", "train.max_steps=40"))
    assert (places(run), run.summary["skipped_steps"]) == ([("middle", "mul")], 0)
    assert run.summary["heals"][0]["retaken_steps"] >= 3


def test_overflow_in_evaluation_alone_is_healed_and_every_file_says_so(tmp_path, figures):
    shared = late("range", 3, "+model.when=evaluation", "train.batch_size=480", "eval.monitor=top5")
    run = ampclas("train", tmp_path / "run", *shared, "train.max_steps=6", "optimizer.lr=1e-9")
    (heal,) = run.summary["heals"]
    assert (heal["step"], heal["overrides"]) == (6, ["amp.custom_black_list=[mul]"])
    assert all(line["loss"] is not None for line in run.metrics("val"))
    assert "custom_black_list:\n  - mul" in (run.folder / "config.yaml").read_text()
    for which in ("best", "last"):
        assert checkpoint.load(str(run), "", which).config.amp.custom_black_list == ("mul",)
    marks = [line for line in figures["curves.png"].axes[0].lines if line.get_label() == "overflow healed"]
    assert [mark.get_xdata()[0] for mark in marks] == [6]
    scored = ampclas("eval", tmp_path / "eval", f"checkpoint={run}/{LAST}", TARGET).summary
    assert scored["val"] == run.summary["last"]["raw"]


def test_a_teacher_that_overflows_is_healed_alone(tmp_path):
    taught = ampclas("train", tmp_path / "teacher", *late("conv", 0, "amp.level=O0", "train.max_steps=2"))
    distill = [f"distill.checkpoint={taught}", "distill.target=tests.faults.Late"]
    run = ampclas("train", tmp_path / "student", *SHORT, "model.width=2", *distill)
    assert run.summary["heals"][0]["overrides"] == ["amp.teacher_fp32_modules=[middle.0]"]
    assert (run.summary["skipped_steps"], "In the teacher" in run.log) == (0, True)
    wrong = refusal("train", tmp_path / "wrong", *distill, "amp.teacher_fp32_modules=[nothing]")
    assert "amp.teacher_fp32_modules: 'nothing' matches nothing" in wrong


class Killed(BaseException):
    pass


RESUMABLE = late("conv", 6, "train.checkpoint_every=8", "train.ema_decay=0.9", "resume=auto")


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    return ampclas("train", tmp_path_factory.mktemp("straight"), *RESUMABLE)


@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [
        (Loop, "_take_step", 9),
        (replay, "search", 1),
        (Training, "_step", 2),
        (OverflowHealer, "_record", 1),
        (Loop, "_take_step", 15),
    ],
)
def test_a_kill_before_during_or_after_a_heal_resumes_to_the_same_bits(
    tmp_path, monkeypatch, straight, owner, name, call
):
    calls, real = [], getattr(owner, name)

    def dying(*args, **named):
        calls.append(None)
        if len(calls) == call:
            raise Killed
        return real(*args, **named)

    monkeypatch.setattr(owner, name, dying)
    with pytest.raises(Killed):
        ampclas("train", tmp_path, *RESUMABLE)
    resumed = ampclas("train", tmp_path, *RESUMABLE)
    assert [heal["step"] for heal in straight.summary["heals"]] == [12]
    assert resumed.summary["heals"] == straight.summary["heals"]
    assert_identical(resumed.tensors(LAST), straight.tensors(LAST))


def test_the_search_needs_no_more_memory_than_a_step(tmp_path, monkeypatch):
    peaks = {}

    def watch(owner, name):
        def watched(*args, real=getattr(owner, name)):  # noqa: B008
            with _Allocations() as allocations:
                result = real(*args)
            peaks[name] = allocations.peak
            return result

        monkeypatch.setattr(owner, name, watched)

    watch(replay, "search")
    watch(TrainingStep, "__call__")
    model = ["model=custom", f"model._target_={__name__}.deep", "data.image_size=16", "train.batch_size=64"]
    assert ampclas("train", tmp_path, *SHORT, *model, "train.max_steps=5").summary["heals"]
    assert peaks["search"] < peaks["__call__"]


def deep(num_classes, in_chans):
    layers = [layer for _ in range(8) for layer in (nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), nn.ReLU())]
    head = [faults.MIDDLES["range"](), nn.Flatten(), nn.Linear(16**3, num_classes)]
    return nn.Sequential(nn.Conv2d(in_chans, 16, 1), *layers, *head)


def twice(num_classes, in_chans):
    return torch.nn.Sequential(faults.planted(num_classes, in_chans, "conv"), faults.Formula(torch.positive))


class Worsening:
    """It plants a second fault once the first is healed."""

    def on_step(self, run):
        if run.step == 8:
            run.model[1].formula = faults.MIDDLES["range"]().formula


def test_heals_add_up_until_their_limit(tmp_path):
    shared = ["model=custom", f"model._target_={__name__}.twice", *SHORT, f"callbacks=[{__name__}.Worsening]"]
    run = ampclas("train", tmp_path / "run", *shared)
    assert [heal["step"] for heal in run.summary["heals"]] == [4, 12]
    cured = ampclas("train", tmp_path / "cured", *shared, *run.summary["heals"][-1]["overrides"])
    assert (cured.summary["heals"], cured.summary["skipped_steps"]) == ([], 0)
    message = refusal("train", tmp_path / "limit", *shared, "amp.max_heals=1", "train.max_steps=40")
    assert "healed 1 time(s), which is amp.max_heals" in message
    assert "diagnose" in message.splitlines()[-1]


def test_what_fails_in_fp32_too_is_not_healed(tmp_path):
    message = refusal("train", tmp_path, *late("fp32", 2, "train.max_steps=40"))
    assert "This fails in fp32 too, first in the forward pass of log in middle" in message
    assert (Output(tmp_path).summary["steps"], Output(tmp_path).summary["heals"]) == (24, [])


def test_back_off_heals_nothing_and_changes_no_bit(tmp_path):
    shared = late("none", 0, "amp.loss_scale.init=1e8")
    healing, stopping = (
        ampclas("train", tmp_path / mode, *shared, f"amp.on_overflow={mode}") for mode in ("heal", "stop")
    )
    assert (healing.summary["heals"], healing.summary["skipped_steps"] > 6) == ([], True)
    assert_identical(healing.tensors(LAST), stopping.tensors(LAST))


def test_a_jump_in_the_loss_is_suspect_and_noise_is_not():
    symptoms, noise = Symptoms(), 0.3 * torch.randn(2000).mul(0.3).exp()
    for step, loss in enumerate(noise.tolist()):
        symptoms.note_taken(step, loss, 2000)
    assert symptoms.suspect is None
    symptoms = Symptoms(**json.loads(json.dumps(vars(symptoms))))
    for step in range(2000, 2010):
        symptoms.note_taken(step, 2.3, 2000)
    assert symptoms.suspect == 2009


def test_a_compiled_run_heals_and_resumes_to_the_same_bits(tmp_path):
    shared = ["model=custom", "model._target_=tests.models.LateOverflow", *SHORT, "train.compile=true"]
    shared += ["schedule=constant", "train.max_steps=12"]
    straight = ampclas("train", tmp_path / "straight", *shared)
    assert (len(straight.summary["heals"]), straight.summary["skipped_steps"]) == (1, 0)
    resumed = ampclas("train", tmp_path / "resumed", *shared, "train.max_steps=8")
    ampclas("train", resumed, *shared, "resume=auto")
    assert_identical(resumed.tensors(LAST), straight.tensors(LAST))
