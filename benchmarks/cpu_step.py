"""One training step on a CPU: our levels against torch's fp32 and torch.autocast."""

import argparse
from collections.abc import Callable

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.report import Bench, ratio
from benchmarks.timing import median_seconds, print_machine
from trainer import amp, losses, optim
from trainer.amp import fp32_convolution
from trainer.config.model import LibraryModel
from trainer.models.factory import place
from trainer.reporting.tables import text_table
from trainer.runtime import device as hardware
from trainer.runtime.timing import sample_seconds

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


def autocast_step(
    model: nn.Module, dtype: torch.dtype | None, images: Tensor, labels: Tensor
) -> Callable[[], None]:
    """Without a `dtype`, it is plain fp32."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> None:
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


MODELS = ("resnet18", "resnet50", "efficientnet_b0", "vit_tiny_patch16_224")
FAMILIES = """regnety_004 resnext26ts convnext_atto mobilenetv2_100 mobilenetv3_small_100 ghostnet_100
mixnet_s densenet121 poolformer_s12 mobilevit_xxs levit_128s swin_tiny_patch4_window7_224""".split()
POLICIES = {
    "O2 bfloat16": amp.Policy("O2", "bfloat16"),
    "O2 float16": amp.Policy("O2", "float16", loss_scale=amp.LossScale(init=8)),
    "O1 bfloat16": amp.Policy("O1", "bfloat16"),
    "O0": amp.Policy("O0"),
}
LOW_ROWS = ("O2 bfloat16", "O2 float16")
PEER, PEAK = "torch, fp32", "a large matrix product"


def build(name: str, size: int, classes: int = CLASSES) -> nn.Module:
    """As the trainer builds it."""
    torch.manual_seed(0)
    return place(LibraryModel(source="timm", name=name).build(classes, 3, (size, size)), CPU, True)


def flops(name: str, images: Tensor) -> float:
    """Of a step's convolutions and matrix products, as their definitions count them."""
    with FlopCounterMode(display=False) as counter:
        build(name, images.shape[-1]).to("meta")(images.to("meta")).sum().backward()
    # torch's counter takes a depthwise convolution's gradients for a dense one's, so they are counted here.
    by_op = counter.get_flop_counts()["Global"]
    backward = by_op.get(torch.ops.aten.convolution_backward, 0)
    return sum(by_op.values()) - backward + min(backward, 2 * by_op.get(torch.ops.aten.convolution, 0))


def run(bench: Bench) -> None:
    batch_size, size, square = bench.size(16, 2), bench.size(224, 32), torch.randn([bench.size(3072, 8)] * 2)
    for name in ["test_vit"] if bench.tiny else MODELS:
        images = torch.randn(batch_size, 3, size, size).contiguous(memory_format=torch.channels_last)
        labels = torch.arange(batch_size) % CLASSES
        models = {row: build(name, size) for row in (*POLICIES, PEER)}
        steps = {row: our_step(models[row], policy, images, labels) for row, policy in POLICIES.items()}
        steps[PEER] = autocast_step(models[PEER], None, images, labels)
        samples = sample_seconds({**steps, PEAK: lambda: square @ square}, bench.size(6), CPU, warmup=1)
        peak, work = [2 * len(square) ** 3 / each for each in samples.pop(PEAK)], flops(name, images)
        rates = {row: [work / each / 1e9 for each in samples[row]] for row in ("O2 bfloat16", PEER)}
        saved = {row: [saved_activation_bytes(model, images) / 2**20] for row, model in models.items()}
        bench.table(f"A step of {name}, batch {batch_size}, {size} px", samples, "ms", PEER)
        bench.table("Its arithmetic", {**rates, PEAK: [each / 1e9 for each in peak]}, "GFLOP/s", PEAK)
        bench.table("What it saves for backward", saved, "MiB", PEER)
        bench.target(f"{name}: O2 saves, over fp32", ratio(saved["O2 bfloat16"], saved[PEER]), at_most=0.55)


def families(bench: Bench) -> None:
    """No model's step at O2 may take longer than torch's in fp32. At this size our overheads count too."""
    batch_size, size, worst = bench.size(16, 2), bench.size(128, 32), 0.0
    images = torch.randn(batch_size, 3, size, size).contiguous(memory_format=torch.channels_last)
    labels, times = torch.arange(batch_size) % CLASSES, {}
    for name in ["test_efficientnet"] if bench.tiny else FAMILIES:
        steps = {row: our_step(build(name, size), POLICIES[row], images, labels) for row in LOW_ROWS}
        steps[PEER] = autocast_step(build(name, size), None, images, labels)
        samples = sample_seconds(steps, bench.size(5), CPU, warmup=1)
        times[name] = [ratio(samples[row], samples[PEER]) for row in LOW_ROWS]
        worst = max(worst, *times[name])
    print(f"\nA step's time over torch's in fp32, batch {batch_size}, {size} px")
    print(text_table([["", *LOW_ROWS], *([name, *(f"{x:.2f}" for x in row)] for name, row in times.items())]))
    bench.target("the slowest family: O2's time over fp32's", worst, at_most=1)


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
