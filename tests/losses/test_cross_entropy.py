import inspect

import pytest
import torch
import torch.nn.functional as F

from tests.support import DTYPES, assert_matches, paddle, pairwise
from trainer import losses
from trainer.kernels.losses import loss_ops

REDUCTIONS = ["none", "mean", "sum"]


def compare_with_float64(device, logits, target, weight=None, **options):
    soft = target.is_floating_point()
    ours = logits.to(device).detach().requires_grad_(), target.to(device).detach().requires_grad_(soft)
    exact = logits.double().requires_grad_(), target.double().requires_grad_() if soft else target
    loss = losses.cross_entropy(*ours, None if weight is None else weight.to(device), **options)
    expected = F.cross_entropy(*exact, None if weight is None else weight.double(), **options)
    upstream = torch.rand(expected.shape) + 0.5
    loss.backward(upstream.to(device))
    expected.backward(upstream.double())
    assert (loss.dtype, ours[0].grad.dtype) == (torch.float32, logits.dtype)
    assert_matches(loss, expected)
    assert_matches(ours[0].grad, exact[0].grad)
    if soft:
        assert_matches(ours[1].grad, exact[1].grad)


def compare_on_random_logits(device, dtype, reduction, labels, extras, shape):
    """`extras` adds smoothing, class weights and ignored rows."""
    rows, classes = shape
    target = torch.randint(classes, (rows,)) if labels == "hard" else torch.rand(shape).softmax(1)
    options = {"weight": torch.rand(classes) + 0.5, "label_smoothing": 0.12} if extras else {}
    if extras and labels == "hard":
        target[1::3] = -100
    compare_with_float64(device, (torch.randn(shape) * 3).to(dtype), target, reduction=reduction, **options)


@pytest.mark.parametrize("labels", ["hard", "soft"])
@pairwise(dtype=DTYPES, reduction=REDUCTIONS, extras=[False, True], shape=[(131, 3), (5, 1000), (3, 2051)])
def test_matches_float64(loss_device, dtype, reduction, labels, extras, shape):
    compare_on_random_logits(loss_device, dtype, reduction, labels, extras, shape)


@pairwise(dtype=DTYPES, reduction=REDUCTIONS, labels=["hard", "soft"], extras=[False, True])
def test_an_empty_batch_matches_float64(loss_device, dtype, reduction, labels, extras):
    compare_on_random_logits(loss_device, dtype, reduction, labels, extras, (0, 5))


def test_a_class_can_be_the_ignored_index(loss_device):
    compare_with_float64(loss_device, torch.randn(9, 4), torch.arange(9) % 4, ignore_index=2)


@pytest.mark.parametrize("shape", [(6,), (2, 6, 5), (2, 6, 3, 4)])
def test_unbatched_and_spatial_inputs(loss_device, shape):
    logits, class_dim = torch.randn(shape).half(), min(1, len(shape) - 1)
    for target in (torch.randn(shape).argmax(class_dim), torch.randn(shape).softmax(class_dim)):
        compare_with_float64(loss_device, logits, target, reduction="none")


def test_strided_inputs(loss_device):
    compare_with_float64(loss_device, torch.randn(7, 10).T, torch.randint(7, (20,))[::2], torch.rand(14)[::2])


def test_huge_and_masked_logits(loss_device):
    logits = torch.tensor([[60000, 59968, -60000], [1, -torch.inf, 2]], dtype=torch.float16)
    compare_with_float64(loss_device, logits, torch.tensor([1, 0]), reduction="none")


def test_nan_gives_nan_in_its_row_only(loss_device):
    logits = torch.tensor([[0, torch.nan, 1], [0, 1, 2]], device=loss_device, requires_grad=True)
    loss = losses.cross_entropy(logits, torch.tensor([0, 0], device=loss_device), reduction="none")
    loss.sum().backward()
    assert loss.isnan().tolist() == [True, False]
    assert logits.grad.isnan().tolist() == [[True] * 3, [False] * 3]


def test_the_mean_of_ignored_rows_is_nan_with_no_gradient_as_in_torch(loss_device):
    compare_with_float64(loss_device, torch.randn(3, 4), torch.full((3,), -100))


def test_a_label_out_of_range_is_refused_on_a_cpu():
    with pytest.raises(IndexError, match="label 4 is out of range for 4 classes"):
        losses.cross_entropy(torch.randn(2, 4), torch.tensor([1, 4]))


def test_a_label_out_of_range_gives_nan_where_it_cannot_be_checked(loss_device):
    logits, target = torch.randn(3, 4, device=loss_device), torch.tensor([1, 4, -1], device=loss_device)
    rows, _ = loss_ops._run("cross_entropy", "forward", logits, target, logits[0].abs(), 0.0, -100)
    assert rows.isnan().tolist() == [False, True, True]


CASES = [case for case in paddle("losses")["cases"] if case["loss"] == "CELoss"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['labels']}-{case['settings']}")
def test_matches_paddleclas(loss_device, case):
    reference, settings = paddle("losses"), case["settings"]
    logits = torch.tensor(reference["logits"], device=loss_device, requires_grad=True)
    target = torch.tensor(reference["labels"][case["labels"]], device=loss_device).squeeze(1)
    if case["labels"] == "soft" and not settings["epsilon"]:
        # Exception: without smoothing, PaddleClas puts soft labels through a softmax. We use them as given.
        target = target.softmax(1)
    loss = losses.cross_entropy(
        logits, target, label_smoothing=settings["epsilon"] or 0, reduction=settings.get("reduction", "mean")
    )
    loss.backward()
    assert_matches(loss, torch.tensor(case["value"]))
    assert_matches(logits.grad, torch.tensor(case["logits_grad"]))


@pytest.mark.parametrize(
    "name", ["cross_entropy", "binary_cross_entropy", "binary_cross_entropy_with_logits"]
)
def test_arguments_are_those_of_torch(name):
    ours, stock = (inspect.signature(getattr(module, name)).parameters.values() for module in (losses, F))
    assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in stock]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_kernels_are_well_formed_library_ops(dtype):
    x = torch.rand(4, 5).to(dtype).requires_grad_()
    calls = [
        (loss_ops.cross_entropy, (x, torch.arange(4), None, 0.1, -100)),
        (loss_ops.bce, (x, torch.rand(4, 5), torch.rand(5), None, False, True)),
        (loss_ops.bce, (x, torch.rand(4, 5), None, torch.rand(5), True, False)),
    ]
    for op, arguments in calls:
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}
