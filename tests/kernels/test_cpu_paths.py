"""The faster ways that training takes on a CPU give what float64 gives, rounded once."""

import copy

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.amp.test_fp32_accumulate import assert_rounds_once, channels_last, spy_on
from tests.amp.test_fp32_accumulate import no_native_matmul as no_native_matmul
from tests.support import LOW_DTYPES, assert_identical, assert_matches
from trainer import amp
from trainer.amp import fp32_convolution
from trainer.kernels import first_use, native
from trainer.kernels.cpu import activations, attention, convolution, norms, pooling

# The shapes of the input and weight, then the stride, padding, dilation and groups.
CONVOLUTIONS = {
    "winograd": ((5, 72, 15, 18), (67, 72, 3, 3), 1, 1, 1, 1),
    "winograd, deep": ((2, 512, 18, 14), (72, 512, 3, 3), 1, (0, 2), 1, 1),
    "strided": ((5, 20, 31, 29), (33, 20, 3, 3), 2, 1, 1, 1),
    "stem": ((3, 3, 65, 70), (24, 3, 7, 7), 2, 3, 1, 1),
    "dilated": ((3, 20, 21, 21), (24, 20, 3, 3), 1, 2, 2, 1),
    "patches": ((9, 3, 64, 64), (48, 3, 16, 16), 16, 0, 1, 1),
    "pointwise": ((3, 41, 23, 25), (67, 41, 1, 1), 1, 0, 1, 1),
    "grouped": ((3, 48, 13, 15), (40, 24, 3, 3), 1, 1, 1, 2),
    "depthwise": ((3, 58, 23, 25), (58, 1, 5, 5), 2, 2, 1, 58),
    "depthwise, in groups of four": ((3, 40, 13, 15), (40, 4, 3, 3), 1, 1, 1, 10),
}


@pytest.mark.parametrize("dtype", LOW_DTYPES)
@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_a_convolution(monkeypatch, name, dtype, layout):
    monkeypatch.setattr(first_use, "verdicts", {})
    images, weight, *geometry = CONVOLUTIONS[name]
    operands = [torch.randn(shape).to(dtype).to(memory_format=layout) for shape in (images, weight)]

    def call(*given):
        result = F.conv2d(*given, *geometry)
        assert result.is_contiguous(memory_format=layout)
        return result.mul_(1)

    assert_rounds_once(call, [*operands, torch.randn(weight[0]).to(dtype)], dtype)
    kernel = name.split(",")[0] if name.startswith(("winograd", "depthwise")) else "direct"
    assert first_use.verdicts[f"{kernel} convolution", dtype]


def test_an_overflow_shows_in_winograd():
    layer = amp.decorate(nn.Conv2d(32, 32, 3), amp.Policy("O2", "float16"))
    (x,) = channels_last([(4, 32, 18, 18)], torch.float16)
    nn.init.ones_(layer.weight)
    assert layer(torch.full_like(x, 300)).isposinf().all()
    x[1, 2, 3, 4] = torch.inf
    assert layer(x).isfinite().flatten(1).all(1).tolist() == [True, False, True, True]


@pytest.mark.parametrize("name", ["winograd", "strided", "pointwise", "depthwise"])
@pytest.mark.parametrize("dtype", LOW_DTYPES)
def test_an_images_result_is_the_same_alone_and_in_evaluation(name, dtype):
    images, weight, *geometry = CONVOLUTIONS[name]
    x, weight = channels_last([images, weight], dtype)
    with amp.auto_cast(amp.Policy("O2", dtype)):
        together = F.conv2d(x, weight.requires_grad_(), None, *geometry)
        with torch.inference_mode():
            assert torch.equal(F.conv2d(x[2:3], weight, None, *geometry), together[2:3])


LAYOUTS = {
    "channels first": lambda x: x,
    "channels last": lambda x: x.to(memory_format=torch.channels_last),
    "a slice of the channels": lambda x: x.repeat(1, 2, 1, 1).to(memory_format=torch.channels_last)[
        :, : x.shape[1]
    ],
    "transposed": lambda x: x.mT.contiguous().mT,
}
FEW = st.sampled_from([1, 2, 17])


@settings(max_examples=200)
@given(FEW, FEW, FEW, st.sampled_from([1, 3]), st.booleans(), *[st.sampled_from(list(LAYOUTS))] * 2)
def test_a_result_is_laid_out_as_torchs(channels, filters, side, taps, depthwise, of_x, of_weight):
    shape = (channels, 1) if depthwise else (filters, channels)
    x, weight = torch.randn(2, channels, side, side).half(), torch.randn(*shape, taps, taps).half()

    def layers(x, weight):
        x = F.conv2d(
            LAYOUTS[of_x](x), LAYOUTS[of_weight](weight), None, 1, taps // 2, 1, channels // shape[1]
        )
        return [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]

    expected = layers(x.float(), weight.float())
    with amp.auto_cast(amp.Policy("O2", "float16")):
        assert layers(x, weight) == expected


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (1, 0, 2, 3)])
def test_attention_is_laid_out_as_torchs(monkeypatch, order):
    calls, x = spy_on(monkeypatch, attention.Attention), torch.randn(20, 20, 20, 16).permute(order)
    with amp.auto_cast(amp.Policy("O2", "float16")):
        actual = F.scaled_dot_product_attention(x, x, x)
    assert calls
    assert actual.stride() == F.scaled_dot_product_attention(x, x, x).stride()


@pytest.mark.parametrize("name", ["resnet10t", "test_efficientnet_gn", "test_efficientnet", "test_convnext"])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_every_layer_of_a_model_keeps_torchs_layout(name, layout):
    model, seen = timm.create_model(name).to(memory_format=layout), []
    for module in model.modules():
        module.register_forward_hook(lambda _, __, out: seen.append(out.squeeze().stride()))
    x = torch.randn(8, 3, 160, 160).to(memory_format=layout)
    model(x)
    amp.decorate(model, amp.Policy("O2"))(x)
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]


def test_sizes_may_be_numpys_integers_and_operands_may_be_named():
    two, x = np.int64(2), channels_last([(4, 32, 32, 32)], torch.float16)[0].round()

    def layers(x):
        x = F.conv2d(x, torch.ones(32, 16, 1, 1), stride=two - 1, padding=two, groups=two)
        return F.max_pool2d(torch.mul(x, other=x), two)

    with amp.auto_cast(amp.Policy("O2", "float16")):
        actual = layers(x)
    assert torch.equal(actual, layers(x.float()).half())


def test_grey_images_can_be_viewed_flat_after_a_pointwise_convolution():
    layer = amp.decorate(nn.Conv2d(1, 16, 1), amp.Policy("O2"))
    assert layer(torch.randn(64, 1, 64, 64)).view(64, -1).shape == (64, 16 * 64 * 64)


@pytest.mark.parametrize("kernels", ["fast", "portable"])
def test_a_strided_pointwise_convolution_of_few_channels(monkeypatch, kernels):
    """RepVGG begins with one. On AVX-512, torch's own gradient for it corrupts the heap."""
    monkeypatch.setenv("AMPCLAS_KERNELS", kernels)
    for _ in range(5):
        operands = channels_last([(16, 3, 64, 64), (48, 3, 1, 1)], torch.float16)
        assert_rounds_once(lambda *x: F.conv2d(*x, None, 2), operands, torch.float16)


def test_the_fp32_trainer_gets_the_weight_gradient(monkeypatch):
    calls, fast = spy_on(monkeypatch, convolution.Convolution), nn.Conv2d(20, 24, 3)
    exact, x = copy.deepcopy(fast).double(), torch.randn(4, 20, 20, 20)
    fp32_convolution.install(fast)
    fast(x).square().sum().backward()
    exact(x.double()).square().sum().backward()
    assert calls
    assert_matches(fast.weight.grad, exact.weight.grad)


@pytest.mark.parametrize("dtype", LOW_DTYPES)
def test_a_linear_layer(processor, dtype):
    operands = [torch.randn(shape).to(dtype) for shape in ((7, 75, 130), (67, 130), (67,))]
    assert_rounds_once(lambda x, *rest: F.linear(x.transpose(0, 1), *rest).mul_(1), operands, dtype)
    assert first_use.verdicts["matrix product", dtype]


@pytest.mark.parametrize("dtype", LOW_DTYPES)
@pytest.mark.parametrize(("queries", "keys", "width"), [(197, 197, 64), (230, 49, 20), (1, 1030, 100)])
def test_attention(monkeypatch, processor, dtype, queries, keys, width):
    calls = spy_on(monkeypatch, attention.Attention)
    operands = [torch.randn(4, tokens, 3, width).to(dtype) for tokens in (queries, keys, keys)]
    assert_rounds_once(
        lambda *x: F.scaled_dot_product_attention(*(each.transpose(1, 2) for each in x)), operands, dtype
    )
    assert calls


def test_a_head_that_overflows_leaves_the_next_ones_sound():
    operands = torch.randn(3, 1, 6, 50, 20).half()
    operands[1, 0, 0, 7, 3] = torch.inf
    results = [attention._forward(0.2, *operands), *attention._backward(0.2, operands[0], *operands)]
    assert [each.isfinite().flatten(2).all(2)[0].tolist() for each in results] == [[False] + [True] * 5] * 4


PASSES = {
    "silu": F.silu,
    "silu in place": lambda x: F.silu(x, inplace=True),
    "mish": F.mish,
    "gelu": F.gelu,
    "gelu with tanh": lambda x: F.gelu(x, approximate="tanh"),
    "mean": lambda x: x.mean((2, 3), keepdim=True),
    "pool": lambda x: F.adaptive_avg_pool2d(x, 1).flatten(1),
}


@pytest.mark.parametrize("dtype", LOW_DTYPES)
@pytest.mark.parametrize("name", PASSES)
def test_a_pass_over_activations(monkeypatch, processor, name, dtype):
    calls = spy_on(monkeypatch, pooling.MeanOfPixels if name in ("mean", "pool") else activations._Activation)
    (x,) = channels_last([(5, 29, 31, 33)], dtype)
    assert_rounds_once(lambda x: PASSES[name](x * 1), [x * 4], dtype)
    assert calls
    with amp.auto_cast(amp.Policy("O2", dtype)):
        trained = PASSES[name](x * 4)
        with torch.inference_mode():
            assert torch.equal(PASSES[name](x * 4), trained)


@pytest.mark.parametrize("dtype", LOW_DTYPES)
def test_a_gate_for_each_channel(monkeypatch, processor, dtype):
    calls = spy_on(monkeypatch, pooling.Gate)
    assert_rounds_once(
        lambda x, gate: x * gate, channels_last([(5, 29, 31, 33), (5, 29, 1, 1)], dtype), dtype
    )
    assert calls


@pytest.mark.parametrize("dtype", LOW_DTYPES)
@pytest.mark.parametrize(
    "geometry", [(3, 2, 1), (2,), ((3, 2), (1, 2), (1, 0)), (3, 2, 0, 1, True), (2, 3, 1, 1, True), (5, 1, 2)]
)
def test_max_pooling(monkeypatch, processor, geometry, dtype):
    calls = spy_on(monkeypatch, pooling.MaxPool)
    (x,) = channels_last([(4, 29, 32, 35)], dtype)
    x = x.mul(2).round()  # Many taps tie.
    x[0, 1, :9, :9], x[1, 2, 3, 4] = -torch.inf, torch.nan
    assert_rounds_once(lambda x: F.max_pool2d(x, *geometry), [x], dtype)
    assert calls


RUNNING = torch.linspace(0.5, 2, 42)
NORMS = {
    "batch": lambda x, *rest: F.batch_norm(x, None, None, *rest, training=True),
    "frozen batch": lambda x, *rest: F.batch_norm(
        x, *[RUNNING.to(torch.promote_types(x.dtype, torch.float32))] * 2, *rest
    ),
    "batch of rows": lambda x, *rest: F.batch_norm(
        x.movedim(1, 3).flatten(0, 2), None, None, *rest, training=True
    ),
    "group": lambda x, *rest: F.group_norm(x, 6, *rest),
    "one group": lambda x, *rest: F.group_norm(x, 1, *rest),
    "layer": lambda x, *rest: F.layer_norm(x.movedim(1, 3), (42,), *rest),
}


@pytest.mark.parametrize("dtype", LOW_DTYPES)
@pytest.mark.parametrize("weights", [0, 2])
@pytest.mark.parametrize("name", NORMS)
def test_a_norm(monkeypatch, processor, name, weights, dtype):
    calls = spy_on(monkeypatch, norms.Normalize)
    (x,) = channels_last([(5, 42, 31, 23)], dtype)
    assert_rounds_once(NORMS[name], [x + 3, *torch.randn(weights, 42)], dtype)
    assert calls


def test_batch_norm_keeps_torchs_running_statistics_under_a_large_mean(processor):
    ours, exact = amp.decorate(nn.BatchNorm2d(42), amp.Policy("O2", "float16")), nn.BatchNorm2d(42).double()
    for _ in range(2):
        x = channels_last([(5, 42, 31, 23)], torch.float16)[0] + 1000
        x[:, :, 0, 0] = 990
        ours(x), exact(x.double())
    assert first_use.verdicts["norm", torch.float16]
    assert_matches(ours.running_mean, exact.running_mean)
    assert_matches(ours.running_var, exact.running_var)


def test_an_overflow_shows_in_a_norm_in_its_own_channel_alone():
    (x,) = channels_last([(5, 42, 31, 23)], torch.float16)
    x[1, 41, 3, 4] = torch.inf
    with amp.auto_cast(amp.Policy("O2", "float16")):
        assert NORMS["batch"](x).isfinite().movedim(1, 0).flatten(1).all(1).tolist() == [True] * 41 + [False]


@pytest.mark.parametrize("name", ["silu in place", "gelu", "mean"])
def test_these_can_be_differentiated_twice(name):
    layers, (x,) = (
        nn.Sequential(nn.Conv2d(16, 32, 3), nn.Linear(30, 30)),
        channels_last([(6, 16, 32, 32)], torch.half),
    )
    results = []
    for model, policy in (
        (copy.deepcopy(layers).double(), amp.Policy("O0")),
        (layers, amp.Policy("O1", "float16")),
    ):
        given = x.to(model[0].weight.dtype).requires_grad_()
        with amp.auto_cast(amp.Policy(policy.level.replace("1", "2"), "float16")):
            output = PASSES[name](model(given))
        (slope,) = torch.autograd.grad(output.double().square().sum() * 16, given, create_graph=True)
        results += torch.autograd.grad(slope.double().norm(), model[0].weight)
    assert (results[1] - results[0]).norm() < 8 * torch.finfo(torch.float16).eps * results[0].norm()


@pytest.mark.parametrize("name", ["resnet10t", "test_efficientnet", "test_vit"])
def test_a_model_repeats_its_bits_from_its_first_pass_on(name):
    """Layers learn which calls to pass by the mode, and a resumed run starts without that."""
    model = amp.decorate(timm.create_model(name).to(memory_format=torch.channels_last), amp.Policy("O2"))
    (x,) = channels_last([(8, 3, 160, 160)], torch.float32)
    with torch.no_grad():
        model(x)
    passes = [torch.autograd.grad(model(x).square().sum(), list(model.parameters())) for _ in range(2)]
    with amp.collect_operator_stats():
        counted = torch.autograd.grad(model(x).square().sum(), list(model.parameters()))
    assert_identical(passes, [counted] * 2)


def test_the_gradients_do_not_depend_on_the_threads():
    convolutions = [nn.Conv2d(3, 40, 5), nn.Conv2d(40, 64, 3), nn.Conv2d(64, 64, 3, groups=64)]
    norms = [nn.BatchNorm2d(64), nn.GroupNorm(4, 64), nn.LayerNorm(56)]
    model = nn.Sequential(*convolutions, *norms, nn.Linear(56, 300)).to(memory_format=torch.channels_last)
    amp.decorate(model, amp.Policy("O2"))
    (x,) = channels_last([(4, 3, 64, 64)], torch.float32)
    threads, results = torch.get_num_threads(), []
    for count in (1, 3):
        torch.set_num_threads(count)
        results.append(torch.autograd.grad(model(x).float().square().sum(), list(model.parameters())))
    torch.set_num_threads(threads)
    assert_identical(*results)


def test_the_products_compile_to_the_same_bits_and_have_a_portable_path(monkeypatch):
    layers = [nn.Conv2d(64, 64, 3, groups=64), nn.Conv2d(64, 96, 1), nn.Conv2d(96, 64, 3), nn.Linear(16, 8)]
    model = amp.decorate(nn.Sequential(*layers), amp.Policy("O2", "float16"))
    (x,) = channels_last([(4, 64, 20, 20)], torch.float16)

    def gradients(forward):
        return torch.autograd.grad(forward(x).float().square().sum(), [layer.weight for layer in layers])

    eager = gradients(model)
    assert_identical(gradients(torch.compile(model, backend="aot_eager", fullgraph=True)), eager)
    monkeypatch.setenv("AMPCLAS_KERNELS", "portable")
    monkeypatch.setattr(native, "_kernels", None)
    for ours, theirs in zip(eager, gradients(model), strict=True):
        assert (ours - theirs).float().norm() <= torch.finfo(torch.float16).eps * theirs.float().norm()
