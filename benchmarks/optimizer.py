"""An optimizer step on ResNet-50's parameters, with unscale and clip, against foreach with cast copies."""

import argparse
import copy
from collections.abc import Callable
from typing import Any

import torch
import torchvision
from torch import Tensor, nn

from benchmarks.timing import median_seconds, print_machine
from trainer import amp, optim
from trainer import device as hardware

SCALE, CLIP_NORM = 1024.0, 1.0
RULES: dict[str, tuple[Any, Any, dict[str, Any]]] = {
    "AdamW": (optim.AdamW, torch.optim.AdamW, {"lr": 1e-3, "weight_decay": 0.01}),
    "Momentum": (optim.Momentum, torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "weight_decay": 1e-4}),
}


def foreach_step(params: list[Any], rule: str, scale: Tensor) -> Callable[[], None]:
    """The usual recipe: copy the gradients to fp32 masters, step those, and copy the result back."""
    _, stock, settings = RULES[rule]
    masters = [nn.Parameter(param.detach().float().clone()) for param in params]
    grads = [torch.zeros_like(master) for master in masters]
    for master, grad in zip(masters, grads, strict=True):
        master.grad = grad
    optimizer = stock(masters, foreach=True, **settings)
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
