import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from sklearn import metrics as oracle
from sklearn.utils.class_weight import compute_class_weight

from trainer import losses
from trainer.config.losses import CrossEntropyLoss
from trainer.config.train import Evaluation, parse_train_config
from trainer.data.loading.order import TrainingOrder, balanced_shares
from trainer.data.sources import ArrayImages
from trainer.data.transforms.pipeline import Preprocessing
from trainer.evaluation import assessment, scoring, tally, thresholds
from trainer.models.classifier import Classifier
from trainer.reporting.charts import usual_range


class Recorded(torch.nn.Module):
    """It gives the next rows of `outputs`, whatever it is shown."""

    def __init__(self, outputs):
        super().__init__()
        self.outputs, self.done = outputs, 0

    def forward(self, images):
        self.done += len(images)
        return self.outputs[self.done - len(images) : self.done]


def scored(outputs, labels, names=(), loss=None, chosen=None):
    data = {"name": "list", "root": ".", "multilabel": labels.dim() > 1, "workers": 0}
    values = {"data": data, "model": {"source": "small_cnn"}, "loss": {"name": "auto"}}
    values |= {"optimizer": {"name": "adamw", "lr": 1}, "schedule": {"name": "constant"}}
    config = parse_train_config(values | {"eval": {"metrics": list(names), "batch_size": 16}})
    wanted = Preprocessing(1, (1, 1), (0.0,), (1.0,))
    model = Classifier(Recorded(outputs), list(map(str, range(outputs.shape[1]))), wanted)
    images = ArrayImages(torch.zeros(len(labels), 1, 1, 1, dtype=torch.uint8), labels)
    return scoring.evaluate(model, images, loss, config, thresholds=chosen)


def noisy(images, classes, present=None, signal=1.5):
    """Imbalanced labels, and outputs that are rounded until many tie."""
    labels = torch.multinomial(torch.arange(1.0, 1 + (present or classes)) ** 2, images, True)
    return (torch.randn(images, classes) + signal * F.one_hot(labels, classes)).round(), labels


@pytest.fixture(params=[2**22, 100])
def blocks(request, monkeypatch):
    monkeypatch.setattr(scoring, "_BLOCK", request.param)
    monkeypatch.setattr(tally, "_RANKED_AT_ONCE", request.param)


@pytest.mark.parametrize(("classes", "present"), [(2, 2), (3, 3), (7, 5)])
def test_single_label_metrics_are_scikit_learns(blocks, classes, present):
    outputs, labels = noisy(300, classes, present)
    outputs[:, 6:] = -9  # neither present nor ever predicted
    weights = torch.rand(classes)
    loss = losses.WeightedSum(
        [(2.0, losses.CrossEntropy(0.1, weights.tolist())), (1.0, losses.CrossEntropy())]
    )
    scores = scored(outputs, labels, ["f1", "precision", "recall", "auc", "top2", "mean_per_class"], loss)
    predicted, shares = outputs.argmax(1), outputs.double().softmax(1)
    each = oracle.precision_recall_fscore_support(labels, predicted, labels=range(present), zero_division=0)
    macro = np.mean(each, 1)
    expected = dict(zip(("precision", "recall", "f1"), macro, strict=False)) | {
        "auc": np.mean([oracle.roc_auc_score(labels == c, shares[:, c]) for c in range(present)]),
        "top1": oracle.accuracy_score(labels, predicted),
        "top2": (outputs.argsort(dim=1, descending=True, stable=True)[:, :2] == labels[:, None]).sum().item()
        / 300,
        "mean_per_class": each[1].mean(),
        "samples": 300,
    }
    plain = F.cross_entropy(outputs.double(), labels, reduction="none")
    weighted = F.cross_entropy(outputs.double(), labels, weights.double(), label_smoothing=0.1)
    assert scores.metrics.pop("loss") == pytest.approx(float(2 * weighted + plain.mean()), rel=1e-6)
    assert scores.metrics == pytest.approx(expected, abs=1e-12)
    for name, values in zip(("precision", "recall", "f1", "samples"), each, strict=True):
        absent = [0 if name == "samples" else np.nan] * (classes - present)
        assert scores.per_class[name] == pytest.approx([*values, *absent], abs=1e-12, nan_ok=True)
    assert (
        scores.confusion.tolist()
        == oracle.confusion_matrix(labels, predicted, labels=range(classes)).tolist()
    )
    assert scores.answers.loss == pytest.approx(plain.numpy())


def test_multi_label_metrics_and_thresholds_are_scikit_learns(blocks):
    labels = (torch.rand(200, 3) < torch.tensor([0.5, 0.1, 0.3])).float()
    outputs = (torch.randn(200, 3) + 2 * labels - 2).mul(4).round() / 4
    shares, scores = outputs.double().sigmoid(), scored(outputs, labels, ["f1", "auc"])
    assert scores.metrics["map"] == pytest.approx(oracle.average_precision_score(labels, shares))
    assert scores.metrics["auc"] == pytest.approx(oracle.roc_auc_score(labels, shares))
    assert scores.metrics["f1"] == pytest.approx(oracle.f1_score(labels, shares >= 0.5, average="macro"))
    for target in (None, 0.9):
        chosen = thresholds.choose(scores.answers, Evaluation(target_recall=target), list("abc"), True)
        again = scored(outputs, labels, chosen=chosen).at_thresholds["per_class"]
        for c, row in enumerate(chosen.classes):
            precision, recall, _ = oracle.precision_recall_curve(labels[:, c], shares[:, c])
            reached = oracle.precision_recall_fscore_support(
                labels[:, c], shares[:, c] >= row["threshold"], average="binary"
            )
            false_alarms = np.mean(np.asarray(shares[:, c] >= row["threshold"])[labels[:, c] == 0])
            reached = (*reached[:3], false_alarms)
            assert [row[key] for key in again] == pytest.approx(reached)
            assert [values[c] for values in again.values()] == pytest.approx(reached)
            assert not (shares[:, c] == row["threshold"]).any()
            if target:
                assert (row["recall"] >= target, row["precision"]) == (
                    True,
                    precision[recall >= target].max(),
                )
            else:
                assert row["f1"] == pytest.approx(
                    (2 * precision * recall / (precision + recall + 1e-30)).max()
                )


def test_of_two_classes_the_rarer_or_the_named_one_decides():
    answers, names = scored(*noisy(200, 2)).answers, ["defect", "ok"]
    rarer = thresholds.choose(answers, Evaluation(target_recall=1.0), names, False)
    assert thresholds.choose(answers, Evaluation(positive_class="ok"), names, False).positive == "ok"
    edge = rarer.values[0]
    assert rarer.decide(np.array([[edge, 1], [edge / 2, 0]])).tolist() == [[True, False], [False, True]]


def test_a_tag_that_no_image_has_is_left_out_of_every_mean():
    labels = torch.tensor([[1.0, 0, 0], [0, 1, 0], [1, 1, 0], [0, 0, 0]])
    outputs = 4 * labels - 2
    outputs[0, 2] = 2
    scores = scored(outputs, labels, ["f1", "precision", "recall", "auc"])
    assert scores.metrics == dict.fromkeys(["map", "f1", "precision", "recall", "auc"], 1) | {"samples": 4}
    verdict = assessment.assess(scores, "map", ["a", "b", "glare"], True)
    assert (verdict["baseline"], verdict["unscored"]) == (0.5, ["glare"])
    assert "with no image: glare." in assessment.describe(verdict)
    untagged = scored(outputs, labels * 0, ["f1", "auc"])
    assert assessment.assess(untagged, "map", list("abc"), True) is None


def test_no_tag_counts_as_found_in_an_output_that_overflowed():
    labels = torch.tensor([[1.0, 1], [1, 1], [0, 0]])
    scores = scored(torch.tensor([[torch.inf, 3], [3, 3], [-3, -torch.inf]]), labels, ["recall"])
    assert (scores.overflowed, scores.metrics["recall"]) == ([0], 0.5)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_output_that_overflowed_is_a_wrong_answer(value):
    outputs, labels = torch.eye(3), torch.arange(3)
    outputs[0, 0] = value
    scores = scored(outputs, labels, ["top3", "recall"])
    assert (scores.overflowed, list(scores.metrics.values())) == ([0], pytest.approx([2 / 3] * 3 + [3]))


def test_no_score_is_kept_for_every_image_and_class(monkeypatch):
    monkeypatch.setattr(scoring, "_BLOCK", 2**14)
    monkeypatch.setattr(tally, "_RANKED_AT_ONCE", 2**15)
    monkeypatch.setattr(scoring, "_SPOOLED_IN_MEMORY", 2**14)
    outputs, labels = noisy(1000, 4000, present=20)
    widths, cat = [], torch.cat
    monkeypatch.setattr(torch, "cat", lambda parts: widths.append(sum(map(torch.numel, parts))) or cat(parts))
    tracemalloc.start()
    scored(outputs, labels, ["auc", "f1"], losses.CrossEntropy())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(peak, 4 * max(widths)) < outputs.nbytes / 4


@pytest.mark.parametrize("metric", ["top1", "top2", "f1", "precision", "recall", "mean_per_class", "auc"])
def test_the_baseline_is_the_score_of_a_constant_answer(metric):
    outputs, labels = noisy(200, 3)
    verdict = assessment.assess(scored(outputs, labels, [metric]), metric, list("abc"), False)
    constant = scored(labels.bincount().float().expand(200, 3), labels, [metric])
    assert (verdict["commonest"], verdict["baseline"]) == ("c", pytest.approx(constant.metrics[metric]))
    assert assessment.assess(constant, metric, list("abc"), False)["barely_beats_baseline"]


@pytest.mark.parametrize(("metric", "classes"), [("top1", 3), ("f1", 3), ("auc", 2), ("auc", 4)])
def test_the_interval_is_about_as_wide_as_scores_really_vary(metric, classes):
    runs = [scored(*noisy(320, classes), [metric]) for _ in range(30)]
    widths = [np.ptp(assessment.assess(run, metric, list("abcd"), False)["interval"]) for run in runs[:5]]
    # The deviation of 30 values is itself known only to a quarter.
    assert 0.7 < np.mean(widths) / (2 * 1.96 * np.std([run.metrics[metric] for run in runs])) < 1.5


@pytest.mark.parametrize(("found", "warns"), [(14, True), (55, False), (63, False)])
def test_a_model_that_passes_most_defects_is_called_out(found, warns):
    labels = torch.tensor([0] * 63 + [1] * 200)
    outputs = F.one_hot(torch.tensor([0] * found + [1] * (263 - found))).float()
    verdict = assessment.assess(scored(outputs, labels), "top1", ["defect", "ok"], False)
    assert verdict["interval"] == pytest.approx(
        stats.binomtest(200 + found, 263).proportion_ci(method="wilson")
    )
    assert bool(assessment.warning(verdict)) == warns
    assert f"defect {found / 63:.1%} ({found} of 63)" in assessment.describe(verdict)


def test_balanced_weights_are_scikit_learns_and_names_default_to_one():
    expected = compute_class_weight("balanced", classes=np.arange(3), y=[0] * 50 + [1] * 7 + [2])
    balanced = CrossEntropyLoss(class_weights="balanced").for_classes(list("abc"), lambda: [50, 7, 1])
    assert balanced.class_weights == pytest.approx(expected)
    assert CrossEntropyLoss(class_weights={"b": 9.0}).for_classes(list("abc"), list).class_weights == (
        1,
        9,
        1,
    )


def test_a_balanced_epoch_has_each_class_equally_and_repeats_no_more_than_it_must():
    labels = np.random.default_rng(0).permutation([0] * 500 + [1] * 90 + [3] * 10)
    orders = [TrainingOrder(600, 10, 2, False, 0, rank, 2, (), balanced_shares(labels)) for rank in (0, 1)]
    first, second = (
        np.concatenate([each.indices for order in orders for each in order.requests(start, start + 15)])
        for start in (0, 15)
    )
    assert np.bincount(labels[first]).tolist() == [200, 200, 0, 200]
    times = np.bincount(first, minlength=600)
    assert [set(times[labels == label]) for label in (0, 1, 3)] == [{0, 1}, {2, 3}, {20}]
    assert set(first) != set(second)
    assert len(set(labels[first[:20]])) == 3
    tags = np.array([[1, 0], [1, 0], [1, 0], [1, 1], [0, 0], [0, 0]])
    assert balanced_shares(tags) * 18 == pytest.approx([2, 2, 2, 6, 3, 3])


def test_one_spike_is_left_off_an_axis_and_a_steep_start_is_not():
    falling = list(2.3 * np.exp(-np.arange(100) / 2) + 0.05)
    assert usual_range(falling) is None
    assert 2.3 < usual_range([*falling[:50], 900, None, *falling[50:]])[1] < 4
