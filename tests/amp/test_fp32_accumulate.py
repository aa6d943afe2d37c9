import pytest
import torch
import torch.nn.functional as F
import torchvision

from benchmarks.cpu_step import saved_activation_bytes
from tests.support import LOW_DTYPES, assert_matches
from trainer import amp
from trainer.amp import execute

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
    "matrix by vector": (torch.matmul, [(5, 70), (70,)]),
    "einsum": (lambda a, b: torch.einsum("ij,kj->ik", a, b), [(5, 70), (4, 70)]),
    "attention": (F.scaled_dot_product_attention, [(2, 2, 5, 8)] * 3),
}
NORMS = {
    "layer_norm": lambda x, w, b: F.layer_norm(x, (6,), w, b),
    "group_norm": lambda x, w, b: F.group_norm(x, 2, w, b),
    "rms_norm": lambda x, w: F.rms_norm(x, (6,), w, 1e-6),
}


@pytest.fixture(autouse=True)
def no_native_matmul(monkeypatch):
    monkeypatch.setattr(execute, "_NATIVE_ON_CPU", dict.fromkeys(LOW_DTYPES, False))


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


def test_a_result_past_the_range_overflows_as_on_a_gpu():
    with amp.auto_cast(amp.Policy("O1", "float16")):
        assert F.linear(torch.full((1, 2), 200.0), torch.full((1, 2), 200.0)).isinf()


def test_o2_saves_about_half_the_activation_bytes():
    images = torch.randn(4, 3, 64, 64)
    fp32, low = (
        saved_activation_bytes(amp.decorate(torchvision.models.resnet18(), amp.Policy(level)), images)
        for level in ("O0", "O2")
    )
    assert 0.5 <= low / fp32 <= 0.55
