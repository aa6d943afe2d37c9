"""A run that replays its steps learns what an eager one does. Without a GPU, `tests.replaying` stands in."""

import random

import pytest
import torch
from torch import nn

from tests import faults, replaying
from tests.conftest import HAS_GPU, HAS_TRITON
from tests.hungry import hungry
from tests.support import ampclas, assert_identical, refusal
from trainer.engine import graphs
from trainer.optim.base import MultiPrecisionOptimizer

LAST = "checkpoints/last.safetensors"
GRAPHS = "train.cuda_graphs=true"
SMALL = [
    "model.width=2",
    "train.batch_size=8",
    "eval.batch_size=400",
    "train.log_every=5",
    "train.autotune=false",
]
# The loss scale grows until a step overflows, so steps are skipped all along.
SKIPPING = ["amp.dtype=float16", "amp.loss_scale.init=16384", "amp.loss_scale.growth_interval=2"]
SKIPPING += ["amp.loss_scale.backoff_after=1", "amp.on_overflow=stop"]
EVERYTHING = [
    *SMALL,
    *SKIPPING,
    "train.ema_decay=0.9",
    "optimizer.clip_norm=1",
    "optimizer.head_lr_multiplier=3",
]
ON_A_GPU = pytest.param("gpu", marks=pytest.mark.gpu)


@pytest.fixture
def device(request, monkeypatch):
    kind = getattr(request, "param", "portable")
    if kind == "gpu":
        monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
        return "device=cuda"
    replaying.install(monkeypatch, kind)
    return "device=cpu"


def replayed(run):
    return run.summary["cuda_graphs"]["replayed_steps"]


def assert_alike(folder, *keys):
    """Returns the run with graphs."""
    eager, run = ampclas("train", folder / "eager", *keys), ampclas("train", folder / "graphs", *keys, GRAPHS)
    assert_identical(run.tensors(LAST), eager.tensors(LAST))
    for key in ("loss", "lr", "loss_scale", "skipped_steps", "grad_norm"):
        assert [line[key] for line in run.metrics("train")] == [line[key] for line in eager.metrics("train")]
    return run


@pytest.mark.parametrize(
    "device", ["portable", *["triton"] * (HAS_TRITON and not HAS_GPU), ON_A_GPU], indirect=True
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
def test_the_scaler_the_skip_the_rate_and_the_ema_follow_in_replays(tmp_path, device):
    few_tensors = "model.freeze=[conv*,norm2,norm3]"  # Triton's interpreter is slow.
    run = assert_alike(tmp_path, device, *EVERYTHING, few_tensors, "model.dropout=0.3", "train.max_steps=20")
    skipped = [line["skipped_steps"] for line in run.metrics("train")]
    assert (replayed(run), skipped[-1] > skipped[-3]) == (16, True)


@pytest.mark.parametrize("device", ["portable", ON_A_GPU], indirect=True)
@pytest.mark.parametrize(
    "keys",
    [
        ["train.accumulate=2", "loss.class_weights={3:9}", "optimizer=momentum", "amp.master_grad=true"],
        ["data.mix.mixup_alpha=0.5", "data.mix.p=0.5", "amp.level=O1", "optimizer=rmsprop"],
        ["data.multi_scale=[8,12]", "loss=bce", "train.activation_checkpointing=[conv2]"],
        ["train.batch_size=400", "amp.level=O0", "train.ema_decay=0.9"],  # Evaluations and short batches
    ],
    ids=lambda keys: keys[0],
)
def test_each_shape_of_step_has_a_graph_of_its_own(tmp_path, device, keys):
    assert (
        replayed(assert_alike(tmp_path, device, *SMALL, "model.dropout=0", *keys, "train.max_steps=24")) > 12
    )


def test_a_teacher_and_multiple_labels_are_replayed(tmp_path, device, colours):
    keys = [device, *SMALL, "data=list", f"data.root={colours}", "data.multilabel=true", "data.image_size=8"]
    keys += [f"data.{split}_list={colours}/{split}_multi.txt" for split in ("train", "val")]
    teacher = ampclas("train", tmp_path / "teacher", *keys, "train.epochs=1")
    assert replayed(assert_alike(tmp_path, *keys, f"distill.checkpoint={teacher}", "train.epochs=3")) == 5


@pytest.mark.parametrize("device", ["portable", ON_A_GPU], indirect=True)
def test_a_resumed_run_keeps_its_bits_though_it_warms_up_again(tmp_path, device):
    keys = [device, GRAPHS, *EVERYTHING, "schedule=constant", "train.accumulate=2", "model.dropout=0.3"]
    straight = ampclas("train", tmp_path / "straight", *keys, "train.max_steps=14")
    resumed = ampclas("train", tmp_path / "resumed", *keys, "train.max_steps=7")
    ampclas("train", resumed, *keys, "train.max_steps=14", "resume=auto")
    assert (replayed(straight), replayed(resumed)) == (10, 3)
    assert_identical(resumed.tensors(LAST), straight.tensors(LAST))


def test_a_heal_captures_anew(tmp_path, device):
    model = ["model=custom", f"model._target_={faults.__name__}.planted", "+model.fault=range"]
    keys = [*SMALL[1:], "amp.dtype=float16", "amp.loss_scale.init=8", "train.max_steps=20"]
    run = assert_alike(tmp_path, device, *model, *keys)
    assert (len(run.summary["heals"]), run.summary["skipped_steps"], replayed(run) > 10) == (1, 0, True)


class Meddler:
    def __init__(self, how):
        self.how = how

    @torch.no_grad()
    def on_step(self, run):
        if run.step != 7:
            return
        model = run.model
        if self.how == "freeze":
            model.conv1.requires_grad_(False)
        elif self.how == "dropout":
            next(each for each in model.modules() if isinstance(each, nn.Dropout)).p = 0.7
        elif self.how == "weights":
            model.head.weight.mul_(0.5)
        else:
            run.optimizer.param_groups[0]["weight_decay"] = 9.0


@pytest.mark.parametrize("how", ["freeze", "dropout", "weights", "decay"])
def test_what_a_callback_changes_reaches_the_replays(tmp_path, device, how):
    meddler = f"callbacks=[{{_target_:{__name__}.Meddler,how:{how}}}]"
    assert (
        replayed(assert_alike(tmp_path, device, *SMALL, "model.dropout=0.1", meddler, "train.max_steps=16"))
        > 6
    )


class Deciding(nn.Module):
    """It decides something on the host in each step."""

    def __init__(self, num_classes, in_chans, by):
        super().__init__()
        self.by, self.head, self.calls, self.mean = by, nn.Linear(64, num_classes), 0, torch.zeros(())

    def forward(self, x):
        x = x.flatten(1)
        if self.training and self.by == "value":
            x = x * float(x.abs().mean())
        elif self.training and self.by == "chance":
            x = x * random.random()
        elif self.training and self.by == "count":
            self.calls += 1
            x = x / self.calls
        elif self.training:
            self.mean = self.mean.to(x.device) * 0.9 + x.mean()
            x = x - self.mean
        return self.head(x)


@pytest.mark.parametrize("device", ["portable", ON_A_GPU], indirect=True)
@pytest.mark.parametrize(
    ("by", "reason"),
    [("value", "host waits"), ("chance", "random numbers"), ("count", "every step"), ("state", "every step")],
)
def test_a_model_that_decides_on_the_host_stays_eager_and_is_told_why(tmp_path, device, by, reason):
    model = ["model=custom", f"model._target_={__name__}.Deciding", f"+model.by={by}"]
    run = assert_alike(tmp_path, device, *model, *SMALL[1:], "train.max_steps=14")
    assert (replayed(run), run.log.count(reason)) == (0, 1)


def test_graphs_are_given_up_before_the_batch_is_divided(tmp_path, device, monkeypatch):
    monkeypatch.setattr(replaying.Graph, "__enter__", lambda graph: torch.empty(2**50))
    run = assert_alike(
        tmp_path, *hungry(room=99)[:2], "+model.room=99", device, *SMALL[1:], "train.max_steps=6"
    )
    assert (run.summary["micro_batch"], run.log.count("goes on without CUDA graphs")) == (8, 1)


def test_the_stand_in_notices_a_rate_that_is_captured(tmp_path, device, monkeypatch):
    settings_on, first = MultiPrecisionOptimizer.settings_on, {}

    def frozen_in_replays(graphs, graph, inputs, replay=graphs.StepGraphs._replay):
        with monkeypatch.context() as patch:
            patch.setattr(
                MultiPrecisionOptimizer, "settings_on", lambda *a: first.setdefault(0, settings_on(*a))
            )
            return replay(graphs, graph, inputs)

    monkeypatch.setattr(graphs.StepGraphs, "_replay", frozen_in_replays)
    with pytest.raises(AssertionError, match="not equal"):
        assert_alike(tmp_path, device, *SMALL, "train.max_steps=8")


def test_a_capture_that_fails_names_the_key(tmp_path, device, monkeypatch):
    monkeypatch.setattr(
        replaying._Waits, "__torch_dispatch__", lambda _, f, t, a=(), k=None: f(*a, **(k or {}))
    )
    model = ["model=custom", f"model._target_={__name__}.Deciding", "+model.by=value"]
    assert "train.cuda_graphs: the step cannot be captured" in refusal(
        "train", tmp_path, device, *model, GRAPHS
    )


@pytest.mark.parametrize(
    ("more", "reason"), [("device=cpu", "NVIDIA GPU"), ("optimizer=lamb", "only optimizer=")]
)
def test_a_run_that_cannot_replay_says_why(tmp_path, monkeypatch, more, reason):
    if more != "device=cpu":
        monkeypatch.setattr(graphs.cuda_graphs, "are_supported", lambda device: True)
    run = ampclas("train", tmp_path, *SMALL, GRAPHS, more, "train.max_steps=1")
    assert ("train.cuda_graphs" in run.summary["no_effect"], reason in run.log) == (True, True)
