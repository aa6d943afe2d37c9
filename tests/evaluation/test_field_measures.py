"""Sensitivity, specificity, the Brier score and paired differences, against independent computations."""

import dataclasses
import functools

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics

from trainer.commands.api import training_config
from trainer.data.sources import ArrayImages
from trainer.evaluation import calibration, pairing, thresholds
from trainer.evaluation.scoring import of_outputs


@functools.cache
def config_with(*keys):
    return training_config("eval.metrics=[auc,sensitivity,specificity,brier]", *keys)


def drawn(classes, count=200, seed=0):
    generator = np.random.default_rng(seed)
    labels = generator.choice(classes, count, p=np.arange(1, classes + 1) / sum(range(classes + 1)))
    return torch.tensor(generator.normal(np.eye(classes)[labels])).float(), torch.tensor(labels)


def scored(outputs, labels, config):
    images = ArrayImages(torch.zeros(len(labels), 1, 1, 1), labels)
    return of_outputs(outputs, images, None, config, [str(each) for each in range(outputs.shape[1])]), images


def expected_rates(outputs, labels, normal, weights=None):
    answers = outputs.argmax(1)
    if normal is not None:
        labels, answers = labels != normal, answers != normal
        return [
            metrics.recall_score(labels, answers, pos_label=side, sample_weight=weights) for side in (1, 0)
        ]
    (right_no, wrong_yes), (wrong_no, right_yes) = metrics.multilabel_confusion_matrix(
        labels, answers, sample_weight=weights
    ).transpose(1, 2, 0)
    return [(right_yes / (right_yes + wrong_no)).mean(), (right_no / (right_no + wrong_yes)).mean()]


@pytest.mark.parametrize(
    ("classes", "keys", "normal"),
    [(2, [], 1), (2, ["eval.positive_class=1"], 0), (4, ["eval.normal_class=2"], 2), (4, [], None)],
)
def test_the_rates_and_each_images_influence_on_them(classes, keys, normal):
    outputs, labels = drawn(classes)
    scores, rates = scored(outputs, labels, config_with(*keys))[0], expected_rates(outputs, labels, normal)
    assert [scores.metrics["sensitivity"], scores.metrics["specificity"]] == pytest.approx(rates)
    brier = (outputs.double().softmax(1) - torch.eye(classes)[labels]).square().sum(1).mean()
    assert scores.metrics["brier"] == pytest.approx(float(brier) / (2 if classes == 2 else 1))
    for image in range(12):
        nudged = expected_rates(outputs, labels, normal, 1 + 1e-6 * np.eye(len(labels))[image])
        pulls = [scores.influences[name][image] for name in ("sensitivity", "specificity")]
        assert pulls == pytest.approx((np.array(nudged) - rates) / 1e-6, abs=1e-6)


@pytest.mark.parametrize("keys", [[], ["eval.normal_class=1"]], ids=str)
@pytest.mark.parametrize("target", [0.5, 0.9, 1.0])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_target_specificity_is_met_with_the_best_sensitivity_also_among_ties(keys, target, sign):
    outputs, labels = drawn(2)
    outputs, config = sign * outputs.round(), config_with(f"eval.target_specificity={target}", *keys)
    answers = scored(outputs, labels, config)[0].answers
    is_called = thresholds.chosen_on(answers, config, ["0", "1"]).decide(answers.both_scores)[:, 0]
    false, true, _ = metrics.roc_curve(labels == 0, answers.both_scores[:, 0], drop_intermediate=False)
    assert is_called[labels == 0].mean() == true[false <= 1 - target + 1e-12].max()
    assert is_called[labels == 1].mean() <= 1 - target + 1e-12


def test_a_paired_auc_has_delongs_variance():
    (first, labels), config = drawn(2, 2000), config_with()
    second = first + 0.5 * torch.randn_like(first)
    records = [pairing.record_of(*scored(each, labels, config), config) for each in (first, second)]
    wins = [
        (margin[labels == 1][:, None] > margin[labels == 0]).double().numpy()
        for margin in (each[:, 1].double() - each[:, 0] for each in (first, second))
    ]
    gaps = wins[0] - wins[1]
    error = np.hypot(stats.sem(gaps.mean(0)), stats.sem(gaps.mean(1)))
    found = pairing.differences(*records)["auc"]
    assert found["difference"] == pytest.approx(gaps.mean())
    assert found["interval"][1] - found["difference"] == pytest.approx(1.96 * error, rel=0.02)


@pytest.mark.parametrize("patients", [12, 70])
def test_equal_models_are_seldom_called_different_when_a_patients_images_agree(patients):
    generator, config, called = np.random.default_rng(0), config_with(), []
    groups = np.repeat(np.arange(patients), 1 + np.arange(patients) % 6)
    labels = torch.tensor(groups % 5 < 2).long()
    for _ in range(100):
        shared, records = generator.normal(size=(patients, 2)), []
        for _ in range(2):
            outputs = (
                torch.eye(2)[labels] + torch.tensor(shared + generator.normal(size=(patients, 2)))[groups]
            )
            scores, images = scored(outputs.float(), labels, config)
            records.append(pairing.record_of(dataclasses.replace(scores, groups=groups), images, config))
        called.append([each["is_clear"] for each in pairing.differences(*records).values()])
    assert np.mean(called) <= 0.06


def test_images_without_a_mistake_leave_the_temperature_alone():
    labels = torch.arange(20) % 2
    assert calibration.fitted(3 * torch.eye(2)[labels], labels, config_with())["temperature"] == 1
