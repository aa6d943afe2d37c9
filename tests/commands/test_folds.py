"""`data.fold=all`: one pooled result, and the ensemble of the folds."""

import json
import shutil

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from sklearn import metrics
from timm.models import save_for_hf

import ampclas
from tests import patients, support
from trainer.engine import loop
from trainer.inference.standalone import Model

FOLDS = ["data.folds=3", "data.fold=all", "eval.metrics=[auc,brier]"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("patients")


@pytest.fixture(scope="module")
def keys(root):
    return [*patients.write(root), *FOLDS]


@pytest.fixture(scope="module")
def run(keys, tmp_path_factory):
    return support.ampclas("train", tmp_path_factory.mktemp("folds"), *keys, "eval.target_specificity=0.8")


def out_of_fold(folder):
    return pd.read_csv(folder / "oof.csv")


def mean_of_the_folds(folder, paths):
    return torch.stack([ampclas.load(each).scores(paths) for each in sorted(folder.glob("fold_*"))]).mean(0)


def test_each_image_is_scored_once_by_the_model_that_did_not_see_its_patient(run, root):
    table, given = out_of_fold(run.folder), pd.read_csv(root / "table.csv")
    assert list(table.path) == [str(root / name) for name in given.file]
    assert list(table.label) == list(given.finding)
    assert table[["patient", "sex", "view"]].equals(given[["patient", "sex", "view"]])
    assert set(table["fold (table)"]) == {"'=1+1"}
    assert table.groupby("patient").fold.nunique().max() == 1
    for fold, rows in table.groupby("fold"):
        scores = ampclas.load(run.folder / f"fold_{fold}").scores(list(rows.path))
        np.testing.assert_allclose(rows[["ill", "well"]], scores, atol=1e-5)
        assert run.summary["folds"][fold]["val"]["auc"] == pytest.approx(
            metrics.roc_auc_score(rows.label == "ill", rows.ill)
        )
    assert run.summary["val"]["auc"] == pytest.approx(metrics.roc_auc_score(table.label == "ill", table.ill))
    assert run.summary["val"]["brier"] == pytest.approx(
        metrics.brier_score_loss(table.label == "ill", table.ill)
    )
    assert run.summary["assessment"]["groups"] == given.patient.nunique()


def test_the_threshold_is_chosen_on_the_pool_and_also_judged_on_unseen_folds(run):
    def threshold(rows):
        false, true, limits = metrics.roc_curve(rows.label == "ill", rows.ill, drop_intermediate=False)
        lowest = limits[np.where(false <= 0.2 + 1e-12, true, -1).argmax()]
        return (lowest + rows.ill[rows.ill < lowest].max()) / 2

    table, point = out_of_fold(run.folder), run.summary["at_threshold"]
    is_ill, crossed = table.label == "ill", table.fold.map(lambda fold: threshold(table[table.fold != fold]))
    assert point["threshold"] == pytest.approx(threshold(table))
    for found, limits in ((point, point["threshold"]), (point["chosen_on_other_folds"], crossed)):
        assert found["sensitivity"] == pytest.approx((table.ill >= limits)[is_ill].mean())
        assert found["specificity"] == pytest.approx((table.ill < limits)[~is_ill].mean())


def test_it_opens_as_the_mean_of_its_folds_everywhere(run, root, tmp_path):
    paths = [root / name for name in pd.read_csv(root / "test.csv").file]
    expected, model = mean_of_the_folds(run.folder, paths), ampclas.load(run.folder)
    torch.testing.assert_close(model.scores(paths), expected)
    is_called = (expected[:, 0] >= run.summary["at_threshold"]["threshold"]).tolist()
    assert [each["labels"] == ["ill"] for each in model.predict(paths)] == is_called
    assert model.embed(paths[:2]).shape[1] == 3 * ampclas.load(run.folder / "fold_0").embed(paths[0]).shape[1]
    assert model.heatmaps(paths[0])[0].max() == 1

    alone = shutil.copy(run.folder / "checkpoints/best.safetensors", tmp_path)
    tested = support.ampclas("eval", tmp_path / "test", f"checkpoint={alone}", "split=test")
    np.testing.assert_allclose(pd.read_csv(tested.folder / "predictions.csv").ill, expected[:, 0], atol=1e-5)
    assert tested.summary["at_threshold"]["threshold"] == run.summary["at_threshold"]["threshold"]
    assert "trained on all" in support.refusal("eval", tmp_path / "val", f"checkpoint={run}")

    support.ampclas("export", tmp_path / "onnx", f"checkpoint={run}", "input=image")
    session = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx")
    scores = [session.run(None, {"image": np.array(Image.open(path).convert("RGB"))})[0] for path in paths]
    np.testing.assert_allclose(scores, expected, atol=1e-4)
    assert [each["labels"] == ["ill"] for each in Model(tmp_path / "onnx").predict(paths)] == is_called


@pytest.mark.parametrize(
    ("command", "further", "cause"),
    [
        ("export", ["quantize=int8"], "none for validation"),
        ("export", ["unknown=true"], "none for validation"),
        ("diagnose", [], "is an ensemble"),
        ("shrink", ["latency_ms=5"], "trained on all"),
    ],
)
def test_what_an_ensemble_cannot_do_is_refused_with_the_cause(run, tmp_path, command, further, cause):
    assert cause in support.refusal(command, tmp_path, f"checkpoint={run}", *further)


def test_an_unreadable_image_is_named_before_any_fold_trains(keys, root, tmp_path):
    data = shutil.copytree(root, tmp_path / "data")
    (data / "58_1.png").write_bytes((data / "58_1.png").read_bytes()[:60])
    assert "58_1.png" in support.refusal("train", tmp_path / "run", *keys, f"data.root={data}")
    assert not (tmp_path / "run").exists()


def test_folds_that_were_trained_apart_are_pooled_as_they_are(run, keys, tmp_path):
    for fold in range(3):
        support.ampclas("train", tmp_path / f"fold_{fold}", *keys, f"data.fold={fold}")
    pooled = support.ampclas("train", tmp_path, *keys)
    assert pooled.summary["val"] == run.summary["val"]
    assert support.Output(tmp_path / "fold_2").log.count("step 8/8") == 1


def test_a_stopped_one_resumes_to_the_same_bits_and_keeps_its_division(run, keys, tmp_path, monkeypatch):
    advance, keys = loop.Loop.advance, [*keys, "eval.target_specificity=0.8"]

    def stopping(self, batches):
        if self.training.config.data.fold == 1 and self.progress.steps == 5:
            raise KeyboardInterrupt
        return advance(self, batches)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop.Loop, "advance", stopping)
        ampclas.train(*keys, {"output_dir": tmp_path})
    assert support.Output(tmp_path).summary["status"] == "interrupted"
    for changed, cause in (("data.split_seed=1", "would overlap"), ("optimizer.lr=0.1", "is finished")):
        assert cause in support.refusal("train", tmp_path, *keys, "resume=auto", changed)
    assert "data.fold=all" in support.refusal("train", tmp_path, *keys, "resume=auto", "data.fold=0")
    assert "holds another run" in support.refusal("train", tmp_path, *keys)
    assert ampclas.train({"resume": tmp_path})["val"] == run.summary["val"]
    assert (tmp_path / "oof.csv").read_bytes() == (run.folder / "oof.csv").read_bytes()

    summary = ampclas.train({"resume": tmp_path}, "eval.by=sex", "train.epochs=3")
    assert set(summary["by"]["sex"]) == {"f", "m", "x"}
    assert {fold["best"]["epoch"] for fold in summary["folds"]} == {3}


def test_its_config_trains_it_again_and_compare_pairs_the_two(run, tmp_path):
    again = ampclas.train({"output_dir": tmp_path / "again"}, config=run.folder / "config.yaml")
    assert again["at_threshold"] == run.summary["at_threshold"]
    found = ampclas.compare(run.folder, again, {"output_dir": tmp_path / "compare"})["differences"]
    assert {row["metric"]: row["difference"] for row in found} == dict.fromkeys(
        ("auc", "brier", "log_loss", "top1"), 0
    )


def test_tags_are_pooled_by_patient_and_calibrated(keys, root, tmp_path):
    tags = ["data.columns.label=tags", "data.multilabel=true", "eval.unit=group", "eval.calibrate=true"]
    run = support.ampclas("train", tmp_path, *keys, *tags, "amp.level=O2")
    table = out_of_fold(tmp_path).fillna({"label": ""})
    means = table.groupby("patient")[["ill", "old"]].mean()
    true = [[tag in label for tag in ("ill", "old")] for label in table.groupby("patient").label.first()]
    assert run.summary["val"]["map"] == pytest.approx(metrics.average_precision_score(true, means))
    paths, temperature = list(table.path[:5]), run.summary["calibration"]["temperature"]
    own = [ampclas.load(each).scores(paths).logit() / temperature for each in tmp_path.glob("fold_*")]
    torch.testing.assert_close(ampclas.load(tmp_path).scores(paths), torch.stack(own).sigmoid().mean(0))
    assert (
        ampclas.evaluate(tmp_path, "split=test", {"output_dir": tmp_path / "test"})["test"]["samples"] == 15
    )


def test_a_built_in_set_is_pooled_and_its_own_validation_images_score_the_ensemble(tmp_path):
    summary = ampclas.train("data.folds=2", "data.fold=all", "train.max_steps=3", {"output_dir": tmp_path})
    table = out_of_fold(tmp_path)
    right = table[list("0123456789")].to_numpy().argmax(1) == table.label
    assert summary["val"]["top1"] == pytest.approx(right.mean())
    assert ampclas.evaluate(summary, {"output_dir": tmp_path / "val"})["val"]["samples"] == 359


def test_auto_chooses_in_each_fold_and_models_that_differ_make_one_ensemble(keys, tmp_path, monkeypatch):
    names = []
    for name in ("test_resnet", "test_convnext"):
        model = timm.create_model(name)
        model.pretrained_cfg["mean"] = (0.03 * len(name),) * 3
        save_for_hf(model, tmp_path / name, safe_serialization=True)
        names.append([f"local-dir:{tmp_path / name}"])
    best = property(lambda search: search.trials[search.tester.config.data.fold % len(search.trials)])
    monkeypatch.setattr("trainer.plans.search.Search.best", best)
    monkeypatch.setattr("trainer.plans.shapes.SIDES", (32, 48))
    own = [key for key in keys if not key.startswith(("model.", "train.", "optimizer.", "data.image_size"))]
    settings = ["experiment=auto", *own, {"auto.models": names, "output_dir": tmp_path / "run"}]
    summary = ampclas.train(*settings)
    assert [fold["model"] for fold in summary["folds"]] == ["test_resnet", "test_convnext", "test_resnet"]
    paths = list(out_of_fold(tmp_path / "run").path[:4])
    expected = mean_of_the_folds(tmp_path / "run", paths)
    torch.testing.assert_close(ampclas.load(tmp_path / "run").scores(paths), expected, atol=1e-3, rtol=0)
    assert ampclas.train(*settings, "resume=auto")["val"] == summary["val"]
    assert ampclas.train({"resume": tmp_path / "run"})["val"] == summary["val"]
    for file in ("methods.md", "report.html", "checkpoints/best.safetensors"):
        assert json.dumps(str(tmp_path))[1:-1].encode() not in (tmp_path / "run" / file).read_bytes()


@support.posix_only("a run is one process on Windows")
def test_two_ranks_train_each_fold(keys, tmp_path):
    further = ["distributed.nproc=2", "data.folds=2", "eval.unit=group", f"output_dir={tmp_path}"]
    ampclas.train(*keys, *further, "train.epochs=1")
    means = out_of_fold(tmp_path).groupby("patient").agg({"ill": "mean", "label": "first"})
    assert support.Output(tmp_path / "fold_1").summary["ranks"] == 2
    auc = metrics.roc_auc_score(means.label == "ill", means.ill)
    assert support.Output(tmp_path).summary["val"]["auc"] == pytest.approx(auc)
