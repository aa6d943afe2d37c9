"""One training step on a CPU: our levels against our fp32 and torch.autocast."""

import argparse
from collections.abc import Callable

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.report import Bench, ratio
from benchmarks.timing import median_seconds, print_machine, sample_seconds
from trainer import amp, losses, optim
from trainer import device as hardware
from trainer.amp import fp32_convolution
from trainer.config.model import LibraryModel
from trainer.models.factory import build_model, place

CPU = torch.device("cpu")
CLASSES = 10


def saved_activation_bytes(model: nn.Module, images: Tensor) -> int:
    """The bytes that a forward pass keeps for backward, without parameters and buffers."""
    saved = {}

    def record(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        output = model(images)
    del output
    weights = {tensor.untyped_storage().data_ptr() for tensor in model.state_dict().values()}
    return sum(size for address, size in saved.items() if address not in weights)


def our_step(model: nn.Module, policy: amp.Policy, images: Tensor, labels: Tensor) -> Callable[[], None]:
    optimizer = optim.AdamW(model.parameters())
    if policy.level == "O0" and images.is_cpu:
        fp32_convolution.install(model)  # as the trainer does
    amp.decorate(model, policy, optimizer)
    scaler = amp.LossScaler(policy)

    def step() -> None:
        scaler.scale(losses.cross_entropy(model(images), labels)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if scaler.skipped_steps:
            raise RuntimeError("A skipped step does less work, so the timing would flatter us.")

    return step


def autocast_step(model: nn.Module, dtype: torch.dtype, images: Tensor, labels: Tensor) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> None:
        with torch.autocast("cpu", dtype):
            loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


# The model, its batch size and image size, and whether the targets are for it.
MODELS = (
    ("resnet18", 64, 32, True),
    ("mobilenetv3_large_100", 16, 224, True),
    ("vit_small_patch16_224", 4, 224, True),
    ("vit_tiny_patch16_224", 8, 224, False),
)


def build(name: str, size: int, classes: int = CLASSES) -> nn.Module:
    """As the trainer builds it."""
    torch.manual_seed(0)
    return place(build_model(LibraryModel(source="timm", name=name), classes, 3, (size, size)), CPU, True)


def run(bench: Bench) -> None:
    scale = amp.LossScale(init=8)
    policies = {
        "fp32": amp.Policy("O0"),
        "O2 bfloat16": amp.Policy("O2", "bfloat16"),
        "O2 float16": amp.Policy("O2", "float16", loss_scale=scale),
        "O1 bfloat16": amp.Policy("O1", "bfloat16"),
    }
    for name, batch_size, size, has_target in [("test_vit", 2, 32, True)] if bench.tiny else MODELS:
        images = torch.randn(batch_size, 3, size, size).contiguous(memory_format=torch.channels_last)
        labels = torch.arange(batch_size) % CLASSES
        models = {row: build(name, size) for row in policies}
        steps = {row: our_step(models[row], policy, images, labels) for row, policy in policies.items()}
        samples = sample_seconds(steps, bench.size(16), CPU)
        saved = {row: [saved_activation_bytes(model, images) / 2**20] for row, model in models.items()}
        bench.table(f"A step of {name}, batch {batch_size}, {size} px", samples, "ms", "fp32")
        bench.table("What it saves for backward", saved, "MiB", "fp32")
        for row in ("O2 bfloat16", "O2 float16") if has_target else ():
            bench.target(f"{name}: {row} step over fp32", ratio(samples[row], samples["fp32"]), at_most=1.15)
        if has_target:
            bench.target(
                f"{name}: O2 saves, over fp32", ratio(saved["O2 bfloat16"], saved["fp32"]), at_most=0.55
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet18", help="a timm model")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--image-size", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument(
        "--autocast-rounds", type=int, default=1, help="it may take a minute a step; 0 omits it"
    )
    parser.add_argument("--contiguous", action="store_true", help="instead of channels_last")
    options = parser.parse_args()
    hardware.keep_freed_memory()
    layout = torch.contiguous_format if options.contiguous else torch.channels_last

    def in_layout(layout: torch.memory_format) -> nn.Module:
        torch.manual_seed(0)
        return timm.create_model(options.model, num_classes=CLASSES).to(memory_format=layout)  # type: ignore[call-overload]

    images = torch.randn(options.batch_size, 3, options.image_size, options.image_size)
    images, labels = images.to(memory_format=layout), torch.arange(options.batch_size) % CLASSES
    scale = amp.LossScale(init=128)
    policies = {"fp32": amp.Policy("O0")} | {
        f"{level} {dtype}": amp.Policy(level, dtype, loss_scale=scale)  # type: ignore[arg-type]
        for level in ("O1", "O2")
        for dtype in ("float16", "bfloat16")
    }
    models = {name: in_layout(layout) for name in policies}
    steps = {name: our_step(models[name], policy, images, labels) for name, policy in policies.items()}
    seconds = median_seconds(steps, options.rounds, CPU)
    saved = {name: saved_activation_bytes(model, images) for name, model in models.items()}

    print_machine(CPU)
    print(f"{options.model}, batch {options.batch_size}, {options.image_size} px, {layout}")
    print(f"{'':18}{'step ms':>9}{'/ fp32':>8}{'saved MiB':>11}{'/ fp32':>8}")
    for name in policies:
        print(
            f"{name:18}{seconds[name] * 1e3:9.0f}{seconds[name] / seconds['fp32']:8.2f}"
            f"{saved[name] / 2**20:11.1f}{saved[name] / saved['fp32']:8.2f}"
        )
    peer_layouts = {"as usually written": torch.contiguous_format, "with channels_last": torch.channels_last}
    for dtype in ("float16", "bfloat16") if options.autocast_rounds else ():
        for label, peer_layout in peer_layouts.items():
            peer_images = images.contiguous(memory_format=peer_layout)
            peer = {"peer": autocast_step(in_layout(peer_layout), getattr(torch, dtype), peer_images, labels)}
            took = median_seconds(peer, options.autocast_rounds, CPU, warmup=1)["peer"]
            ratio = took / seconds[f"O2 {dtype}"]
            print(f"torch.autocast {dtype}, {label}: {took * 1e3:.0f} ms, {ratio:.1f}x our O2 step")


if __name__ == "__main__":
    main()
