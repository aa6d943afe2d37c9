"""The loop as it runs with Triton. Meta tensors stand in: they are not on the host, and cannot be read.

test_second_device.py has the runs with real numbers, which take the portable kernels.
"""

import contextlib
import itertools
import traceback
import types

import pytest
import torch
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
from torch.utils._python_dispatch import TorchDispatchMode

from tests.conftest import AlwaysTrusted
from tests.support import ROOT, ampclas, assert_identical
from trainer.config.train import parse_train_config
from trainer.data.loading import prefetch
from trainer.data.loading.batches import Batch
from trainer.engine.callbacks.hook import Hook
from trainer.engine.rank import make_loop
from trainer.engine.training import Training
from trainer.kernels import first_use
from trainer.runtime import device as hardware
from trainer.runtime.interrupts import StopRequest

aten = torch.ops.aten
META = torch.device("meta")
EVERYTHING = [
    *("amp.dtype=float16", "optimizer.clip_norm=1", "train.ema_decay=0.9", "train.accumulate=2"),
    *("data.mix.mixup_alpha=0.2", "data.mix.cutmix_alpha=1", "train.batch_size=4", "train.log_every=4"),
    "data.train_transforms=[flip,{name:random_erasing,p:1},cutout,grid_mask,hide_and_seek]",
]


def needs_values(func, args):
    if func in (aten.index.Tensor, aten.index_put_.default):
        return any(index is not None and index.dtype is torch.bool for index in args[1])
    return {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)


class Waits(TorchDispatchMode):
    """Lists each line that would make the host wait for the device, and answers it with ones."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def note(self):
        ours = [frame for frame in traceback.extract_stack() if "/trainer/" in frame.filename]
        self.ops.append(ours[-1].line)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (aten._to_copy.default, aten.copy_.default):
            source = args[func is aten.copy_.default]
            target = args[0].device if func is aten.copy_.default else kwargs.get("device") or source.device
            queued = kwargs.get("non_blocking") or args[2:] == (True,)
            if source.is_meta and target != META:
                self.note()
                return torch.ones(source.shape, dtype=kwargs.get("dtype") or source.dtype)
            if target == META and not source.is_meta and not queued:
                self.note()
        elif needs_values(func, args) and args[0].is_meta:
            self.note()
            return func(torch.ones_like(args[0], device="cpu"), *args[1:], **kwargs)
        elif func is aten.lift_fresh.default and args[0].is_meta:  # torch.tensor(..., device=device)
            self.note()
        return func(*args, **kwargs)


class EnoughError(Exception):
    pass


class StepCounter(Hook):
    def __init__(self, count, steps):
        self.count, self.steps, self.counts = count, steps, []

    def on_step(self):
        self.counts.append(self.count())
        if len(self.counts) == self.steps:
            raise EnoughError


def training_on(device, *overrides):
    with initialize_config_dir(str(ROOT / "configs"), version_base="1.3"):
        return Training(parse_train_config(OmegaConf.to_container(compose("train", overrides))), device)


@pytest.mark.parametrize("more", ["loss=bce", "amp.master_grad=true", "amp.level=O1"])
def test_the_host_never_waits_between_log_lines(tmp_path, monkeypatch, more):
    """Nothing is read, so the same ops run whether or not a step is skipped."""
    triton = pytest.importorskip("triton", reason="Triton has no build here")
    launched = []
    for kind in (
        triton.runtime.JITFunction,
        pytest.importorskip("triton.runtime.interpreter").InterpretedFunction,
    ):
        monkeypatch.setattr(kind, "run", lambda kernel, *_, **__: launched.append(kernel.fn.__name__))
    monkeypatch.setattr(first_use, "verdicts", AlwaysTrusted())
    monkeypatch.setattr(hardware, "kernel_backend", lambda device: "triton")
    monkeypatch.setattr(hardware, "upload", lambda tensor, device: tensor.to(device, non_blocking=True))
    monkeypatch.setattr(hardware, "seed", lambda value, device: torch.default_generator.manual_seed(value))
    with Waits() as waits, pytest.raises(EnoughError):
        report = StepCounter(lambda: len(waits.ops), steps=9)
        make_loop(training_on(META, *EVERYTHING, more), [report], StopRequest()).run()
    waited = [after > before for before, after in itertools.pairwise(report.counts)]
    assert [step for step, did in enumerate(waited, 1) if did] == [1, 4, 8], set(
        waits.ops[report.counts[4] : report.counts[6]]
    )
    assert {"norm_kernel", "update_kernel"} <= set(launched)


@pytest.mark.gpu
@pytest.mark.parametrize("scale", [1, 1e30])
def test_cuda_agrees_that_it_never_waits(monkeypatch, scale):
    monkeypatch.setattr(first_use, "verdicts", {})  # Earlier tests must not spare this run its checks.
    training = training_on(
        hardware.resolve("cuda"), *EVERYTHING, "train.log_every=99", f"amp.loss_scale.init={scale}"
    )
    # The kernels' first-use checks read their results, so the watch starts after a few steps.
    report = StepCounter(lambda: torch.cuda.set_sync_debug_mode(2 * (len(report.counts) >= 4)), 12)
    training.step.scaler.scale(torch.zeros((), device="cuda"))
    try:
        with pytest.raises(EnoughError):
            make_loop(training, [report], StopRequest()).run()
        with pytest.raises(RuntimeError, match="synchroniz"):  # The watch was on.
            torch.ones((), device="cuda").item()
    finally:
        torch.cuda.set_sync_debug_mode(0)
    assert training.step.scaler.skipped_steps == 12 * (scale > 1)


def test_kernels_are_checked_in_the_first_step_alone_even_if_every_step_overflows(tmp_path, monkeypatch):
    """A check reads its results, so on a GPU the host would wait for each later one."""
    checks, counts, is_trusted = [], [], first_use.is_trusted

    def counting(key, name, device, rehearse):
        return is_trusted(key, name, device, lambda: checks.append(key) or rehearse())

    monkeypatch.setattr(first_use, "is_trusted", counting)
    for steps in (1, 4):
        monkeypatch.setattr(first_use, "verdicts", {})
        checks.clear()
        keys = [*EVERYTHING, "loss=bce", "model.width=2", "amp.loss_scale.init=1e30", "amp.on_overflow=stop"]
        run = ampclas(
            "train", tmp_path / str(steps), *keys, f"train.max_steps={steps}", "eval.batch_size=400"
        )
        assert run.summary["skipped_steps"] == steps
        counts.append(len(checks))
    assert counts[0] == counts[1] > 0


def test_each_batch_is_copied_on_a_side_stream_that_the_main_one_waits_for(monkeypatch):
    events, gpu, sides = [], torch.device("cuda:1"), []
    note = events.append

    def new_stream(device):
        sides.append(device)
        return "side"

    @contextlib.contextmanager
    def stream(which):
        note(f"enter {which}")
        yield
        note("leave")

    def current_stream(device):
        name = f"main of {device}"
        return types.SimpleNamespace(name=name, wait_stream=lambda other: note(f"{name} waits for {other}"))

    def upload(tensor, device):
        name = f"{tensor} on {device}"
        note(f"copy {name}")
        return types.SimpleNamespace(name=name, record_stream=lambda by: note(f"keep {name} for {by.name}"))

    streams = types.SimpleNamespace(Stream=new_stream, stream=stream, current_stream=current_stream)
    monkeypatch.setattr(torch, "get_device_module", lambda device: streams)
    monkeypatch.setattr(hardware, "upload", upload)
    batches = [Batch(f"x{index}", f"y{index}", index, {}) for index in range(3)]
    for index, copied in zip(range(3), prefetch.on_device(batches, gpu), strict=True):
        pixels, labels = f"x{index} on {gpu}", f"y{index} on {gpu}"
        assert (copied.pixels.name, copied.labels.name, copied.request) == (pixels, labels, index)
        assert events == [
            "enter side",
            f"copy {pixels}",
            f"copy {labels}",
            "leave",
            f"main of {gpu} waits for side",
            f"keep {pixels} for main of {gpu}",
            f"keep {labels} for main of {gpu}",
        ]
        events.clear()
    assert sides == [gpu]


@pytest.mark.parametrize(("override", "steps", "profiled"), [("profile=2", 4, 2), ("profile=true", 1, 1)])
def test_profile_writes_a_trace_and_the_split_and_changes_no_result(
    tmp_path, capfd, override, steps, profiled
):
    shared = ["model.width=2", f"train.max_steps={steps}", "train.accumulate=2", "device=cpu"]
    run = ampclas("train", tmp_path / "profiled", *shared, override)
    printed, phases = capfd.readouterr().out, {"data": 2, "forward": 2, "backward": 2, "optimizer": 1}
    events = [event["name"] for event in run.json("trace.json")["traceEvents"]]
    assert {name: events.count(name) / profiled for name in phases} == phases
    assert "ampclas::convolution" in events
    for name, milliseconds in run.json("profile.json")["ms_per_step"].items():
        assert milliseconds > 0
        assert f"{name} {milliseconds:.1f} ms" in " ".join(printed.split())
    assert_identical(run.tensors(), ampclas("train", tmp_path / "plain", *shared).tensors())
