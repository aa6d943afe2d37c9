"""Each kind of processor gets the kernels that are fast on it."""

import pytest
import timm
import torch

from tests.conftest import PROCESSORS, acting_as
from trainer import amp
from trainer.compat.torch_private import TorchDispatchMode
from trainer.kernels.cpu import choice, depthwise, direct, winograd
from trainer.kernels.cpu.geometry import Geometry
from trainer.kernels.cpu.torch_convolution import ByTorch
from trainer.runtime import device as hardware
from trainer.runtime.device import Processor

XEON = {"avx512_bf16": True, "avx512_fp16": True, "amx_bf16": True, "amx_fp16": True}
EPYC = {"avx512_bf16": True, "sse4a": True}
AMX, PAIRS = Processor("avx512", True, amx=True), Processor("avx512", True, pairs=True)


@pytest.mark.parametrize(
    ("flags", "vectors", "limit", "allowed", "expected"),
    [
        (XEON, "AVX512", "", True, AMX),
        (XEON, "AVX512", "", False, Processor("avx512", True)),
        (XEON, "AVX512", "avx512_core_bf16", True, Processor("avx512", True)),
        (XEON, "AVX512", "AVX512_CORE", True, Processor("avx512")),
        (XEON, "AVX512", "AVX2", True, Processor("avx512")),
        (EPYC, "AVX512", "", False, PAIRS),
        (EPYC, "AVX2", "AVX2", False, Processor("avx2")),
        ({}, "DEFAULT", "", False, Processor("sse2")),
    ],
)
def test_the_kind_follows_the_flags_the_system_and_torchs_limits(
    monkeypatch, flags, vectors, limit, allowed, expected
):
    monkeypatch.setattr(hardware.platform, "machine", lambda: "AMD64")
    monkeypatch.setattr(hardware, "_cpu_capabilities", lambda: flags)
    monkeypatch.setattr(hardware, "_CPU_VECTORS", vectors)
    monkeypatch.setattr(hardware, "system_allows_amx", lambda: allowed)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", limit)
    monkeypatch.setattr(hardware, "processor", hardware._detect_processor())
    assert hardware.processor == expected
    assert not hardware.cpu_has_low_matmul(torch.float16)


@pytest.mark.parametrize(
    ("processor", "dtype", "images", "weight", "expected"),
    [
        (AMX, torch.bfloat16, (64, 56), (64, 64, 3), ByTorch(torch.bfloat16)),
        (AMX, torch.float16, (64, 56), (64, 64, 3), winograd),
        (AMX, torch.float16, (64, 56), (256, 64, 1), direct),
        (AMX, torch.bfloat16, (96, 56), (96, 1, 3), depthwise),
        (AMX, torch.bfloat16, (104, 28), (104, 8, 3), depthwise),
        (AMX, torch.bfloat16, (16, 112), (96, 16, 1), direct),
        (PAIRS, torch.bfloat16, (64, 56), (64, 64, 3), winograd),
        (PAIRS, torch.bfloat16, (512, 5), (512, 512, 3), direct),
        (Processor("avx2"), torch.bfloat16, (512, 7), (512, 512, 3), winograd),
        (Processor("avx2"), torch.bfloat16, (512, 1), (512, 512, 3), direct),
    ],
)
def test_the_kernel_of_a_convolution(monkeypatch, processor, dtype, images, weight, expected):
    monkeypatch.setattr(hardware, "processor", processor)
    monkeypatch.setattr(choice.sys, "platform", "linux")
    x, weight = (
        torch.empty(*shape, shape[-1], dtype=dtype, device="meta") for shape in ((16, *images), weight)
    )
    geometry = Geometry((1, 1), (weight.shape[2] // 2,) * 2, (1, 1), x.shape[1] // weight.shape[1])
    assert choice.convolution_kernel("forward", x, weight, geometry) == expected


class SlowProducts(TorchDispatchMode):
    """Notes torch's own 16-bit products, also those inside our operators."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if func.namespace == "ampclas":
            with self:
                return func.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args)
        if ("conv" in name or name.endswith("mm") or "attention" in name) and args[0].itemsize == 2:
            self.seen.add(name)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ["resnet10t", "test_efficientnet", "test_vit", "ecaresnet26t"])
def test_float16_never_reaches_torchs_products_whatever_the_processor_offers(name):
    """On a Xeon with AMX and float16, one of them takes hundreds of times as long as it should."""
    seen = {}
    for dtype in ("float16", "bfloat16"):
        model = amp.decorate(timm.create_model(name), amp.Policy("O2", dtype))
        with acting_as(list(PROCESSORS)[-1]), SlowProducts() as watch:
            hardware.processor = hardware.processor._replace(amx=True)
            model(torch.randn(2, 3, *[160 if "vit" in name else 32] * 2)).sum().backward()
        seen[dtype] = watch.seen
    assert seen["bfloat16"]
    assert not seen["float16"]


@pytest.mark.parametrize("name", ["resnet10t", "test_efficientnet", "test_vit"])
def test_every_kind_of_processor_comes_as_near_to_fp32s_gradients(name):
    x = torch.randn(4, 3, 160, 160).to(memory_format=torch.channels_last)

    def gradients(level):
        torch.manual_seed(0)
        model = timm.create_model(name).to(memory_format=torch.channels_last).eval()
        amp.decorate(model, amp.Policy(level, "bfloat16"))(x).float().square().sum().backward()
        return torch.cat([param.grad.float().flatten() for param in model.parameters()])

    exact = gradients("O0")
    for kind in PROCESSORS:
        with acting_as(kind):
            assert (gradients("O2") - exact).norm() < 8 * torch.finfo(torch.bfloat16).eps * exact.norm(), kind
