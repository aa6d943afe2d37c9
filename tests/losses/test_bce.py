import pytest
import torch
import torch.nn.functional as F

from tests.support import DTYPES, LOW_DTYPES, assert_matches, numbers, paddle
from trainer import amp, losses

NAMES = ["binary_cross_entropy", "binary_cross_entropy_with_logits"]


def operands(name, shape, dtype):
    x = torch.randn(shape) * 4
    return (x if "logits" in name else (x / 2).sigmoid().clamp(0.01, 0.99)).to(dtype), torch.rand(shape).to(
        dtype
    )


def compare_with_float64(name, device, x, y, reduction="mean", **weights):
    ours = [tensor.to(device).detach().requires_grad_() for tensor in (x, y)]
    exact = [tensor.double().requires_grad_() for tensor in (x, y)]
    loss = getattr(losses, name)(*ours, reduction=reduction, **{k: w.to(device) for k, w in weights.items()})
    expected = getattr(F, name)(*exact, reduction=reduction, **{k: w.double() for k, w in weights.items()})
    upstream = torch.rand(expected.shape) + 0.5
    loss.backward(upstream.to(device))
    expected.backward(upstream.double())
    assert loss.dtype == torch.float32
    assert_matches(loss, expected)
    for got, want in zip(ours, exact, strict=True):
        assert got.grad.dtype == got.dtype
        assert_matches(got.grad, want.grad)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (2, 1024), (3, 5, 157)])
def test_matches_float64(loss_device, name, dtype, reduction, shape):
    compare_with_float64(name, loss_device, *operands(name, shape, dtype), reduction)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("shape", [(), (157,), (5, 1), (1, 157), (5, 157), (3, 5, 157)])
def test_weights_broadcast(loss_device, name, reduction, shape):
    weights = {key: torch.rand(shape) + 0.5 for key in ["weight", "pos_weight"][: 1 + ("logits" in name)]}
    compare_with_float64(name, loss_device, *operands(name, (3, 5, 157), torch.float16), reduction, **weights)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("view", [lambda t: t.T, lambda t: t[::2, 1:], lambda t: t.flatten()[1:]])
def test_strided_and_misaligned_inputs(loss_device, name, view):
    x, y = (view(tensor.to(loss_device)) for tensor in operands(name, (40, 67), torch.bfloat16))
    loss = getattr(losses, name)(x.requires_grad_(), y, reduction="none")
    exact = x.detach().double().requires_grad_()
    expected = getattr(F, name)(exact, y.double(), reduction="none")
    (loss.sum() + expected.sum()).backward()
    assert_matches(loss, expected)
    assert_matches(x.grad, exact.grad)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_nan_gives_nan(loss_device, name, dtype):
    x = torch.tensor([torch.nan, torch.nan, 0.5], dtype=dtype, device=loss_device, requires_grad=True)
    loss = getattr(losses, name)(x, x.new_tensor([0, 1, 1]), reduction="none")
    loss.sum().backward()
    assert loss.isnan().tolist() == x.grad.isnan().tolist() == [True, True, False]


def test_extreme_logits_keep_their_relative_precision(loss_device):
    x = torch.tensor([-60000, -80, -20, 20, 80, 60000.0] * 2, device=loss_device)
    y = torch.tensor([0.0] * 6 + [1.0] * 6, device=loss_device)
    exact = torch.logaddexp(x.double() * (1 - 2 * y), x.new_zeros(()))
    # The error of exp grows with its argument.
    assert_matches(losses.binary_cross_entropy_with_logits(x, y, reduction="none"), exact, 80, scale=0)


@pytest.mark.parametrize("case", paddle("bce_loss")["elementwise"], ids=lambda case: case["dtype"])
def test_edge_probabilities_match_paddle(loss_device, case):
    dtype = getattr(torch, case["dtype"])
    x, y, upstream = (numbers(case[key], dtype).to(loss_device) for key in ("x", "label", "upstream_grad"))
    loss = losses.binary_cross_entropy(x.requires_grad_(), y, reduction="none")
    loss.backward(upstream.to(loss.dtype))
    # Paddle takes the log of a rounded 1 - x, which costs it up to one fp32 step near x = 0.
    assert_matches(loss.to(dtype), numbers(case["loss"], dtype), scale=1 / 16)
    assert_matches(x.grad, numbers(case["x_grad"], dtype), scale=0)


@pytest.mark.parametrize("case", paddle("bce_loss")["weighted"], ids=lambda case: case["reduction"])
def test_weighted_loss_matches_paddle(loss_device, case):
    x, y, weight = (torch.tensor(case[key], device=loss_device) for key in ("x", "label", "weight"))
    loss = losses.binary_cross_entropy(x.requires_grad_(), y, weight, reduction=case["reduction"])
    loss.backward()
    assert_matches(loss, torch.tensor(case["loss"]))
    assert_matches(x.grad, torch.tensor(case["x_grad"]))


MULTI_LABEL = [case for case in paddle("losses")["cases"] if case["labels"] == "multi_hot"]


@pytest.mark.parametrize("case", MULTI_LABEL, ids=lambda case: str(case["settings"]))
def test_multi_label_loss_matches_paddleclas(loss_device, case):
    reference, settings = paddle("losses"), case["settings"]
    logits = torch.tensor(reference["logits"], device=loss_device, requires_grad=True)
    module = losses.BinaryCrossEntropy(
        label_smoothing=settings["epsilon"] or 0, sum_classes=settings["size_sum"]
    )
    loss = module(logits, logits.new_tensor(reference["labels"]["multi_hot"]))
    loss.backward()
    assert_matches(loss, torch.tensor(case["value"]))
    assert_matches(logits.grad, torch.tensor(case["logits_grad"]))


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("dtype", LOW_DTYPES)
@pytest.mark.parametrize(
    "function", [losses.binary_cross_entropy, F.binary_cross_entropy], ids=["ours", "torch"]
)
def test_probabilities_at_the_edges_work_under_a_policy(loss_device, level, dtype, function):
    x = torch.tensor([0, 1e-7, 0.5, 1] * 2, device=loss_device).to(dtype).requires_grad_()
    y = torch.tensor([0.0] * 4 + [1.0] * 4, device=loss_device)
    with amp.auto_cast(amp.Policy(level, dtype)):
        loss = function(x, y, reduction="none")
    loss.sum().backward()
    assert_matches(loss, F.binary_cross_entropy(x.double(), y.double(), reduction="none"), scale=0)
    assert x.grad[0] == x.grad[7] == 0
    assert_matches(x.grad[3:5], torch.tensor([1e12, -1e12]))


def test_integer_and_boolean_targets_are_read_as_numbers(loss_device):
    x, y = torch.randn(9, device=loss_device), torch.rand(9, device=loss_device) > 0.5
    for target in (y, y.long()):
        loss = losses.binary_cross_entropy_with_logits(x, target)
        assert_matches(loss, F.binary_cross_entropy_with_logits(x.double(), y.double()))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input": torch.tensor([0.5, 1.5])}, r"probabilities in \[0, 1\]"),
        ({"target": torch.ones(3)}, "target has shape"),
        ({"weight": torch.ones(2, 2)}, "does not broadcast"),
        ({"weight": torch.ones(2, requires_grad=True)}, "no gradient for its weights"),
        ({"reduction": "average"}, "reduction must be"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        losses.binary_cross_entropy(**{"input": torch.rand(2), "target": torch.ones(2), **arguments})
