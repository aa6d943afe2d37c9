from scipy import stats

from trainer.commands import compare
from trainer.reporting import ranking


def job(number, score, images="same", reach=0.02, **settings):
    overrides = {key.replace("_", ".", 1): str(value) for key, value in settings.items()}
    assessment = {"intervals": {"top1": [score - reach, score + reach]}}
    scored = {"val": {"top1": score, "samples": 1000}, "images": images, "assessment": assessment}
    return {"number": number, "overrides": overrides, **scored}


def said(jobs):
    return " ".join(ranking.verdicts(jobs, list(jobs[0]["overrides"]), "top1", "job"))


def folds(scores, rate):
    return [job(fold, score, f"fold {fold}", lr=rate, data_fold=fold) for fold, score in enumerate(scores)]


def test_a_lead_over_folds_must_be_steady():
    usual, lucky = [0.6, 0.7, 0.8, 0.5, 0.9], [0.7, 0.65, 0.9, 0.45, 0.97]
    assert stats.ttest_rel(lucky, usual).pvalue > 0.3
    assert "There is no clear lead: lr=2 comes first" in said(folds(usual, 1) + folds(lucky, 2))
    steady = [0.65, 0.76, 0.84, 0.55, 0.96]
    assert said(folds(usual, 1) + folds(steady, 2)).startswith(
        "The winner is lr=2, with a mean top1 of 0.7520"
    )


def test_a_recipe_that_lacks_its_hardest_fold_is_not_ranked():
    text = said(folds([0.9, 0.9, 0.1], 1) + folds([0.9, 0.9], 2))
    assert ("not ranked" in text, "winner" in text) == (True, False)


def test_a_lucky_seed_is_no_winner_and_a_repeat_of_a_seed_is_no_evidence():
    assert said([job(0, 0.5, seed=0), job(1, 0.9, seed=1)]).startswith("The jobs repeat one recipe")
    repeats = [job(number, 0.53 if number % 2 else 0.5, lr=number % 2) for number in range(8)]
    assert "no clear lead" in said(repeats)


def test_runs_with_the_same_settings_are_rivals():
    assert said([job(0, 0.5), job(1, 0.9)]) == "The winner is job 1, with top1 0.9000"


def test_only_jobs_on_the_same_images_are_ranked():
    text = said([job(0, 0.5, "a", lr=1), job(1, 0.7, "a", lr=2), job(2, 0.99, "b", lr=3)])
    assert "not ranked together: 0, 1; 2. The winner is job 1, with top1 0.7000: lr=2" in text


def test_runs_that_recorded_no_images_compare_by_their_settings():
    assert "winner" in said([job(0, 0.5, None, data_sampler="a"), job(1, 0.7, "x", data_sampler="b")])
    assert "not ranked" in said([job(0, 0.5, None, data_val_list="a"), job(1, 0.7, "x", data_val_list="b")])


def test_class_weights_that_follow_the_fold_make_no_recipe_of_their_own():
    balanced = [job(fold, 0.5, loss_class_weights=[1, fold], data_fold=fold) for fold in (0, 1)]
    chosen = [job(0, 0.5, loss_class_weights=[1, w], data_fold=fold) for fold in (0, 1) for w in (2, 9)]
    for jobs, recipes in ((balanced, 1), (chosen, 2)):
        compare._hide_fitted_values(jobs)
        assert len({each["overrides"]["loss.class_weights"] for each in jobs}) == recipes
