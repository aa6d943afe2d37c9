"""What a run says and leaves when its device is not as hoped."""

import contextlib
import gc
import itertools
import logging
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._dynamo.utils import counters

from tests.commands.test_gpu_path import training_on
from tests.support import Output, ampclas, assert_matches, refusal
from trainer import amp
from trainer.config.amp import AmpConfig
from trainer.distributed import watchdog
from trainer.distributed.replica import DataParallel, Replica
from trainer.distributed.strategies import distribute
from trainer.distributed.world import World
from trainer.engine import build, step, validation
from trainer.engine.rank import make_loop
from trainer.models.factory import place
from trainer.models.small_cnn import cell_means, small_cnn
from trainer.runtime import device as hardware
from trainer.runtime.errors import log_once
from trainer.runtime.interrupts import StopRequest

SHORT = ["model.width=2", "train.max_steps=3", "train.log_every=1"]
CPU = torch.device("cpu")


@pytest.fixture
def warned(caplog):
    log_once.cache_clear()
    with caplog.at_level(logging.WARNING, "trainer"):
        yield caplog


def raising(message):
    def fail(*_, **__):
        raise RuntimeError(message)

    return fail


def test_a_gpu_that_torch_cannot_use_is_named(monkeypatch, warned, tmp_path):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", raising("The NVIDIA driver on your system is too old"))
    assert (hardware.resolve("auto"), warned.text) == (CPU, "")  # The user has hidden it.
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert (hardware.resolve("cpu"), warned.text) == (CPU, "")
    assert hardware.resolve("auto") == CPU
    assert "Running on the CPU" in warned.text
    assert "driver on your system is too old" in refusal("train", tmp_path, "device=cuda")


def test_a_card_that_this_build_has_no_kernels_for_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(hardware, "accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.setattr(torch.accelerator, "device_index", contextlib.nullcontext)
    monkeypatch.setattr(torch, "ones", raising("CUDA error: no kernel image is available"))
    assert "cannot run on cuda:0 (CUDA error: no kernel image" in refusal("train", tmp_path)


@pytest.mark.parametrize(
    ("level", "dtype", "said"), [("O2", "bfloat16", True), ("O0", "bfloat16", False), ("O2", "auto", False)]
)
def test_a_card_without_bfloat16_says_so(monkeypatch, warned, level, dtype, said):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla T4")
    build.make_policy(AmpConfig(level, dtype), torch.device("cuda"))
    assert ("Tesla T4) has no bfloat16" in warned.text) == said


def test_a_device_that_stops_answering_still_leaves_a_summary(monkeypatch, tmp_path):
    call, fail = step.TrainingStep.__call__, raising("CUDA error: an illegal memory access was encountered")

    def breaks_at_the_third(self, index, *rest):
        if index == 2:
            monkeypatch.setattr(amp.LossScaler, "skipped_steps", property(fail))
            monkeypatch.setattr(hardware, "peak_memory_bytes", fail)
            fail()
        return call(self, index, *rest)

    monkeypatch.setattr(step.TrainingStep, "__call__", breaks_at_the_third)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        ampclas("train", tmp_path, *SHORT)
    summary = Output(tmp_path).summary
    assert (summary["status"], summary["steps"], summary["skipped_steps"]) == ("failed", 2, 0)
    assert "illegal memory access" in summary["error"]


def test_the_grid_that_mps_gets_is_the_adaptive_pool():
    for size in itertools.product((1, 2, 3, 7, 8), repeat=2):
        x = torch.randn(2, 3, *size)
        assert_matches(cell_means(x, 3), F.adaptive_avg_pool2d(x.double(), 3))


def test_an_error_of_nccl_keeps_its_cause(monkeypatch):
    messages = []
    monkeypatch.setattr(watchdog.time, "sleep", lambda seconds: None)
    monkeypatch.setattr(watchdog.Watchdog, "_end", lambda self, message: messages.append(message))
    watchdog.Watchdog(None, 1, 2, 9).__exit__(
        None, RuntimeError("NCCL error: invalid usage\nDuplicate GPU"), None
    )
    assert messages[0].startswith("Rank 1 raised RuntimeError: NCCL error: invalid usage")
    assert "Duplicate GPU" in messages[0]


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("ranked", [False, True])
def test_a_copy_for_evaluation_is_freed_at_once(monkeypatch, tmp_path, request, one_rank, ranked):
    keys = [
        "model.width=2",
        "train.max_steps=1",
        "train.ema_decay=0.9",
        "train.activation_checkpointing=true",
    ]
    training, copies = training_on(CPU, *keys), []
    if ranked:
        training.step.replica = DataParallel(small_cnn(10, 1, 2), training.policy, World(), False)
    make = type(training.step.replica).for_evaluation

    def watched(self, *args, **kwargs):
        model = make(self, *args, **kwargs)
        copies.extend(weakref.ref(each) for each in (model, *model.parameters()) if model is not self.model)
        return model

    monkeypatch.setattr(DataParallel if ranked else Replica, "for_evaluation", watched)
    gc.disable()
    request.addfinalizer(gc.enable)
    assert validation.scores(training, StopRequest())["ema"].metrics["samples"] == 359
    assert copies
    assert [each() for each in copies] == [None] * len(copies)
    assert ranked or make_loop(training, [], StopRequest()).run()


def test_ddp_keeps_channels_last_weights(one_rank):
    training, model = training_on(CPU, "model.width=2"), place(small_cnn(10, 1, 2), CPU, True)
    replica = distribute(
        model, training.policy, training.config.distributed, World(size=2), torch.zeros(2, 1, 8, 8)
    )
    assert replica.model.conv2.weight.stride(1) == 1


def test_no_rank_waits_for_the_answer_to_its_latest_question(monkeypatch):
    """The other rank's flag is set in the third round."""
    rounds, awaited = itertools.count(1), []

    class Exchange:
        def __init__(self, count, async_op):
            self.round = next(rounds)
            count += self.round == 3
            assert async_op

        def wait(self):
            awaited.append(self.round)

    monkeypatch.setattr(dist, "all_reduce", Exchange)
    world = World(size=2)
    assert [world.any_earlier(False, 2) for _ in range(6)] == [False] * 4 + [True, False]
    assert awaited == [1, 2, 3, 4]
    assert world.any(True)


@pytest.mark.parametrize(("sizes", "graphs"), [("[]", 1), ("[8,12]", 2)])
def test_each_full_batch_keeps_one_static_graph(monkeypatch, tmp_path, sizes, graphs):
    compile, shapes = torch.compile, []

    def backend(graph, inputs):
        shapes.append(inputs[0].shape)
        assert all(isinstance(each, torch.Tensor) for each in inputs)
        return graph

    monkeypatch.setattr(
        torch,
        "compile",
        lambda function, dynamic, options: compile(function, dynamic=dynamic, backend=backend),
    )
    torch.compiler.reset()
    counters.clear()
    keys = [
        "model.width=2",
        "train.batch_size=400",
        "train.epochs=3",
        f"data.multi_scale={sizes}",
        "amp.level=O0",
    ]
    ampclas("train", tmp_path, *keys, "train.compile=true")
    assert len(shapes) == counters["stats"]["unique_graphs"] == graphs
