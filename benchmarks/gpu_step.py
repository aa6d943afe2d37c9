"""A training step at O2 on synthetic images, against torch.autocast with a fused optimizer."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.cpu_step import build
from benchmarks.report import Bench, ratio
from benchmarks.timing import sample_seconds
from trainer import amp, losses, optim
from trainer.runtime import device as hardware

MODELS = {"resnet50": 256, "vit_base_patch16_224": 128}  # and their batch sizes
CLASSES = 1000


def _step(forward: Callable[[], Tensor], scaler: Any, optimizer: torch.optim.Optimizer) -> None:
    scaler.scale(forward()).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()


def _ours(model: nn.Module, images: Tensor, labels: Tensor, compiler: Any) -> Callable[[], None]:
    """The parts and the compiler's options are those of the trainer's step."""
    policy = amp.Policy("O2", hardware.default_low_dtype(images.device))  # type: ignore[arg-type]
    optimizer, scaler = optim.AdamW(model.parameters(), lr=1e-4), amp.LossScaler(policy)
    amp.decorate(model, policy, optimizer)

    def loss() -> Tensor:
        return losses.cross_entropy(model(images), labels)

    return functools.partial(_step, compiler(loss, {"emulate_precision_casts": True}), scaler, optimizer)


def _autocast(model: nn.Module, images: Tensor, labels: Tensor, compiler: Any) -> Callable[[], None]:
    kind, dtype = images.device.type, getattr(torch, hardware.default_low_dtype(images.device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    scaler = torch.amp.GradScaler(kind, enabled=dtype is torch.float16)

    def loss() -> Tensor:
        with torch.autocast(kind, dtype):
            return F.cross_entropy(model(images), labels)

    return functools.partial(_step, compiler(loss, {}), scaler, optimizer)


def _compare(bench: Bench, how: str, compiler: Any) -> None:
    for name, batch_size in ({"test_vit": 2} if bench.tiny else MODELS).items():
        size, device = bench.size(224, 32), bench.device
        images = torch.randn(batch_size, 3, size, size, device=device).contiguous(
            memory_format=torch.channels_last
        )
        labels = torch.randint(CLASSES, (batch_size,), device=device)
        torch.compiler.reset()
        steps = {
            row: make(build(name, size, CLASSES).to(device), images, labels, compiler)
            for row, make in (("ours, O2", _ours), ("torch.autocast", _autocast))
        }
        samples = sample_seconds(steps, bench.size(6), device, warmup=1, repeats=bench.size(8))
        bench.table(f"A step of {name}, batch {batch_size}, {how}", samples, "ms", "ours, O2")
        speed_up = ratio(samples["torch.autocast"], samples["ours, O2"])
        bench.target(f"{name}, {how}: over torch.autocast", speed_up, at_least=1.1)


def eager(bench: Bench) -> None:
    _compare(bench, "eager", lambda function, _options: function)


def compiled(bench: Bench) -> None:
    def compiler(function: Callable[[], Tensor], options: dict[str, Any]) -> Callable[[], Tensor]:
        if bench.tiny:  # The same tracing, without minutes of building C++.
            return torch.compile(function, backend="aot_eager")
        return torch.compile(function, options=options)

    _compare(bench, "compiled", compiler)
