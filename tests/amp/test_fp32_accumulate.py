import copy

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.cpu_step import saved_activation_bytes
from tests.support import LOW_DTYPES, assert_identical, assert_matches
from trainer import amp
from trainer.amp import execute, fp32_convolution
from trainer.kernels import first_use, native
from trainer.kernels.cpu import depthwise, pointwise, single_position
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
    calls = spy_on(monkeypatch, single_position.Convolution)
    operands = channels_last([(3, 70, *pixels), (60, 70, *kernel), (60,)], dtype)
    assert_rounds_once(lambda *x: F.conv2d(*x, stride, padding).mul_(1), operands, dtype)
    assert calls


def test_the_fp32_trainer_gets_that_convolution_whether_or_not_calls_are_counted(monkeypatch):
    calls, plain = spy_on(monkeypatch, single_position.Convolution), torch.nn.Conv2d(70, 60, 3, 2, 1)
    fast, x = copy.deepcopy(plain), torch.randn(3, 70, 2, 2)
    fp32_convolution.install(fast)
    with amp.collect_operator_stats() as stats:
        counted = fast(x)
    assert torch.equal(counted, fast(x))
    assert (len(calls), list(stats.counts), stats.counts["conv2d"]["float32"]) == (2, ["conv2d"], 1)
    with torch.no_grad():
        assert torch.equal(fast(x), plain(x))
    assert_matches(counted, plain.double()(x.double()))


needs_avx2 = pytest.mark.skipif(not hardware.cpu_has_only_avx2(), reason="the kernel is for AVX2 alone")


@needs_avx2
@pytest.mark.parametrize("dtype", LOW_DTYPES)
def test_a_pointwise_convolution(monkeypatch, dtype):
    monkeypatch.setattr(first_use, "verdicts", {})
    operands = channels_last([(3, 41, 23, 25), (67, 41, 1, 1), (67,)], dtype)
    assert_rounds_once(lambda *x: F.conv2d(*x).mul_(1), operands, dtype)
    assert first_use.verdicts == {("1x1 convolution", dtype): True}


@pytest.mark.parametrize("dtype", LOW_DTYPES)
def test_a_depthwise_convolution(monkeypatch, dtype):
    monkeypatch.setattr(first_use, "verdicts", {})
    operands = channels_last([(3, 24, 23, 25), (24, 1, 5, 5), (24,)], dtype)
    assert_rounds_once(lambda *x: F.conv2d(*x, 2, 2, 1, 24).mul_(1), operands, dtype)
    assert first_use.verdicts == {("depthwise convolution", dtype): True}


AXES = st.tuples(st.integers(1, 12), st.integers(1, 9), st.integers(1, 2), st.integers(0, 5))
AXES = AXES.filter(lambda axis: axis[0] + 2 * axis[3] >= axis[1])


@given(AXES, AXES, st.sampled_from([8, 40]), st.sampled_from(LOW_DTYPES))
def test_it_is_exact_on_whole_numbers_for_any_size_kernel_stride_and_padding(down, across, channels, dtype):
    size, kernel, stride, padding = map(list, zip(down, across, strict=True))
    x, weight = (
        torch.randint(-3, 4, shape).to(dtype) for shape in ((2, channels, *size), (channels, 1, *kernel))
    )
    x = x.contiguous(memory_format=torch.channels_last)
    result = depthwise._native_forward(x, weight, None, stride, padding)
    assert torch.equal(result, depthwise._portable_forward(x, weight, None, stride, padding))
    operands = (torch.randint(-3, 4, result.shape).to(dtype), x, weight, stride, padding)
    assert_identical(depthwise._native_backward(*operands), depthwise._portable_backward(*operands))


@needs_avx2
def test_these_convolutions_compile_to_the_same_bits_and_work_without_a_compiler(monkeypatch):
    layers = [torch.nn.Conv2d(64, 64, 3, groups=64), torch.nn.Conv2d(64, 96, 1), torch.nn.Conv2d(96, 8, 18)]
    model = amp.decorate(torch.nn.Sequential(*layers), amp.Policy("O2", "float16"))
    (x,) = channels_last([(4, 64, 20, 20)], torch.float16)

    def gradients(forward):
        return torch.autograd.grad(forward(x).float().square().sum(), list(model.parameters()))

    eager = gradients(model)
    assert_identical(gradients(torch.compile(model, backend="aot_eager", fullgraph=True)), eager)
    monkeypatch.setattr(first_use, "verdicts", {})
    monkeypatch.setattr(native, "library", native.library.__wrapped__)
    monkeypatch.setattr(native, "_functions", {})
    monkeypatch.setattr(pointwise, "_kernel", pointwise._kernel.__wrapped__)
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.warns(first_use.KernelFallbackWarning, match="no C compiler"):
        portable = gradients(model)
    assert list(first_use.verdicts.values()) == [False, False]
    for ours, theirs in zip(eager, portable, strict=True):
        assert (ours - theirs).float().norm() <= torch.finfo(torch.float16).eps * theirs.float().norm()


SIDES = st.one_of(st.integers(1, 20), st.sampled_from([255, 265, 401, 530, 1100]))


@needs_avx2
@given(SIDES, SIDES, SIDES, st.booleans(), st.booleans(), st.sampled_from(LOW_DTYPES))
def test_its_product_is_exact_on_whole_numbers_for_any_shape_and_layout(m, n, k, turn_a, turn_b, dtype):
    a, b, bias = (torch.randint(-3, 4, shape).to(dtype) for shape in ((m, k), (k, n), (n,)))
    expected = (a.float() @ b.float() + bias).to(dtype)
    a, b = (each.mT.contiguous().mT if turn else each for each, turn in ((a, turn_a), (b, turn_b)))
    pointwise._native(a * torch.nan, b * torch.nan, None)  # Nothing that it leaves behind may show.
    assert torch.equal(pointwise._native(a, b, bias), expected)


@needs_avx2
def test_its_product_does_not_depend_on_the_threads():
    a, b, threads, results = (
        torch.randn(3000, 300).half(),
        torch.randn(3000, 50).half(),
        torch.get_num_threads(),
        [],
    )
    for count in (1, 3, threads):
        torch.set_num_threads(count)
        results.append(pointwise.matmul(a.mT, b, None))
    assert torch.equal(results[0], results[1])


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
