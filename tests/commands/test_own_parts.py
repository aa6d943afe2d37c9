import json
import pickle
import sys

import pytest
import timm.optim
import torch
import torch.nn.functional as F
import yaml
from PIL import Image, ImageOps

from tests import own_parts, processes
from tests.support import ampclas, as_the_shell_reads, assert_identical, refusal
from trainer.config.data import CustomData
from trainer.config.transforms import CustomTransform
from trainer.data.transforms.pipeline import Pipeline, Preprocessing

LAST = "checkpoints/last.safetensors"
TINY = ["model.width=2", "train.max_steps=3", "train.log_every=1", "device=cpu"]


def own(group, name, **args):
    target = name if "." in name else f"tests.own_parts.{name}"
    given = [f"{group}.args.{key}={value}" for key, value in args.items()]
    return [f"{group}=custom", f"{group}._target_={target}", *given]


def step_of(name, key="train_transforms", args="{}"):
    target = name if "." in name else f"tests.own_parts.{name}"
    return f"data.{key}=[{{name:custom,_target_:{target},args:{args}}}]"


def callback(name="Recorder", args="{}"):
    return f"callbacks=[{{_target_:tests.own_parts.{name},args:{args}}}]"


NOISE = [*own("data", "Noise"), "data.image_size=8", "train.batch_size=8"]
EVERYTHING = [
    *(*TINY, *NOISE, *own("loss", "Tempered"), *own("optimizer", "Langevin", momentum=0.9)),
    *(*own("schedule", "torch.optim.lr_scheduler.ExponentialLR", gamma=0.9), callback()),
    *(
        step_of("inverted", args="{p:0.5}"),
        "amp.dtype=float16",
        "amp.loss_scale.init=256",
        "train.ema_decay=0.5",
    ),
]


def test_torchs_loss_optimizer_and_data_set_give_the_built_in_run(tmp_path, colours, on_colours):
    shared = [*on_colours[2:], "amp.level=O0", "train.epochs=2", "data.train_transforms=[flip]", "device=cpu"]
    ours = ampclas("train", tmp_path / "ours", *on_colours[:2], *shared, "optimizer=sgd")
    theirs = [*own("data", "folder", root=colours), *own("loss", "torch.nn.CrossEntropyLoss")]
    theirs += [*own("optimizer", "torch.optim.SGD", momentum=0.9), "optimizer.lr=0.05"]
    run = ampclas("train", tmp_path / "theirs", *theirs, *shared, "optimizer.weight_decay=1e-4")
    torch.testing.assert_close(run.tensors(), ours.tensors())
    assert run.summary["val"] == pytest.approx(ours.summary["val"])
    assert run.summary["classes"] == ours.summary["classes"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return ampclas("train", tmp_path_factory.mktemp("own") / "run", *EVERYTHING, "train.max_steps=7")


def test_own_parts_resume_to_the_same_bits_with_or_without_workers(run, tmp_path):
    ampclas("train", tmp_path, *EVERYTHING, "train.max_steps=4")
    resumed = ampclas("train", tmp_path, *EVERYTHING, "train.max_steps=7", "resume=auto", "data.workers=1")
    assert_identical(resumed.tensors(LAST), run.tensors(LAST))
    assert resumed.lines("calls0.jsonl")[-1]["lines"] == 7
    saved = run.tensors(LAST)
    assert saved["loss/inner.temperature"] != 1
    assert saved["loss/inner.mean"].any()
    assert saved["optimizer/loss.offsets/momentum_buffer"].any()


def test_a_run_resumes_only_under_its_own_optimizer(run, tmp_path):
    other = [*EVERYTHING, "optimizer._target_=torch.optim.RMSprop", f"resume={run}"]
    assert "optimizer was tests.own_parts.Langevin and is" in refusal("train", tmp_path, *other)


@pytest.fixture
def unimportable(monkeypatch):
    monkeypatch.setitem(sys.modules, "tests.own_parts", None)
    monkeypatch.delattr("tests.own_parts")


def test_infer_and_export_need_no_training_target(run, tmp_path, colours, unimportable):
    scored = ampclas("infer", tmp_path, f"checkpoint={run}", f"input={colours}/val/red")
    assert sum(scored.lines("predictions.jsonl")[0]["scores"]) == pytest.approx(1)
    assert ampclas("export", tmp_path, f"checkpoint={run}", "format=pt2").json("model.json")["classes"]


@pytest.mark.parametrize("command", ["eval", "diagnose"])
def test_a_checkpoints_targets_run_only_once_they_are_named(run, tmp_path, monkeypatch, command):
    given = [f"checkpoint={run}", *["diagnose.timed_steps=1"] * (command == "diagnose")]
    with monkeypatch.context() as patch:
        patch.setattr(own_parts.Noise, "__init__", lambda *_, **__: pytest.fail("it was called"))
        message = refusal(command, tmp_path, *given)
    assert "may not choose what code runs" in message
    done = ampclas(command, tmp_path, *given, *as_the_shell_reads(message.rpartition("add ")[2]))
    if command == "diagnose":
        assert len(done.json("diagnosis.json")["comparison"]) >= 4
        return
    assert "loss" not in done.summary["val"]
    named = ["data._target_=tests.own_parts.Noise", "loss._target_=tests.own_parts.Tempered"]
    assert ampclas("eval", tmp_path, *given, *named).summary["val"] == run.summary["val"]


def test_an_evaluation_transform_is_needed_to_infer_and_must_be_named(tmp_path, colours, on_colours):
    cached = [*on_colours, *TINY, f"data.cache={tmp_path / 'cache'}"]
    run = ampclas("train", tmp_path / "run", *cached, step_of("inverted", "eval_transforms"))
    plain = ampclas("train", tmp_path / "plain", *cached, "data.eval_transforms=[]")
    given = [f"checkpoint={run}", f"input={colours}/val/red/0.png"]
    assert "targets=[tests.own_parts.inverted]" in refusal("infer", tmp_path, *given)
    scored = ampclas("infer", tmp_path, *given, "targets=[tests.own_parts.inverted]").lines(
        "predictions.jsonl"
    )
    ImageOps.invert(Image.open(colours / "val/red/0.png")).save(tmp_path / "negative.png")
    expected = ampclas("infer", tmp_path, f"checkpoint={plain}", f"input={tmp_path / 'negative.png'}")
    assert scored[0]["scores"] == expected.lines("predictions.jsonl")[0]["scores"]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], "softmax"),
        (["loss.args.activation=sigmoid"], "sigmoid"),
        (["loss.args.activation=sigmoid", "loss.activation=softmax"], "softmax"),
        (["data.multilabel=true", "data.args.label=[0,1]"], "sigmoid"),
    ],
)
def test_a_loss_says_its_activation_or_else_the_data_does(tmp_path, colours, overrides, expected):
    run = ampclas("train", tmp_path / "run", *TINY, *NOISE, *own("loss", "Tempered"), *overrides)
    assert yaml.safe_load((run.folder / "config.yaml").read_text())["loss"]["activation"] == expected
    scored = ampclas("infer", tmp_path, f"checkpoint={run}", f"input={colours}/val/red/0.png", "threshold=0")
    assert (sum(scored.lines("predictions.jsonl")[0]["scores"]) == pytest.approx(1)) == (
        expected == "softmax"
    )


def test_a_loss_computes_in_fp32_at_o2_and_may_be_a_term(tmp_path):
    terms = "loss.terms=[{_target_:tests.own_parts.Tempered,weight:2},{name:bce,weight_by_rarity:true}]"
    run = ampclas(
        "train", tmp_path, *TINY, "loss=sum", terms, "optimizer.lr_multipliers=[[loss.*.offsets,0]]"
    )
    assert run.json("op_stats.json")["mul"] == {"float16": 0, "bfloat16": 0, "float32": 1, "other": 0}
    saved, best = run.tensors(LAST), run.summary["val"]
    assert saved["loss/terms.0.inner.temperature"] != 1
    named = "targets=[tests.own_parts.Tempered]"
    assert ampclas("eval", tmp_path / "eval", f"checkpoint={run}", named).summary["val"] == best


def test_a_skipped_step_leaves_the_losss_parameters_and_buffers(tmp_path):
    shared = [*TINY, *own("loss", "overflowing_loss", step=3), "schedule=constant"]
    two, three = (ampclas("train", tmp_path / str(n), *shared, f"train.max_steps={n}") for n in (2, 3))
    assert three.summary["skipped_steps"] == 1
    assert_identical(three.tensors(LAST), two.tensors(LAST))


def rates(run):
    return [line["lr"] for line in run.metrics("train")]


def test_a_schedule_may_be_a_function_or_a_scheduler_and_follows_the_warm_up(tmp_path):
    shared = [*TINY, "train.max_steps=6", "optimizer.lr=0.08"]
    halved = ampclas("train", tmp_path / "a", *shared, *own("schedule", "halving"), "schedule.warmup_steps=2")
    assert rates(halved) == [0, 0.04, 0.08, 0.04, 0.02, 0.01]
    cosine = rates(ampclas("train", tmp_path / "b", *shared))
    of_torch = own("schedule", "torch.optim.lr_scheduler.CosineAnnealingLR", T_max=6)
    of_timm = own("schedule", "timm.scheduler.CosineLRScheduler", t_initial=6, t_in_epochs=False)
    for name, overrides in (("c", of_torch), ("d", of_timm)):
        assert rates(ampclas("train", tmp_path / name, *shared, *overrides)) == pytest.approx(cosine)


def test_a_factorys_own_rates_follow_the_schedule(tmp_path):
    runs = [
        ampclas(
            "train", tmp_path / str(lr), *TINY, *own("optimizer", "regrouped"), f"optimizer.lr={lr}"
        ).tensors()
        for lr in (0.1, 0.2)
    ]
    assert_identical(runs[0]["conv1.weight"], runs[1]["conv1.weight"])
    assert not torch.equal(runs[0]["head.weight"], runs[1]["head.weight"])


@pytest.mark.parametrize("preset", ["lamb", "lion", "muon"])
def test_a_preset_is_timms_optimizer_and_learns(tmp_path, preset, monkeypatch):
    kind, calls = timm.optim.get_optimizer_class(preset, bind_defaults=False), []
    step = kind.step
    monkeypatch.setattr(kind, "step", lambda self: calls.append(1) or step(self))
    run = ampclas("train", tmp_path, f"optimizer={preset}", "model.width=8", "train.epochs=3", "device=cpu")
    losses = [line["loss"] for line in run.metrics("val")]
    assert len(calls) == run.summary["steps"]
    assert losses[-1] < 0.9 * float(F.cross_entropy(torch.zeros(10), torch.tensor(0)))


def test_a_callback_gets_the_runs_records_and_changes_no_result(tmp_path):
    shared = [*TINY, "train.ema_decay=0.5"]
    run, plain = (
        ampclas("train", tmp_path / "a", *shared, callback()),
        ampclas("train", tmp_path / "b", *shared),
    )
    first, *calls, last = run.lines("calls0.jsonl")
    assert (first["hook"], first["step"], last["record"]) == ("on_start", 0, run.summary)
    assert [call["record"] for call in calls] == run.lines("metrics.jsonl")
    assert_identical(run.tensors(), plain.tensors())


def test_a_callback_can_stop_the_run(tmp_path):
    run = ampclas("train", tmp_path, *TINY, "train.max_steps=9", callback(args="{stop_at:2}"))
    assert (run.summary["status"], run.summary["steps"], run.summary["stopped_early"]) == (
        "completed",
        2,
        True,
    )
    assert run.summary["best"]["step"] == 2


@pytest.mark.parametrize(("hook", "saved"), [("on_log", 1), ("on_evaluation", 3), ("on_end", 3)])
def test_a_callback_that_fails_costs_no_step(tmp_path, hook, saved):
    message = refusal("train", tmp_path / "cut", *TINY, callback(args=f"{{fails_in:{hook}}}"))
    assert f"callbacks[0]._target_: tests.own_parts.Recorder raised ConnectionError in {hook}" in message
    resumed = ampclas("train", tmp_path / "cut", *TINY, "resume=auto")
    assert f"Resuming after step {saved} " in resumed.log
    assert_identical(resumed.tensors(), ampclas("train", tmp_path / "straight", *TINY).tensors())


PLACES = {
    **{
        f"{group}._target_": lambda name, group=group: own(group, name)
        for group in "loss optimizer schedule data model".split()
    },
    "data.train_transforms[0]._target_": lambda name: [step_of(name)],
    "callbacks[0]._target_": lambda name: [callback(name)],
}


@pytest.mark.parametrize("key", PLACES)
@pytest.mark.parametrize(
    ("name", "expected"),
    [("absent", "cannot import"), ("raises", 'return {}["planted"]'), ("nothing", "returned NoneType, not")],
)
def test_a_target_that_is_missing_raises_or_gives_nothing_is_named_by_its_key(tmp_path, key, name, expected):
    message = refusal("train", tmp_path / "run", *TINY[1:], *PLACES[key](name))
    assert message.startswith(f"Error: {key}: ")
    assert expected in message
    assert "/trainer/" not in message
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (own("loss", "failing_loss", how="unreduced"), "returned Tensor of shape [64], not the batch's mean"),
        (own("loss", "failing_loss", how="float"), "returned float, not"),
        (own("loss", "failing_loss", how="detached"), "without a gradient"),
        (own("loss", "failing_loss", how="other"), "own_parts.py"),
        (own("loss", "Tempered", activation="tanh"), "has the activation 'tanh'"),
        (own("loss", "Tempered", gama=2), "unexpected keyword argument 'gama'"),
        ([*own("loss", "Tempered"), "loss.gamma=2"], "write loss.args.gamma=VALUE"),
        (own("optimizer", "head_only"), "must optimize the 17 parameters"),
        (own("optimizer", "torch.optim.LBFGS"), "several times in a step"),
        ([*own("optimizer", "torch.optim.Rprop"), "optimizer.weight_decay=0.1"], "has no weight decay"),
        (["optimizer=timm", "optimizer.algorithm=adahessian"], "second derivatives"),
        (["optimizer=timm", "optimizer.algorithm=adoptt"], "Did you mean 'adopt"),
        (["optimizer=lion", "optimizer.args.eps=1e-6"], "timm does not pass it to lion"),
        (own("schedule", "negative"), "gave -1 for step 2"),
        ([*NOISE, "data.args.label=2"], "gave the label 2 in item 0 of split=train"),
        ([*NOISE, "data.args.label=0.5"], "gave the label 0.5"),
        ([*NOISE, "data.args.label=[0,1]"], "set data.multilabel=true"),
        ([*NOISE, "data.args.fails_at=5", "data.workers=1"], "raised KeyError for item 5 of split=train"),
        ([*NOISE, "data.args.fails_at=5", "data.args.fails_in=val"], "Step 3 is saved"),
        (own("data", "other_classes"), "class 0 is 'light', not 'dark'"),
        (own("data", "tensors"), "returned Tensor of shape [3, 8, 8], not a PIL image"),
        ([step_of("torchvision.transforms.ToTensor"), "data.workers=1"], "not a PIL image"),
        ([callback("Misspelt")], "Did you mean 'on_evaluation'"),
        ([callback("Short")], "must take (run, record) in on_log"),
    ],
)
def test_a_part_that_misbehaves_is_told_how(tmp_path, overrides, expected):
    message = refusal("train", tmp_path, *TINY, *overrides)
    assert expected in message
    assert "/trainer/" not in message


def test_a_module_that_fails_to_import_shows_its_own_line(tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/__init__.py").touch()
    (tmp_path / "mine/parts.py").write_text("import no_such_library\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    message = refusal("train", tmp_path / "run", *own("loss", "mine.parts.loss"))
    assert "No module named 'no_such_library'" in message
    assert 'parts.py", line 1' in message


def test_a_transform_may_change_the_size_and_the_mode():
    steps = [
        CustomTransform(_target_=f"torchvision.transforms.{name}", args=args)
        for name, args in (("Pad", {"padding": 3}), ("Grayscale", {}))
    ]
    pipeline = Pipeline(steps, Preprocessing(3, (8, 8), (0.5,) * 3, (0.5,) * 3))
    result = pipeline.transform(Image.new("RGB", (8, 8), "red"))
    assert (result.size, result.mode, result.getpixel((4, 4)), result.getpixel((0, 0))) == (
        (8, 8),
        "RGB",
        (76,) * 3,
        (0,) * 3,
    )


def test_parts_that_do_not_pickle_reach_a_spawned_worker():
    images = CustomData(_target_="tests.own_parts.Noise").build().train
    pipeline = Pipeline(
        [CustomTransform(_target_="tests.own_parts.inverted")], Preprocessing(3, (8, 8), (0.5,), (0.5,))
    )
    theirs, their_images = pickle.loads(pickle.dumps((pipeline, images)))
    assert_identical(theirs(their_images, [0, 1], [5, 6])[0], pipeline(images, [0, 1], [5, 6])[0])


def test_a_sweep_runs_over_a_targets_arguments(tmp_path):
    swept = [*TINY, *own("loss", "failing_loss"), "loss._target_=examples.focal_loss.FocalLoss"]
    processes.output_of(processes.TRAIN_SCRIPT, "-m", *swept, "loss.args.gamma=0,2", f"output_dir={tmp_path}")
    losses = [json.loads((tmp_path / f"{job}/summary.json").read_text())["val"]["loss"] for job in (0, 1)]
    assert losses[1] < 0.9 * losses[0]
