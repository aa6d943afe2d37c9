"""Ops, bytes and the host's time on the path that a GPU takes, beside torch.autocast with fused AdamW."""

import contextlib
import copy
import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode

from benchmarks import rank_counts
from benchmarks.counting import Counts, as_on_a_gpu
from benchmarks.report import Bench, ratio
from trainer import amp, losses, optim
from trainer.models.factory import place
from trainer.runtime import device as hardware

Work = Callable[[], object]
PEER = "torch.autocast"

# Each model's batch size, the arguments that make it so small that only its calls take time, and its targets.
MODELS: dict[str, tuple[int, dict[str, Any], float, float | None]] = {
    "resnet50": (256, {"channels": (2, 2, 2, 2)}, 1.0, None),
    "vit_base_patch16_224": (128, {"embed_dim": 24, "img_size": 16}, 1.15, 0.78),
}


def host_seconds(bench: Bench, contenders: Mapping[str, Work], rounds: int) -> dict[str, list[float]]:
    """The time that it takes to queue each piece of work on an idle device."""
    # On a CPU this thread does it all, and its own clock leaves out the turns of other programs.
    clock = time.thread_time if bench.on_cpu else time.perf_counter
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(bench.size(rounds) + 3):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            hardware.synchronize(bench.device)
            start = clock()
            contenders[name]()
            samples[name].append(clock() - start)
    return {name: seconds[3:] for name, seconds in samples.items()}


def counted(work: Work) -> Counts:
    with Counts() as counts:
        work()
    return counts


def _passes(model: nn.Module, images: Tensor) -> dict[str, Work]:
    """A forward and a backward pass: at O2, under autocast, and with the whole model in bfloat16."""
    ours = amp.decorate(copy.deepcopy(model), amp.Policy("O2", "bfloat16"))
    images = images.contiguous(memory_format=torch.channels_last)
    plain = copy.deepcopy(model).bfloat16()

    def once(net: nn.Module, params: list[Tensor]) -> None:
        with torch.autocast(images.device.type, torch.bfloat16) if net is model else contextlib.nullcontext():
            output = net(images.bfloat16() if net is plain else images)
        torch.autograd.grad(output.sum(), params)

    nets = {"ours, O2": ours, PEER: model, "model.bfloat16()": plain}
    return {row: functools.partial(once, net, list(net.parameters())) for row, net in nets.items()}


def _forward_and_backward(bench: Bench) -> None:
    for name, (batch_size, narrow, host_target, bytes_target) in MODELS.items():
        small = place(timm.create_model(name, num_classes=8, **narrow), bench.device, True)
        passes = _passes(small, torch.randn(2, 3, 16, 16, device=bench.device))
        samples = host_seconds(bench, passes, 60)
        bench.table(f"The host's time for forward and backward, {name}", samples, "ms", PEER)
        over = ratio(samples["ours, O2"], samples[PEER])
        bench.target(f"{name}: host time over autocast", over, at_most=host_target)

        with contextlib.ExitStack() as stack:
            if not bench.tiny:
                model = place(timm.create_model(name), bench.device, True)
                passes = _passes(model, torch.empty(batch_size, 3, 224, 224, device=bench.device))
                if bench.on_cpu:  # Nothing is computed.
                    # Launches must be free again, since a fake tensor has no address.
                    stack.enter_context(as_on_a_gpu(bench.device))
                    stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
            counts = {row: counted(work) for row, work in passes.items()}
        moved = {row: [each.bytes / 1e9] for row, each in counts.items()}
        bench.table(f"At batch {batch_size}", {row: [each.ops] for row, each in counts.items()}, "ops", PEER)
        bench.table("What they read and write", moved, "GB", PEER)
        if bytes_target:
            over = ratio(moved["ours, O2"], moved[PEER])
            bench.target(f"{name}: bytes over autocast", over, at_most=bytes_target)


def update_of(model: nn.Module, dtype: str, averaged: bool = False) -> Work:
    """All that a step does beside its forward and backward pass."""
    policy = amp.Policy("O2", dtype)  # type: ignore[arg-type]
    model, scaler = copy.deepcopy(model), amp.LossScaler(policy)
    optimizer = optim.AdamW(optim.parameter_groups(model, 1e-3, decay_norms_and_biases=False))
    rollback: Any = amp.decorate(model, policy, optimizer).forward
    ema = optim.EMA(model, 0.999, True, optimizer) if averaged else None
    loss = _with_gradients(model)

    def update() -> None:
        rollback.rollback.remember()
        scaler.scale(loss)
        scaler.step(optimizer)
        scaler.update()
        if ema:
            ema.update(scaler.skipped)

    return update


def _torch_update(model: nn.Module, scales: bool) -> Work:
    model = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(
        optim.parameter_groups(model, 1e-3, decay_norms_and_biases=False), fused=True
    )
    loss = _with_gradients(model)
    scaler = torch.amp.GradScaler(loss.device.type, init_scale=1, growth_interval=10**6, enabled=scales)

    def update() -> None:
        scaler.scale(loss)
        scaler.step(optimizer)
        scaler.update()

    return update


def _with_gradients(model: nn.Module) -> Tensor:
    """Returns a loss to go with them."""
    for param in model.parameters():
        param.grad = torch.randn_like(param)
    return torch.ones((), device=param.device)


def _update(bench: Bench) -> None:
    model = place(timm.create_model("resnet50", num_classes=8, **MODELS["resnet50"][1]), bench.device, True)
    updates = {
        "ours, bfloat16": update_of(model, "bfloat16"),
        "ours, float16": update_of(model, "float16"),
        "ours, bfloat16, with an EMA": update_of(model, "bfloat16", averaged=True),
        "torch's fused": _torch_update(model, False),
        "torch's fused, with its scaler": _torch_update(model, True),
    }
    samples = host_seconds(bench, updates, 200)
    ops = {row: [counted(update).ops] for row, update in updates.items()}
    with mock.patch.object(hardware, "kernel_backend", lambda _: "portable"):
        portable = update_of(model, "float16")
        portable()
        ops["ours, float16, portable"] = [counted(portable).ops]
    bench.table("The optimizer, the scaler and the buffers, for ResNet-50", samples, "ms", "torch's fused")
    bench.table("Their ops and launches", ops, "ops", "torch's fused")
    milliseconds = {row: statistics.median(seconds) * 1e3 for row, seconds in samples.items()}
    for row in ("ours, bfloat16", "ours, float16"):
        bench.target(f"the update, {row}: ms", milliseconds[row], at_most=1.8)
        bench.target(f"the update, {row}: ops", ops[row][0], at_most=25)
    ema = milliseconds["ours, bfloat16, with an EMA"] - milliseconds["ours, bfloat16"]
    bench.target("the EMA: ms", ema, at_most=0.5)
    bench.target("the portable update: ops", ops["ours, float16, portable"][0], at_most=149)


def _losses(bench: Bench) -> None:
    x = torch.randn(8, 10, device=bench.device).half().requires_grad_()
    targets = {"cross_entropy": x.argmax(1), "binary_cross_entropy_with_logits": torch.rand_like(x)}

    def repeat(loss: Callable[[Tensor, Tensor], Tensor], target: Tensor) -> None:
        for _ in range(10):
            torch.autograd.grad(loss(x, target), x)

    for name, target in targets.items():
        owners = {"ours": losses, "torch": F}
        work = {row: functools.partial(repeat, getattr(each, name), target) for row, each in owners.items()}
        samples = {row: [each / 10 for each in took] for row, took in host_seconds(bench, work, 100).items()}
        bench.table(f"The host's time for {name}, forward and backward", samples, "ms", "torch")
        bench.target(f"{name}: host time over torch's", ratio(*samples.values()), at_most=1.5)


def run(bench: Bench) -> None:
    with as_on_a_gpu(bench.device, launch_costs=True):
        _forward_and_backward(bench)
        _update(bench)
        _losses(bench)
    if bench.on_cpu and not bench.tiny:
        rank_counts.run(bench)
