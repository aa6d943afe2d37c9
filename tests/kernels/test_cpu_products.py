"""The C kernels' convolutions and products for any shape, on each build that this processor can run."""

import contextlib
import ctypes
import mmap
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.conftest import PROCESSORS, acting_as
from tests.support import DTYPES, LOW_DTYPES, assert_matches
from trainer.kernels import native
from trainer.kernels.cpu import depthwise, direct, linear, winograd
from trainer.kernels.cpu.geometry import Geometry
from trainer.kernels.cpu.torch_convolution import ByTorch

BUILDS = st.sampled_from([name for name in PROCESSORS if name != "amx"])


def fenced(size):
    """Bytes that read as NaN in every dtype. Where the system allows, a step past their end crashes."""
    pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, pages + mmap.PAGESIZE), dtype=torch.uint8)[:pages].fill_(255)
    if sys.platform != "win32":
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + pages), mmap.PAGESIZE, 0) == 0
    return memory[pages - size :]


@contextlib.contextmanager
def strictly_as(build):
    """A kernel gets just the memory that it asks for, full of NaN."""

    def grow(host):
        host.buffer = fenced(-(-host.needed // 128) * 128)
        host.memory, host.capacity = host.buffer.data_ptr(), host.needed

    class Forgetful:
        def __setattr__(self, name, value):
            pass

    with acting_as(build), pytest.MonkeyPatch.context() as patch:
        patch.setattr(native.Host, "grow", grow)
        patch.setattr(native, "_per_thread", Forgetful())
        yield


def whole_numbers(dtype, *shape):
    """With the last index but one fastest if there are four, as in channels_last."""
    order = (shape[0], *shape[2:], shape[1]) if len(shape) == 4 else shape
    values = fenced(torch.Size(shape).numel() * dtype.itemsize).view(dtype).view(order).random_(-3, 4)
    return values.movedim(3, 1) if len(shape) == 4 else values


def all_directions(kernel, build, dtype, images, weight, geometry):
    """Pairs of the kernel's result and the exact one."""
    x, weight, bias = (whole_numbers(dtype, *shape) for shape in (images, weight, weight[:1]))
    grad = whole_numbers(dtype, *geometry.empty_result(x, weight).shape)
    calls = {
        "forward": (x, weight, bias),
        "input_gradient": (grad, x, weight),
        "weight_gradient": (grad, x, weight),
    }
    with strictly_as(build):
        for name, operands in calls.items():
            exact = getattr(ByTorch(torch.float64), name)(*(each.double() for each in operands), geometry)
            yield getattr(kernel, name)(*operands, geometry), exact


def axes(longest):
    """A size, taps, stride, padding and dilation."""
    small = [st.integers(1, 7), st.sampled_from([1, 1, 2, 3]), st.integers(0, 4), st.sampled_from([1, 1, 2])]
    return st.tuples(st.integers(1, longest), *small).filter(lambda a: a[0] + 2 * a[3] > (a[1] - 1) * a[4])


WIDTHS = st.sampled_from([1, 3, 8, 21, 70])


@settings(max_examples=200)
@given(BUILDS, st.sampled_from(DTYPES), axes(12), axes(12), WIDTHS, WIDTHS, st.sampled_from([1, 1, 3]))
def test_a_direct_convolution_is_exact_on_whole_numbers(
    build, dtype, down, across, channels, filters, groups
):
    size, taps, *geometry = zip(down, across, strict=True)
    shapes = (2, channels * groups, *size), (filters * groups, channels, *taps)
    for actual, exact in all_directions(direct, build, dtype, *shapes, Geometry(*geometry, groups)):
        assert torch.equal(actual, exact.to(dtype))


@settings(max_examples=200)
@given(
    BUILDS,
    st.sampled_from(LOW_DTYPES),
    axes(20),
    axes(35),
    st.sampled_from([1, 1, 2, 4, 8]),
    st.sampled_from([2, 7, 37]),
)
def test_a_depthwise_convolution_is_exact_on_whole_numbers(build, dtype, down, across, members, groups):
    size, taps, *geometry = zip(down, across, strict=True)
    shapes = (2, members * groups, *size), (members * groups, members, *taps)
    for actual, exact in all_directions(depthwise, build, dtype, *shapes, Geometry(*geometry, groups)):
        assert torch.equal(actual, exact.to(dtype))


SIDES = st.tuples(st.integers(3, 13), st.integers(0, 3))
CHANNELS = st.sampled_from([16, 19, 40, 135])


@given(BUILDS, st.sampled_from(LOW_DTYPES), SIDES, SIDES, CHANNELS, CHANNELS, st.sampled_from([1, 1, 2]))
def test_winograd_takes_any_size_padding_and_channels(build, dtype, down, across, channels, filters, groups):
    size, padding = zip(down, across, strict=True)
    shapes = (3, channels * groups, *size), (filters * groups, channels, 3, 3)
    for actual, exact in all_directions(
        winograd, build, dtype, *shapes, Geometry((1, 1), padding, (1, 1), groups)
    ):
        assert_matches(actual, exact)


@pytest.mark.parametrize(("kernel", "groups"), [(direct, 1), (direct, 2), (winograd, 1), (depthwise, 20)])
@pytest.mark.parametrize("build", [name for name in PROCESSORS if name != "amx"])
def test_a_weights_gradient_is_summed_over_slices_of_many_pixels(build, kernel, groups):
    shapes, geometry = ((5, 20, 61, 63), (20, 20 // groups, 3, 3)), Geometry((1, 1), (1, 1), (1, 1), groups)
    for actual, exact in all_directions(kernel, build, torch.bfloat16, *shapes, geometry):
        assert_matches(actual, exact)


LENGTHS = st.one_of(st.integers(1, 20), st.sampled_from([255, 290, 530]))


@given(
    BUILDS,
    st.sampled_from(LOW_DTYPES),
    LENGTHS,
    LENGTHS,
    LENGTHS | st.just(4101),
    st.booleans(),
    st.booleans(),
)
def test_a_product_is_exact_on_whole_numbers_for_any_shape_and_layout(build, dtype, m, n, k, turn_a, turn_b):
    a = whole_numbers(dtype, k, m).mT if turn_a else whole_numbers(dtype, m, k)
    b = whole_numbers(dtype, n, k).mT if turn_b else whole_numbers(dtype, k, n)
    bias = whole_numbers(dtype, n)
    with strictly_as(build):
        assert torch.equal(linear._by_c(a, b, bias), (a.float() @ b.float() + bias).to(dtype))


@pytest.mark.parametrize("dtype", LOW_DTYPES)
def test_every_value_is_read_and_rounded_as_torch_does(processor, dtype):
    values = torch.arange(2**16).to(torch.int16).view(dtype)[:, None]
    factors = torch.tensor([[1, 1.5, 0.37, 2**-9, 300]], dtype=dtype)
    actual, expected = linear._by_c(values, factors, None), values * factors
    # The processor's own bfloat16 instructions take subnormal numbers for zero.
    normal = torch.minimum(values.abs(), expected.abs()).float().nan_to_num(1) >= 2**-125
    torch.testing.assert_close(actual[normal], expected[normal], rtol=0, atol=0, equal_nan=True)
