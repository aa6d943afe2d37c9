import pytest
import torch
from timm.loss import AsymmetricLossMultiLabel

from tests.support import DTYPES, assert_matches
from trainer import losses
from trainer.config.losses import AsymmetricLoss, BceLoss
from trainer.engine.objective import build_loss


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("gamma_pos", "gamma_neg", "margin"), [(1, 4, 0.05), (0, 2, 0.0)])
def test_the_asymmetric_loss_matches_timms(dtype, gamma_pos, gamma_neg, margin):
    logits, target = (3 * torch.randn(8, 5)).to(dtype).requires_grad_(), torch.randint(2, (8, 5)).double()
    exact_logits = logits.detach().double().requires_grad_()
    theirs = AsymmetricLossMultiLabel(gamma_neg, gamma_pos, margin, disable_torch_grad_focal_loss=True)
    exact = sum(theirs(row[None], labels[None]) for row, labels in zip(exact_logits, target, strict=True)) / 8
    loss = losses.Asymmetric(gamma_pos, gamma_neg, margin, sum_classes=True)(logits, target.float())
    (loss + exact).backward()
    assert loss.dtype == torch.float32
    assert_matches(loss, exact)
    assert_matches(logits.grad, exact_logits.grad)


@pytest.mark.parametrize("margin", [0.0, 0.05])
def test_the_asymmetric_loss_pushes_back_on_a_confident_mistake(margin):
    logits = torch.tensor([[-200.0, 200.0, 200.0]], requires_grad=True)
    losses.Asymmetric(margin=margin, sum_classes=True)(logits, torch.tensor([[1.0, 0.0, 1.0]])).backward()
    assert logits.grad.tolist() == [[-1, 0 if margin else 1, 0]]


def test_without_discounts_the_asymmetric_loss_is_bce():
    logits, labels = torch.randn(8, 3), torch.randint(3, (8,))
    shared = {"label_smoothing": 0.1, "class_weights": (1.0, 2.0, 0.5)}
    plain = build_loss(AsymmetricLoss(gamma_pos=0, gamma_neg=0, margin=0, **shared), 3)
    assert_matches(plain(logits, labels), build_loss(BceLoss(**shared), 3)(logits, labels))


@pytest.mark.parametrize("as_indices", [False, True])
def test_rarity_comes_from_the_whole_split(as_indices):
    split = torch.tensor([0, 0, 0, 1])
    split = split if as_indices else torch.eye(2)[split]
    loss = build_loss(BceLoss(weight_by_rarity=True, class_weights=(1.0, 3.0)), 2, split)
    weight = torch.tensor([[0.25, 0.25], [0.75, 0.75]]).exp() * torch.tensor([1.0, 3.0])
    logits = torch.randn(2, 2)
    exact = torch.nn.functional.binary_cross_entropy_with_logits(logits, torch.eye(2), weight)
    assert_matches(loss(logits, split[2:]), exact)
