"""Compiles the kernels for a GPU that need not be present, and prints what came out as JSON.

The real launchers run, so Triton specialises each kernel just as it would for a user. This is a
script because a process that has loaded Triton's interpreter cannot compile.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from trainer.amp import LossScale
from trainer.kernels.losses import bce_triton, cross_entropy_triton
from trainer.kernels.optimizers import bookkeeping_triton, update_triton
from trainer.kernels.optimizers.bundle import Bundle, Rule, Settings


def loss_launches(dtype):
    """Each launch's name, the launch, and how many 128-bit loads a thread needs for its big tensors."""
    per_tensor, one = dtype.itemsize // 2, torch.ones(())
    x, row = torch.ones(3, 1001, dtype=dtype), torch.ones(1001)
    for logits in (False, True):
        for form, weights, reduce in (("plain", (None, None), True), ("weighted", (x, row), False)):
            name, upstream = f"bce {logits=} {form}", one if reduce else x.float()
            yield (
                f"{name} forward",
                partial(bce_triton.forward, x, x, *weights, logits, reduce),
                2 * per_tensor,
            )
            yield (
                f"{name} backward",
                partial(bce_triton.backward, x, x, *weights, logits, upstream),
                2 * per_tensor,
            )
    single = x[0, :1]
    yield "bce of one element", partial(bce_triton.backward, single, single, one, one, True, one), 0

    for rows, classes, soft in (
        (8, 1000, False),
        (8, 1000, True),
        (8, 16, False),
        (8, 21848, True),
        (1, 3, False),
    ):
        x = torch.ones(rows, classes, dtype=dtype)
        operands = (x, x if soft else torch.ones(rows).long(), torch.ones(classes), 0.1, -100)
        name, loads = f"cross_entropy {classes=} {soft=}", (1 + soft) * per_tensor * (classes % 8 == 0)
        saved = (torch.ones(rows, 4), torch.ones(rows))
        yield f"{name} forward", partial(cross_entropy_triton.forward, *operands), loads
        yield f"{name} backward", partial(cross_entropy_triton.backward, *operands, *saved), loads


def optimizer_launches(dtype):
    wide = [torch.ones(10)]
    for grad in dict.fromkeys([dtype, torch.float32]):
        bundle = Bundle([wide[0].to(dtype)], wide, wide, wide, [wide[0].to(grad)])
        yield f"norm {grad=}", partial(update_triton.squared_norms, bundle, torch.ones(())), 2 * grad.itemsize
        for rule in Rule:
            launch = partial(update_triton.update, bundle, rule, torch.ones(1, 8), torch.tensor(False))
            yield f"{rule.name} {grad=}", launch, grad.itemsize // 2 + (4 if rule is Rule.MOMENTUM else 6)
    bundle = Bundle([wide[0].to(dtype)], wide, wide, wide, [wide[0].to(dtype)], wide, torch.float64)
    yield "norm in float64", partial(update_triton.squared_norms, bundle, torch.ones(())), 2 * dtype.itemsize
    operands = (bundle, Rule.ADAMW, torch.ones(1, 8), torch.tensor(False), torch.ones(()))
    yield "ADAMW with an average", partial(update_triton.update, *operands), dtype.itemsize // 2 + 8


def other_launches(dtype):
    """These move too little for the width of their loads to matter."""
    one, no, count, rows = torch.ones(()), torch.tensor(False), torch.tensor([0]), torch.ones(1, 8)
    yield "mean", partial(cross_entropy_triton.mean, rows.to(dtype), count, None, 0.0, -100), 0
    for flag in (False, True) if dtype is torch.float32 else ():
        settings = Settings(Rule(flag), rows, count, 1.0, None)
        yield f"decide {flag}", partial(update_triton.decide, rows, count, one, one, no, settings), 0
        yield (
            f"scale {flag}",
            partial(bookkeeping_triton.count_step, one, [count] * 4, no, no, LossScale(), flag),
            0,
        )
        yield f"buffers {flag}", partial(bookkeeping_triton.move_buffers, count, no, no if flag else None), 0


def compile_instead_of_launching(capability):
    """Returns the list to which each launch adds its compiled kernel."""
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    built, run = [], triton.JITFunction.run
    triton.JITFunction.run = lambda *args, **kwargs: built.append(run(*args, **{**kwargs, "warmup": True}))
    return built


def inspect(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    return {
        "target": re.search(r"\.target (sm_\d+)", kernel.asm["ptx"])[1],
        "spilled_bytes": sum(int(re.search(rf"{space}:(\d+)", usage)[1]) for space in ("STACK", "LOCAL")),
        "wide_loads": len(re.findall(r"ld\.global\S*\.(?:v4\.[bfu]32|v2\.[bu]64)", kernel.asm["ptx"])),
    }


if __name__ == "__main__":
    built, report = compile_instead_of_launching(int(sys.argv[1])), {}
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        for name, launch, needed in itertools.chain(
            loss_launches(dtype), optimizer_launches(dtype), other_launches(dtype)
        ):
            launch()
            for index, kernel in enumerate(built):  # The first is the one that reads the big tensors.
                report[f"{dtype} {name} {index}"] = {
                    **inspect(kernel),
                    "wide_loads_needed": needed * (index == 0),
                }
            built.clear()
    print(json.dumps(report))
