import numpy as np
import pytest
import torch
from scipy import special
from sklearn import metrics as oracle

from benchmarks.intervals import CLEAR_LEAD, CONTESTS, STUDIES, Study, coverage
from trainer.evaluation import assessment, tally


def drawn(study, metrics):
    generator = np.random.default_rng(0)
    groups, true = study.images(generator)
    outputs = (study.skill * (true - 0.5) + study.noise(generator, groups, true.shape[1])).round(1)
    return outputs, true, groups, study.scorer(metrics)(outputs, true, groups)


@pytest.mark.parametrize("tags", [False, True])
def test_an_images_influence_is_the_slope_of_scikit_learns_weighted_score(monkeypatch, tags):
    monkeypatch.setattr(tally, "_RANKED_AT_ONCE", 50)
    study = Study((3, 6, 9, 14), size=2, tags=tags)
    outputs, true, _, scores = drawn(study, ["f1", "precision", "recall", "auc"])
    shares = torch.from_numpy(outputs).float().double()
    shares = (shares.sigmoid() if tags else shares.softmax(1)).numpy()
    called = shares >= 0.5 if tags else np.eye(true.shape[1], dtype=bool)[outputs.argmax(1)]
    oracles = {
        "f1": (oracle.f1_score, called),
        "precision": (oracle.precision_score, called),
        "recall": (oracle.recall_score, called),
        "auc": (oracle.roc_auc_score, shares),
        "map": (oracle.average_precision_score, shares),
    }
    step = 1e-5 * np.random.default_rng(1).normal(size=len(true))
    for name, pulls in scores.influences.items():
        score, given = oracles.get(name, (oracle.accuracy_score, called))
        how = {} if name == "top1" else {"average": "macro"}
        above, below = (score(true, given, sample_weight=1 + side * step, **how) for side in (1, -1))
        assert pulls @ step == pytest.approx((above - below) / 2, rel=1e-6), name


@pytest.mark.parametrize("metric", ["top1", "f1", "auc"])
def test_copies_of_an_image_in_its_group_do_not_narrow_the_interval(metric):
    study = Study((10, 20), size=1)
    outputs, true, groups, scores = drawn(study, [metric])
    copied = study.scorer([metric])(*(np.repeat(each, 7, 0) for each in (outputs, true, 3 * groups)))
    alone, together = (assessment.assess(each, metric, ["a", "b"], False) for each in (scores, copied))
    assert together["interval"] == pytest.approx(alone["interval"])
    assert (together["groups"], sorted(row["groups"] for row in together["worst"])) == (30, [10, 20])
    assert "from 210 images in 30 groups" in assessment.describe(together)
    assert "group" not in assessment.describe(alone)


def test_with_many_groups_the_interval_is_that_of_drawing_them_again():
    outputs, true, groups, scores = drawn(STUDIES["200 groups, uneven"], ["auc"])
    generator, shares = np.random.default_rng(0), special.softmax(outputs, 1)[:, 1]
    weights = generator.multinomial(200, np.full(200, 1 / 200), 200)[:, groups]
    areas = [oracle.roc_auc_score(true[:, 1], shares, sample_weight=each) for each in weights]
    width = np.ptp(assessment.assess(scores, "auc", ["a", "b"], False)["interval"])
    # The deviation of 200 draws is itself known to 5%.
    assert width == pytest.approx(2 * 1.96 * np.std(areas), rel=0.15)


@pytest.mark.parametrize(
    "name", ["10 groups, uneven", "one positive group of 15", "tags on 2, 10 and 30 of 60 groups"]
)
def test_nine_of_ten_intervals_hold_the_truth(name):
    assert min(held for held, _ in coverage(STUDIES[name], 150).values()) >= 0.9


@pytest.mark.parametrize(
    "name", ["one set of 14 groups", "2 seeds that differ widely", "5 folds of 14 groups"]
)
def test_equal_recipes_seldom_have_a_winner(name):
    assert CONTESTS[name].winners(50) <= 0.1


@pytest.mark.parametrize("name", ["one set of 200 groups", "5 seeds", "5 folds of 200 groups, best of 4"])
def test_a_clear_lead_wins(name):
    assert CONTESTS[name].winners(5, CLEAR_LEAD) == 1
