"""An optimizer step on ResNet-50's parameters, with unscale and clip, against the peers and a copy."""

import argparse
import copy
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
import torchvision
from torch import Tensor, nn

from benchmarks.report import Bench, ratio
from benchmarks.timing import median_seconds, print_machine
from trainer import amp, optim
from trainer.models.small_cnn import small_cnn
from trainer.runtime import device as hardware
from trainer.runtime.timing import sample_seconds

SCALE, CLIP_NORM = 1024.0, 1.0
RULES: dict[str, tuple[Any, Any, dict[str, Any]]] = {
    "AdamW": (optim.AdamW, torch.optim.AdamW, {"lr": 1e-3, "weight_decay": 0.01}),
    "Momentum": (optim.Momentum, torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "weight_decay": 1e-4}),
}


def foreach_step(params: list[Any], rule: str, scale: Tensor, fused: bool = False) -> Callable[[], None]:
    """The usual recipe: copy the gradients to fp32 masters, step those, and copy the result back."""
    _, stock, settings = RULES[rule]
    masters = [nn.Parameter(param.detach().float().clone()) for param in params]
    grads = [torch.zeros_like(master) for master in masters]
    for master, grad in zip(masters, grads, strict=True):
        master.grad = grad
    optimizer = stock(masters, **{"fused" if fused else "foreach": True}, **settings)
    low = [(param, master) for param, master in zip(params, masters, strict=True) if param.itemsize == 2]

    @torch.no_grad()
    def step() -> None:
        torch._foreach_copy_(grads, [param.grad for param in params])
        overflowed = scale.new_zeros(1)
        torch._amp_foreach_non_finite_check_and_unscale_(grads, overflowed, 1 / scale)
        nn.utils.clip_grad_norm_(masters, CLIP_NORM, foreach=True)
        if not overflowed:
            optimizer.step()
            torch._foreach_copy_([param for param, _ in low], [master for _, master in low])

    return step


def our_step(params: list[Any], rule: str, scale: Tensor) -> Callable[[], None]:
    ours, _, settings = RULES[rule]
    optimizer = ours(params, clip_norm=CLIP_NORM, **settings)
    return lambda: optimizer.step(loss_scale=scale)


def fused_fp32_step(params: list[Any], scale: Tensor) -> Callable[[], None]:
    """What follows a backward pass under torch.autocast, where the weights and gradients are fp32."""
    optimizer = torch.optim.AdamW(params, fused=True, **RULES["AdamW"][2])
    grads, unchanged = [param.grad for param in params], torch.ones_like(scale)

    def step() -> None:
        # The same gradients serve every step, and must not shrink to where arithmetic is slow.
        torch._amp_foreach_non_finite_check_and_unscale_(grads, scale.new_zeros(1), unchanged)
        nn.utils.clip_grad_norm_(params, CLIP_NORM, foreach=True)
        optimizer.step()

    return step


def optimi_step(params: list[Any]) -> Callable[[], None]:
    """torch-optimi has no masters and no loss scale: it trains bfloat16 weights with Kahan summation."""
    import optimi

    optimizer = optimi.AdamW(params, **RULES["AdamW"][2])
    grads = [param.grad.clone() for param in params]

    def step() -> None:
        nn.utils.clip_grad_norm_(params, CLIP_NORM, foreach=True)
        optimizer.step()
        # It uses the gradients as scratch space. Putting them back is a tenth of the bytes that it moves.
        torch._foreach_copy_([param.grad for param in params], grads)

    return step


def copy_step(params: list[Any]) -> Callable[[], object]:
    """Reads and writes as many bytes as AdamW must: the gradient twice, the master and moments both ways."""
    traffic = sum(p.numel() * (2 * p.itemsize + 24 + (p.itemsize == 2) * 2) for p in params)
    source, target = (params[0].new_ones(traffic // 8, dtype=torch.float32) for _ in range(2))
    return lambda: target.copy_(source)


def run(bench: Bench) -> None:
    model = (small_cnn(2, 1, 4) if bench.tiny else torchvision.models.resnet50()).to(bench.device)
    scale, o2 = torch.tensor(SCALE, device=bench.device), amp.Policy("O2", "bfloat16")
    steps = {
        "a copy of the same bytes": copy_step(with_gradients(model, o2)),
        "ours, bfloat16": our_step(with_gradients(model, o2), "AdamW", scale),
        "ours, float16": our_step(with_gradients(model, amp.Policy("O2", "float16")), "AdamW", scale),
        "torch foreach on masters": foreach_step(with_gradients(model, o2), "AdamW", scale),
        "torch fused on masters": foreach_step(with_gradients(model, o2), "AdamW", scale, fused=True),
        "torch fused, all fp32": fused_fp32_step(with_gradients(model, amp.Policy("O0")), scale),
    }
    if importlib.util.find_spec("optimi"):
        steps["torch-optimi, bfloat16"] = optimi_step(with_gradients(model, o2))
    else:
        print('torch-optimi is left out. In a checkout, run: pip install ".[bench]"')
    samples = sample_seconds(steps, bench.size(20), bench.device, repeats=1 if bench.on_cpu else 10)
    bench.table(
        "AdamW with unscale and clip on ResNet-50's parameters", samples, "ms", "a copy of the same bytes"
    )
    for row in ("ours, bfloat16", "ours, float16"):
        over = ratio(samples[row], samples["a copy of the same bytes"])
        bench.target(f"AdamW, {row}: over a copy", over, at_most=2 if bench.on_cpu else 1 / 0.8)


def with_gradients(model: nn.Module, policy: amp.Policy) -> list[nn.Parameter]:
    params = list(amp.decorate(copy.deepcopy(model), policy).parameters())
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    device = hardware.resolve(options.device)
    model = torchvision.models.resnet50().to(device)
    scale = torch.tensor(SCALE, device=device)

    print_machine(device)
    print(f"{'':20}{'ours ms':>9}{'foreach ms':>12}{'speed-up':>10}")
    for rule in RULES:
        for policy in (amp.Policy("O2", "float16"), amp.Policy("O2", "bfloat16")):
            steps = {
                "ours": our_step(with_gradients(model, policy), rule, scale),
                "foreach": foreach_step(with_gradients(model, policy), rule, scale),
            }
            ours, foreach = median_seconds(steps, options.rounds, device).values()
            print(
                f"{rule + ' ' + policy.dtype:20}{ours * 1e3:9.1f}{foreach * 1e3:12.1f}{foreach / ours:10.1f}"
            )


if __name__ == "__main__":
    main()
