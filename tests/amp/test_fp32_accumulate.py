import copy

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision

from benchmarks.cpu_step import saved_activation_bytes
from tests.support import LOW_DTYPES, assert_matches
from trainer import amp
from trainer.amp import fp32_convolution
from trainer.kernels.cpu import convolution
from trainer.runtime import device as hardware

CALLS = {
    "conv2d": (lambda x, w, b: F.conv2d(x, w, b, 2, (1, 0)), [(2, 3, 7, 7), (4, 3, 3, 3), (4,)]),
    "grouped": (lambda x, w: F.conv2d(x, weight=w, dilation=2, groups=2), [(2, 4, 7, 7), (6, 2, 3, 3)]),
    "same padding": (lambda x, w: F.conv2d(x, w, padding="same"), [(2, 3, 5, 5), (4, 3, 3, 3)]),
    "unbatched": (F.conv2d, [(3, 5, 5), (4, 3, 3, 3)]),
    "conv1d": (F.conv1d, [(2, 3, 7), (4, 3, 3), (4,)]),
    "conv3d": (F.conv3d, [(2, 3, 4, 4, 4), (4, 3, 3, 3, 3)]),
    "transposed": (F.conv_transpose2d, [(2, 3, 5, 5), (3, 4, 3, 3), (4,)]),
    "linear": (F.linear, [(2, 5, 70), (4, 70), (4,)]),
    "linear on a vector": (F.linear, [(70,), (4, 70)]),
    "broadcast matmul": (torch.matmul, [(2, 1, 5, 70), (3, 70, 4)]),
    "batches of matrices": (lambda a, b: a @ b.mT, [(2, 3, 5, 70), (2, 3, 4, 70)]),
    "bmm": (lambda a, b: torch.bmm(a.mT, b), [(3, 70, 5), (3, 70, 4)]),
    "rows by a matrix": (torch.matmul, [(2, 5, 70), (70, 4)]),
    "matrix by vector": (torch.matmul, [(5, 70), (70,)]),
    "einsum": (lambda a, b: torch.einsum("ij,kj->ik", a, b), [(5, 70), (4, 70)]),
    "causal attention": (
        lambda *x: F.scaled_dot_product_attention(*x, is_causal=True, scale=0.3),
        [(2, 2, 5, 8)] * 3,
    ),
    "attention": (F.scaled_dot_product_attention, [(2, 2, 5, 8)] * 3),
}
NORMS = {
    "layer_norm": lambda x, w, b: F.layer_norm(x, (6,), w, b),
    "group_norm": lambda x, w, b: F.group_norm(x, 2, w, b),
    "rms_norm": lambda x, w: F.rms_norm(x, (6,), w, 1e-6),
}


@pytest.fixture(autouse=True)
def no_native_matmul(monkeypatch):
    """torch's own 16-bit kernels round some of their partial results."""
    monkeypatch.setattr(hardware, "cpu_has_low_matmul", lambda dtype: False)
    monkeypatch.setattr(hardware, "processor", hardware.processor._replace(amx=False))


def assert_rounds_once(call, operands, dtype):
    exact = [operand.double().requires_grad_() for operand in operands]
    with amp.auto_cast(amp.Policy("O2", dtype)):
        result = call(*[operand.requires_grad_() for operand in operands])
    expected, upstream = call(*exact), torch.randn_like(result)
    result.backward(upstream)
    expected.backward(upstream.double())
    assert result.dtype == dtype
    assert_matches(result, expected)
    for ours, twin in zip(operands, exact, strict=True):
        assert_matches(ours.grad, twin.grad)


@pytest.mark.parametrize("dtype", LOW_DTYPES)
@pytest.mark.parametrize("name", CALLS)
def test_products_and_their_gradients_are_rounded_once(name, dtype):
    call, shapes = CALLS[name]
    assert_rounds_once(call, [torch.randn(shape).to(dtype) for shape in shapes], dtype)


@pytest.mark.parametrize("dtype", LOW_DTYPES)
@pytest.mark.parametrize("name", NORMS)
def test_norms_take_a_low_input_with_fp32_weights(name, dtype):
    operands = [torch.randn(600, 6).to(dtype), torch.randn(6), torch.randn(6)]
    assert_rounds_once(NORMS[name], operands[: 2 if name == "rms_norm" else 3], dtype)


def channels_last(shapes, dtype):
    operands = [torch.randn(shape).to(dtype) for shape in shapes]
    return [each.to(memory_format=torch.channels_last) if each.dim() == 4 else each for each in operands]


def spy_on(monkeypatch, function):
    calls, forward = [], function.forward
    monkeypatch.setattr(function, "forward", staticmethod(lambda *args: calls.append(1) or forward(*args)))
    return calls


@pytest.mark.parametrize("dtype", LOW_DTYPES)
@pytest.mark.parametrize(
    ("pixels", "kernel", "stride", "padding"),
    [((1, 1), (3, 3), 1, 1), ((2, 2), (3, 3), 2, 1), ((2, 1), (1, 5), 2, (0, 2)), ((5, 4), (4, 3), 2, 0)],
)
def test_a_convolution_with_one_output_position(monkeypatch, pixels, kernel, stride, padding, dtype):
    calls = spy_on(monkeypatch, convolution.Convolution)
    operands = channels_last([(3, 70, *pixels), (60, 70, *kernel), (60,)], dtype)
    assert_rounds_once(lambda *x: F.conv2d(*x, stride, padding).mul_(1), operands, dtype)
    assert calls


def test_the_fp32_trainer_gets_that_convolution_whether_or_not_calls_are_counted(monkeypatch):
    calls, plain = spy_on(monkeypatch, convolution.Convolution), torch.nn.Conv2d(70, 60, 3, 2, 1)
    fast, x = copy.deepcopy(plain), torch.randn(3, 70, 2, 2)
    fp32_convolution.install(fast)
    with amp.collect_operator_stats() as stats:
        counted = fast(x)
    assert torch.equal(counted, fast(x))
    assert (len(calls), list(stats.counts), stats.counts["conv2d"]["float32"]) == (2, ["conv2d"], 1)
    with torch.no_grad():
        assert torch.equal(fast(x), plain(x))
    assert_matches(counted, plain.double()(x.double()))


def test_a_result_past_the_range_overflows_as_on_a_gpu():
    with amp.auto_cast(amp.Policy("O1", "float16")):
        assert F.linear(torch.full((1, 2), 200.0), torch.full((1, 2), 200.0)).isinf()


@pytest.mark.parametrize(
    "build", [torchvision.models.resnet18, lambda: timm.create_model("test_vit", img_size=64)]
)
def test_o2_saves_about_half_the_activation_bytes(build):
    images = torch.randn(4, 3, 64, 64)
    fp32, low = (
        saved_activation_bytes(amp.decorate(build(), amp.Policy(level)), images) for level in ("O0", "O2")
    )
    assert 0.5 <= low / fp32 <= 0.55


@pytest.mark.parametrize(("groups", "height"), [(1, 1), (24, 1), (1, 4)])
def test_an_input_narrower_than_the_stride_gets_the_right_weight_gradient(groups, height):
    """With AVX-512's bfloat16, torch's own leaves the taps that touch no pixel as it found their memory."""
    layer = torch.nn.Conv2d(24, 24, 7, 2, 3, groups=groups, bias=False).to(memory_format=torch.channels_last)
    amp.decorate(layer, amp.Policy(dtype="bfloat16"))
    for _ in range(5):
        x = torch.randn(8, 24, height, 1).bfloat16()
        exact = layer.weight.detach().double().requires_grad_()
        F.conv2d(x.double(), exact, None, 2, 3, 1, groups).sum().backward()
        assert_matches(torch.autograd.grad(layer(x).sum(), layer.weight)[0], exact.grad)
