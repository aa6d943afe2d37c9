"""Patients, subgroups, calibration, paired differences, methods.md, and a model without a hold-out."""

import hashlib
import re

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import timm
import torch
from scipy import optimize, special, stats
from sklearn import metrics

import ampclas
from tests import patients, support
from trainer.inference.standalone import Model

METRICS = "eval.metrics=[auc,sensitivity,specificity,brier]"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("patients")


@pytest.fixture(scope="module")
def keys(root):
    return [*patients.write(root, 160), "data.val_fraction=0.5", METRICS]


@pytest.fixture(scope="module")
def run(keys, tmp_path_factory):
    further = ["eval.unit=group", "eval.by=[sex,view]", "eval.target_specificity=0.9", "eval.monitor=auc"]
    return support.ampclas("train", tmp_path_factory.mktemp("study"), *keys, *further)


def predictions(folder):
    return pd.read_csv(folder / "predictions.csv")


def by_patient(rows):
    return rows.groupby("patient").agg({"ill": "mean", "label": "first"})


def measures(rows):
    is_ill = rows.label == "ill"
    return {
        "auc": metrics.roc_auc_score(is_ill, rows.ill),
        "sensitivity": metrics.recall_score(is_ill, rows.ill > 0.5),
        "specificity": metrics.recall_score(~is_ill, rows.ill < 0.5),
        "brier": metrics.brier_score_loss(is_ill, rows.ill),
        "samples": len(rows),
    }


def assert_has(found, expected):
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-6)


def test_each_patient_and_each_subgroup_is_scored_as_scikit_learn_does(run):
    table, summary = predictions(run.folder), run.summary
    assert_has(summary["val"], measures(by_patient(table)))
    assert summary["assessment"]["images"] == len(table)
    for column in ("sex", "view"):
        found = {value.lower(): row for value, row in summary["by"][column].items()}
        assert found.keys() == set(table[column].str.lower())
        for value, rows in (
            table[table.sex != "x"].groupby("sex")
            if column == "sex"
            else table.groupby(table.view.str.lower())
        ):
            assert_has(found[value], measures(by_patient(rows)) | {"images": len(rows), "too_small": False})
            assert found[value]["interval"][0] < found[value]["auc"] <= found[value]["interval"][1]
    well = by_patient(table).query("label == 'well'")
    wilson = stats.binomtest(int((well.ill < 0.5).sum()), len(well)).proportion_ci(method="wilson")
    assert summary["assessment"]["intervals"]["specificity"] == pytest.approx(wilson, abs=1e-5)


def test_a_small_subgroup_is_marked_and_eval_takes_the_keys_too(run, root, tmp_path):
    keys = ["eval.by=patient", "eval.unit=image", "split=test"]
    found = support.ampclas("eval", tmp_path, f"checkpoint={run}", *keys)
    assert_has(found.summary["test"], measures(predictions(tmp_path)))
    assert all(row["too_small"] for row in found.summary["by"]["patient"].values())
    assert "too small to judge" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_threshold_has_the_best_sensitivity_at_the_specificity(run, tmp_path):
    means, point = by_patient(predictions(run.folder)), run.summary["at_threshold"]
    false, true, _ = metrics.roc_curve(means.label == "ill", means.ill, drop_intermediate=False)
    best = true[false <= 0.1 + 1e-12].max()
    assert_has(point, {"sensitivity": best, "specificity": 1 - false[true == best].min()})
    assert "the chosen threshold" in (run.folder / "report.html").read_text(encoding="utf-8")
    assert ampclas.load(run.folder).thresholds.values[0] == point["threshold"]
    tested = ampclas.evaluate(run.folder, "split=test", {"output_dir": tmp_path})["at_threshold"]
    means = by_patient(predictions(tmp_path))
    assert tested["specificity"] == pytest.approx(
        (means.ill < point["threshold"])[means.label == "well"].mean()
    )


@pytest.mark.parametrize(
    ("further", "cause"),
    [
        (["eval.by=[sexx]"], "Did you mean"),
        (["eval.unit=group", "data.columns.group=null"], "have no groups"),
        (["eval.unit=group", "data.columns.label=view", "data.label_map={ap:AP}"], "needs one label"),
        (["eval.target_recall=0.9", "eval.target_specificity=0.9"], "Keep one"),
        (["data.val_fraction=0", "eval.target_recall=0.9"], "leaves none"),
        (["data.fold=all"], "data.folds is not set"),
    ],
)
def test_what_cannot_be_scored_is_refused_before_training(keys, tmp_path, further, cause):
    assert cause in support.refusal("train", tmp_path / "run", *keys, *further)
    assert not (tmp_path / "run").exists()


def test_a_temperature_reaches_the_tables_the_predictor_and_the_exports(keys, tmp_path):
    model = ["model=timm", "model.name=test_resnet", "data.image_size=32", "eval.target_recall=0.9"]
    keys = [*(key for key in keys if key != "model.width=4"), *model]
    folder = support.ampclas("train", tmp_path / "run", *keys).folder
    plain = predictions(folder)
    logits, is_ill, paths = special.logit(plain.ill), plain.label == "ill", list(plain.path)
    fit = optimize.minimize(lambda t: metrics.log_loss(is_ill, special.expit(logits / np.exp(t[0]))), [0])

    summary = ampclas.train({"resume": folder}, "eval.calibrate=true")
    temperature = summary["calibration"]["temperature"]
    assert temperature == pytest.approx(np.exp(fit.x[0]), rel=1e-2) != 1
    expected = special.expit(logits / temperature)
    np.testing.assert_allclose(predictions(folder).ill, expected, atol=1e-4)
    assert ampclas.evaluate(folder, {"output_dir": tmp_path / "val"})["val"] == summary["val"]
    assert ampclas.train({"resume": folder})["calibration"] == summary["calibration"]
    predictor = ampclas.load(folder, unknown=True)
    np.testing.assert_allclose(predictor.scores(paths)[:, 0], expected, atol=1e-4)
    is_called = np.array([each["labels"] == ["ill"] for each in predictor.predict(paths)])
    assert is_called[is_ill].mean() == summary["at_threshold"]["sensitivity"] >= 0.9

    ampclas.export(folder, "thresholds=false", {"output_dir": tmp_path / "onnx"})
    scores = [each["scores"][each["labels"].index("ill")] for each in Model(tmp_path / "onnx").predict(paths)]
    np.testing.assert_allclose(scores, expected, atol=1e-4)
    ampclas.export(folder, "format=timm", {"output_dir": tmp_path / "timm"})
    shipped, images = (
        timm.create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True),
        torch.randn(2, 3, 32, 32),
    )
    torch.testing.assert_close(shipped.eval()(images), predictor.module(images), atol=1e-3, rtol=1e-3)


def test_compare_pairs_the_same_images_as_a_bootstrap_of_the_patients_does(keys, tmp_path):
    runs = [tmp_path / name for name in "ab"]
    for folder, further in zip(runs, ([], ["seed=1", "train.max_steps=1"]), strict=True):
        support.ampclas("train", folder, *keys, *further)
        support.ampclas("eval", folder / "test", f"checkpoint={folder}", "split=test")
    for folders in (runs, [each / "test" for each in runs]):
        first, second = map(predictions, folders)
        rows = [each.to_numpy() for each in first.groupby("patient").groups.values()]
        is_ill, scores = (first.label == "ill").to_numpy(), [first.ill.to_numpy(), second.ill.to_numpy()]

        def difference(drawn, rows=rows, is_ill=is_ill, scores=scores):
            own = np.concatenate([rows[each] for each in drawn])
            ours, theirs = (((each[own] - is_ill[own]) ** 2).mean() for each in scores)
            return ours - theirs

        found = ampclas.compare(*folders, {"output_dir": tmp_path / "compare"})["differences"]
        found = {row["metric"]: row for row in found}
        drawn = stats.bootstrap((np.arange(len(rows)),), difference, n_resamples=2000, random_state=0)
        low, high = found["brier"]["interval"]
        assert (high - low) / 2 == pytest.approx(
            stats.t.ppf(0.975, len(rows)) * drawn.standard_error, rel=0.1
        )
        assert found["auc"]["difference"] == pytest.approx(measures(first)["auc"] - measures(second)["auc"])
        assert found["auc"]["groups"] == len(rows)
    mixed = ampclas.compare(runs[0], runs[1] / "test", {"output_dir": tmp_path / "mixed"})
    assert not mixed["differences"] and "different images" in mixed["unpaired"][0]["reason"]


def test_methods_says_what_was_run(run, root):
    text, table = (run.folder / "methods.md").read_text(encoding="utf-8"), predictions(run.folder)
    tested = pd.read_csv(root / "test.csv")
    ill = (table.label == "ill").sum()
    assert (
        f"| validation, held out | {len(table)} | {table.patient.nunique()} | {ill} | {len(table) - ill} |"
        in text
    )
    assert f"| test, not used | {len(tested)} | {tested.patient.nunique()} |" in text
    for fact in (f"torch {torch.__version__}", "random weights", "8 by 8", "lr=0.01", "a specificity of 0.9"):
        assert fact in text
    assert f"epoch {run.summary['best']['epoch']} were kept" in text
    assert str(root) not in text and not re.search(r"None|\{\{", text)


@pytest.mark.parametrize("further", [[], ["train.ema_decay=0.5", "data.cache=true"]], ids=str)
def test_without_a_hold_out_one_model_trains_on_everything(run, keys, root, tmp_path, further):
    start = tmp_path / "start.safetensors"
    safetensors.torch.save_file(run.tensors(), start)
    keys = [*keys, "data.val_fraction=0", f"model.pretrained={start}", *further]
    final = support.ampclas("train", tmp_path / "run", *keys)
    given = pd.read_csv(root / "table.csv")
    assert final.summary["val"] is None and f"{len(given)} training and 0 validation" in final.log
    assert hashlib.sha256(start.read_bytes()).hexdigest() in (final.folder / "methods.md").read_text("utf-8")
    assert final.summary["best"]["weights"] == ("ema" if further else "raw")
    assert "trained on all" in support.refusal("eval", tmp_path / "val", f"checkpoint={final}")
    tested = ampclas.evaluate(final.folder, "split=test", {"output_dir": tmp_path / "test"})
    assert_has(tested["test"], measures(predictions(tmp_path / "test")))
    (final.folder / "checkpoints/best.safetensors").unlink()
    assert ampclas.train({"resume": final.folder})["best"] == final.summary["best"]
    assert ampclas.load(final.folder).classes == ["ill", "well"]
    assert ampclas.train({"resume": final.folder}, "train.epochs=3")["best"]["epoch"] == 3
