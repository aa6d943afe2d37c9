"""The ridge head, against scikit-learn and against fitting again without each group."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge
from sklearn.metrics import average_precision_score, recall_score

from trainer.data.sources import ArrayImages
from trainer.features import ridge
from trainer.features.frozen import sampling_order


def blobs(counts, width=20, apart=0.6):
    """Shuffled features with their classes. The centres are the same in every call."""
    labels = torch.repeat_interleave(torch.tensor(counts))
    labels = labels[torch.randperm(len(labels))]
    centres = apart * torch.randn(len(counts), width, generator=torch.Generator().manual_seed(1))
    return 3 + centres[labels] + torch.randn(len(labels), width), labels


@pytest.mark.parametrize("group_size", [1, 4])
def test_held_out_outputs_are_those_of_fitting_again_without_the_group(group_size):
    features, labels = blobs([8, 8, 8])
    features, targets, groups = (
        features.double() / 4,
        F.one_hot(labels).double(),
        np.arange(24) % (24 // group_size),
    )
    for penalty, outputs in ridge._held_out_outputs(features, targets, groups):
        for group in set(groups):
            out = groups == group
            expected = Ridge(penalty).fit(features[~out], targets[~out]).predict(features[out])
            np.testing.assert_allclose(outputs[out], expected, atol=1e-9)


@pytest.mark.parametrize("validated", [1000, 30], ids=["few images", "more than are validated"])
def test_the_head_is_a_ridge_regression_on_all_the_images(monkeypatch, validated):
    monkeypatch.setattr(ridge, "_VALIDATED", validated)
    monkeypatch.setattr(ridge, "_BLOCK", 50)
    monkeypatch.setattr(ridge, "_PENALTIES", (0.3,))
    monkeypatch.setattr(ridge, "_SCALES", torch.tensor([7.0]).double())
    features, labels = blobs([40, 40, 40])
    head, values = ridge.fit_head(features, labels, None, 3, "top1"), features.double().numpy()
    scaled = values / (values.std(0) + abs(values.mean(0)) / 32) / 20**0.5
    expected = 7 * Ridge(0.3).fit(scaled, F.one_hot(labels)).predict(scaled)
    logits = features @ head.weight.T + head.bias
    np.testing.assert_allclose(logits, expected - expected.mean(1, keepdims=True), atol=1e-4)


def test_a_group_cannot_vouch_for_its_own_members():
    features = torch.randn(30, 200).repeat_interleave(4, 0) + 0.1 * torch.randn(120, 200)
    groups, labels = np.arange(120) // 4, torch.arange(120) // 4 % 2
    assert ridge.fit_head(features, labels, None, 2, "top1").score == 1
    assert ridge.fit_head(features, labels, groups, 2, "top1").score < 0.7


def test_rare_classes_are_found_at_little_cost(monkeypatch):
    (features, labels), (new, truth) = (blobs([600 * n, 15 * n, 15 * n], 100, 0.3) for n in (1, 5))

    def answers():
        head = ridge.fit_head(features, labels, None, 3, "top1")
        return (new @ head.weight.T + head.bias).argmax(1)

    boosted = answers()
    monkeypatch.setattr(ridge, "_BOOSTS", (0.0,))
    plain = answers()
    assert recall_score(truth, boosted, average="macro") > recall_score(truth, plain, average="macro") + 0.1
    assert (boosted == truth).float().mean() > (plain == truth).float().mean() - 0.02


def test_tags_get_scores_that_are_about_as_often_right_as_they_say():
    features, directions = torch.randn(2400, 10), torch.randn(10, 3)
    tags = (features @ directions + torch.randn(2400, 3) > torch.tensor([0, 2, 4])).float()
    head = ridge.fit_head(features[:400], tags[:400], None, 3, "map")
    scores = (features[400:] @ head.weight.T + head.bias).sigmoid()
    assert head.score == pytest.approx(average_precision_score(tags[400:], scores), abs=0.06)
    np.testing.assert_allclose(scores.mean(0), tags[400:].mean(0), atol=0.03)
    assert ((scores > 0.5) == tags[400:]).float().mean() > 0.88


def test_the_mean_average_precision_is_scikit_learns():
    logits, true = torch.randn(50, 4), torch.rand(50, 4) < 0.3
    assert ridge._mean_average_precision(logits, true) == pytest.approx(average_precision_score(true, logits))


@pytest.mark.parametrize("counts", [[1], [1, 1], [5, 0, 5], [2, 2]])
def test_a_tiny_set_a_constant_feature_and_an_empty_class_give_a_finite_head(counts):
    features, labels = blobs(counts, apart=3)
    features[:, :2] = torch.tensor([0.0, 5.0])
    head = ridge.fit_head(features, labels, None, max(2, len(counts)), "top1")
    assert head.weight.isfinite().all()
    assert torch.equal((features @ head.weight.T + head.bias).argmax(1), labels)


def test_any_start_of_the_sampling_order_has_every_class():
    labels = torch.repeat_interleave(torch.tensor([900, 90, 3]))
    order = sampling_order(ArrayImages(torch.zeros(993, 1, 1, 1), labels), 0)
    assert sorted(order) == list(range(993))
    assert labels[order[:9]].bincount().tolist() == [3, 3, 3]
    assert labels[order[:333]].bincount().tolist() == [300, 30, 3]
