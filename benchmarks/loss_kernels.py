"""Each loss, forward and backward, against torch's."""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.report import Bench, ratio
from trainer import losses
from trainer.runtime.timing import sample_seconds

PADDLE_SHAPE = (16, 3, 64, 64, 1)
Loss = Callable[[Tensor, Tensor], Tensor]


def _forward_and_backward(loss: Loss, x: Tensor, target: Tensor) -> None:
    torch.autograd.grad(loss(x, target), x)


def _compare(bench: Bench, name: str, shape: tuple[int, ...]) -> dict[str, list[float]]:
    ours, theirs = getattr(losses, name), getattr(F, name)
    wide = torch.rand(shape, device=bench.device).clamp_(0.01, 0.99)
    low, wide = wide.half().requires_grad_(), wide.requires_grad_()
    if name == "cross_entropy":
        low_target = wide_target = torch.randint(shape[1], shape[:1], device=bench.device)
    else:
        wide_target = torch.rand_like(wide).round_()
        low_target = wide_target.half()

    def upcast(x: Tensor, target: Tensor) -> Tensor:
        return theirs(x.float(), target)

    work: dict[str, tuple[Loss, Tensor, Tensor]] = {
        "ours, fp16": (ours, low, low_target),
        "ours, fp32": (ours, wide, wide_target),
        "torch, fp16": (theirs, low, low_target),
        "torch, fp16 upcast": (upcast, low, wide_target),
        "torch, fp32": (theirs, wide, wide_target),
    }
    contenders = {row: functools.partial(_forward_and_backward, *each) for row, each in work.items()}
    samples = sample_seconds(contenders, bench.size(15), bench.device, repeats=bench.size(10))
    bench.table(f"{name}, forward and backward, at {list(shape)}", samples, "ms", "ours, fp16")
    return samples


def run(bench: Bench) -> None:
    shape = (4, 3, 2) if bench.tiny else PADDLE_SHAPE
    samples = _compare(bench, "binary_cross_entropy", shape)
    bench.target("fp16 BCE: over torch's", ratio(samples["torch, fp16"], samples["ours, fp16"]), at_least=3)
    for rows, classes in ((64, 10), (256, 1000), (256, 21841)):
        for name in ("binary_cross_entropy", "binary_cross_entropy_with_logits", "cross_entropy"):
            samples = _compare(bench, name, (bench.size(rows, 4), bench.size(classes, 5)))
            least = min(
                ratio(samples[f"torch, {each}"], samples[f"ours, {each}"]) for each in ("fp16", "fp32")
            )
            bench.target(f"{name}, {rows}x{classes}: over torch's", least, at_least=0.8)


def run_on_accelerator(bench: Bench) -> None:
    for shape, gain in ((PADDLE_SHAPE, 1.16), ((64, 1000, 1000), 1.7)):
        for name in ("binary_cross_entropy", "binary_cross_entropy_with_logits"):
            samples = _compare(bench, name, (4, 3) if bench.tiny else shape)
            ours, where = samples["ours, fp16"], f"{name}, {math.prod(shape):,} elements"
            bench.target(f"{where}: over torch's fp16", ratio(samples["torch, fp16"], ours), at_least=1)
            if name == "binary_cross_entropy":
                bench.target(f"{where}: over our fp32", ratio(samples["ours, fp32"], ours), at_least=gain)
    for rows, classes in ((256, 1000), (4096, 21841)):
        samples = _compare(bench, "cross_entropy", (bench.size(rows, 4), bench.size(classes, 5)))
        speed_up = ratio(samples["torch, fp16"], samples["ours, fp16"])
        bench.target(f"cross_entropy, {rows}x{classes}: over torch's fp16", speed_up, at_least=1)
