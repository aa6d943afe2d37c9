"""The faster ways that training takes on a CPU give what float64 gives, rounded once."""

import copy
import os
import shutil

import pytest
import timm
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.amp.test_fp32_accumulate import assert_rounds_once, channels_last, needs_avx2, spy_on
from tests.amp.test_fp32_accumulate import no_native_matmul as no_native_matmul
from tests.support import DTYPES, LOW_DTYPES, assert_identical, assert_matches
from trainer import amp
from trainer.amp import fp32_convolution
from trainer.kernels import first_use, native
from trainer.kernels.cpu import activations, attention, convolution, patches, winograd
from trainer.kernels.cpu.geometry import Geometry

CONVOLUTIONS = {
    "winograd": ((5, 40, 15, 18), (35, 40, 3, 3), 1, 1, 1),
    "winograd, deep": ((2, 512, 10, 11), (24, 512, 3, 3), 1, (0, 2), 1),
    "strided": ((5, 20, 31, 29), (33, 20, 3, 3), 2, 1, 1),
    "stem": ((3, 3, 65, 70), (24, 3, 7, 7), 2, 3, 1),
    "dilated": ((3, 20, 21, 21), (24, 20, 3, 3), 1, 2, 2),
    "patches": ((9, 3, 64, 64), (48, 3, 16, 16), 16, 0, 1),
}


@pytest.mark.parametrize("dtype", LOW_DTYPES)
@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_a_dense_convolution(monkeypatch, name, dtype, layout):
    monkeypatch.setattr(first_use, "verdicts", {})
    images, weight, *geometry = CONVOLUTIONS[name]
    operands = [torch.randn(shape).to(dtype).to(memory_format=layout) for shape in (images, weight)]
    assert winograd.is_faster(*operands, Geometry(*map(nn.modules.utils._pair, geometry))) == (
        "winograd" in name
    )

    def call(*given):
        result = F.conv2d(*given, *geometry)
        assert result.is_contiguous(memory_format=layout)
        return result.mul_(1)

    assert_rounds_once(call, [*operands, torch.randn(weight[0]).to(dtype)], dtype)
    assert first_use.verdicts == {("convolution", dtype): True}


def exact_gradients(grad, x, weight, geometry):
    wide = [each.double() for each in (grad, x, weight)]
    return torch.ops.aten.convolution_backward(*wide, None, *geometry, False, [0, 0], 1, [True, True, False])[
        :2
    ]


AXES = st.tuples(
    st.integers(1, 12), st.integers(1, 5), st.integers(1, 3), st.integers(0, 4), st.integers(1, 2)
)
AXES = AXES.filter(lambda axis: axis[0] + 2 * axis[3] > (axis[1] - 1) * axis[4])


@given(AXES, AXES, st.sampled_from([1, 3, 8, 13]), st.sampled_from(DTYPES), st.sampled_from([3, 1024]))
def test_the_patches_are_exact_on_whole_numbers_for_any_geometry(down, across, channels, dtype, rows):
    size, kernel, *geometry = map(list, zip(down, across, strict=True))
    geometry = Geometry(*geometry)
    x, weight = (
        each.round() for each in channels_last([(2, channels, *size), (5, channels, *kernel)], dtype)
    )
    grad = geometry.empty_result(x, weight).random_(-3, 4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(patches, "_FEWEST_ROWS", rows)
        patch.setattr(patches, "_VALUES", 0)
        actual = patches.weight_gradient(grad, x, weight, geometry)
    assert torch.equal(actual, exact_gradients(grad, x, weight, geometry)[1].to(dtype))


SIDES = st.tuples(st.integers(3, 13), st.integers(0, 2))


@settings(max_examples=50)
@given(
    SIDES,
    SIDES,
    st.integers(8, 27),
    st.integers(8, 27),
    st.sampled_from(LOW_DTYPES),
    st.sampled_from([3, 384]),
)
def test_winograd_takes_any_size_padding_and_channels(down, across, channels, filters, dtype, rows):
    size, padding = map(list, zip(down, across, strict=True))
    geometry = Geometry([1, 1], padding, [1, 1])
    x, weight = channels_last([(2, channels, *size), (filters, channels, 3, 3)], dtype)
    grad = geometry.empty_result(x, weight).normal_()
    for_x, for_weight = exact_gradients(grad, x, weight, geometry)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "_FEWEST_ROWS", rows)
        patch.setattr(winograd, "_VALUES", 0)
        assert_matches(
            winograd.forward(x, weight, None, geometry),
            F.conv2d(x.double(), weight.double(), None, *geometry),
        )
        assert_matches(winograd.input_gradient(grad, weight, geometry), for_x)
        assert_matches(winograd.weight_gradient(grad, x, weight, geometry), for_weight)


def test_an_overflow_shows_in_winograd_and_evaluation_keeps_torchs_bits():
    layer = amp.decorate(nn.Conv2d(32, 32, 3), amp.Policy("O2", "float16"))
    (x,) = channels_last([(4, 32, 16, 16)], torch.float16)
    with torch.no_grad():
        assert torch.equal(layer(x), F.conv2d(x.float(), layer.weight.float(), layer.bias.float()).half())
    nn.init.ones_(layer.weight)
    assert layer(torch.full_like(x, 300)).isposinf().all()
    x[1, 2, 3, 4] = torch.inf
    assert layer(x).isfinite().flatten(1).all(1).tolist() == [True, False, True, True]


def test_the_fp32_trainer_gets_the_weight_gradient(monkeypatch):
    calls, fast = spy_on(monkeypatch, convolution.Convolution), nn.Conv2d(20, 24, 3)
    exact, x = copy.deepcopy(fast).double(), torch.randn(4, 20, 20, 20)
    fp32_convolution.install(fast)
    fast(x).square().sum().backward()
    exact(x.double()).square().sum().backward()
    assert calls
    assert_matches(fast.weight.grad, exact.weight.grad)


@needs_avx2
@pytest.mark.parametrize("dtype", LOW_DTYPES)
def test_a_linear_layer(monkeypatch, dtype):
    monkeypatch.setattr(first_use, "verdicts", {})
    operands = [torch.randn(shape).to(dtype) for shape in ((7, 75, 130), (67, 130), (67,))]
    assert_rounds_once(lambda x, *rest: F.linear(x.transpose(0, 1), *rest).mul_(1), operands, dtype)
    assert list(first_use.verdicts.values()) == [True]


@needs_avx2
@pytest.mark.parametrize("dtype", LOW_DTYPES)
@pytest.mark.parametrize(("queries", "keys", "width"), [(197, 197, 64), (230, 49, 20), (1, 1030, 100)])
def test_attention(monkeypatch, dtype, queries, keys, width):
    calls = spy_on(monkeypatch, attention.Attention)
    operands = [torch.randn(4, tokens, 3, width).to(dtype) for tokens in (queries, keys, keys)]
    assert_rounds_once(
        lambda *x: F.scaled_dot_product_attention(*(each.transpose(1, 2) for each in x)), operands, dtype
    )
    assert calls


@needs_avx2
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
def test_a_pass_over_activations(monkeypatch, name, dtype):
    calls = spy_on(
        monkeypatch, activations._MeanOfPixels if name in ("mean", "pool") else activations._Activation
    )
    (x,) = channels_last([(5, 29, 31, 33)], dtype)
    assert_rounds_once(lambda x: PASSES[name](x * 4), [x], dtype)
    assert calls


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


def test_the_kernels_are_sound_without_any_vector_extension(monkeypatch):
    """That is the code which other processors get."""
    monkeypatch.setattr(native, "_TUNINGS", ([],))
    monkeypatch.setattr(native, "library", native.library.__wrapped__)
    monkeypatch.setattr(native, "_functions", {})
    monkeypatch.setattr(first_use, "verdicts", {})
    x = torch.rand(300, 100, requires_grad=True)
    for dtype in LOW_DTYPES:
        layers = nn.Sequential(nn.Conv2d(32, 32, 3), nn.Conv2d(32, 32, 3, groups=32), nn.SiLU())
        amp.decorate(layers, amp.Policy("O2", dtype))(*channels_last([(5, 32, 36, 36)], dtype))
        with amp.auto_cast(amp.Policy("O2", dtype)):
            F.cross_entropy(x.to(dtype), x.argmax(1))
    assert list(first_use.verdicts.values()) == [True] * 8


def test_a_build_is_kept_until_its_source_changes(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(native, "_FOLDER", tmp_path)
    kept, answers = tmp_path / "ampclas/kernels", []
    (tmp_path / "answer.c").write_text('#include "answer.h"\nint answer(void) { return ANSWER; }\n')
    for value in (1, 1, 2):
        (tmp_path / "answer.h").write_text(f"#define ANSWER {value}\n")
        answers.append(
            (
                native.library.__wrapped__("answer").answer(),
                {os.lstat(each).st_ino for each in kept.iterdir()},
            )
        )
    assert [(value, len(files)) for value, files in answers] == [(1, 1), (1, 1), (2, 2)]
    assert answers[0] == answers[1]
    shutil.rmtree(kept)
    kept.touch()  # Now nothing can be kept.
    (tmp_path / "answer.h").write_text("#define ANSWER 3\n")
    assert native.library.__wrapped__("answer").answer() == 3
