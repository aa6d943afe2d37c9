"""`eval.normal_class`: one threshold between good parts and every kind of defect."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest
from sklearn.metrics import roc_curve

import ampclas
from tests import processes, support
from trainer.evaluation.screening import Screening
from trainer.inference.standalone import Model

PARTS = (("crack", 15, 135), ("good", 60, 110), ("stain", 15, 85))
KEYS = ["data=folder", "data.image_size=8", "data.train_transforms=[]", "model.width=4", "train.epochs=4"]
AIM = ["eval.normal_class=good", "eval.target_recall=0.9"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Parts whose brightness overlaps, so that the likeliest class misses many defects."""
    root, generator = tmp_path_factory.mktemp("parts"), np.random.default_rng(0)
    for split in ("train", "val", "test"):
        for name, count, level in PARTS:
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = generator.normal(generator.normal(level, 12), 8, (8, 8)).clip(0, 255)
                Image.fromarray(pixels.astype(np.uint8)).save(root / split / name / f"{index}.png")
    return root


@pytest.fixture(scope="module")
def run(train, root):
    return train(*KEYS, f"data.root={root}", "train.batch_size=16", *AIM)


def rates(model, folder):
    """The shares of the defects and of the good parts that the model does not pass."""
    paths = sorted(folder.glob("*/*.png"))
    rejected = np.array([record["labels"][0] != "good" for record in model.predict(paths)])
    is_good = np.array([path.parent.name == "good" for path in paths])
    return rejected[~is_good].mean(), rejected[is_good].mean()


def rates_in(summary):
    return summary["operating_point"]["defects_caught"], summary["operating_point"]["good_rejected"]


def test_it_rejects_the_fewest_good_parts_that_the_recall_allows(run, root):
    paths = sorted(root.glob("val/*/*.png"))
    scores = ampclas.load(run.folder).scores(paths)[:, 1]
    false, true, _ = roc_curve(
        [path.parent.name != "good" for path in paths], -scores, drop_intermediate=False
    )
    fewest = false[true >= 0.9].min()
    assert rates_in(run.summary) == pytest.approx((true[false == fewest].max(), fewest))
    assert rates(ampclas.load(run.folder, thresholds=False), root / "val")[0] < 0.9
    point = run.summary["operating_point"]
    wilson = binomtest(round(60 * fewest), 60).proportion_ci(method="wilson")
    assert point["intervals"]["good_rejected"] == pytest.approx(wilson, abs=1e-5)
    assert f"rejects {fewest:.1%} of 60 good images" in run.log


@pytest.mark.parametrize("further", [[], ["input=image", "quantize=int8", "max_drop=1"]], ids=str)
def test_the_predictor_and_the_exports_give_the_rates_of_the_summaries(run, root, tmp_path, further):
    test = support.ampclas("eval", tmp_path / "eval", f"checkpoint={run}", "split=test").summary
    assert test["operating_point"]["threshold"] == run.summary["operating_point"]["threshold"]
    support.ampclas("export", tmp_path / "onnx", f"checkpoint={run}", *further)
    assert rates(Model(tmp_path / "onnx"), root / "val")[0] >= 0.9
    for model in (ampclas.load(run.folder), *([] if further else [Model(tmp_path / "onnx")])):
        assert rates(model, root / "val") == pytest.approx(rates_in(run.summary))
        assert rates(model, root / "test") == pytest.approx(rates_in(test))


def test_a_rejected_part_gets_its_likeliest_defect(run, root):
    model, paths = ampclas.load(run.folder), sorted(root.glob("test/*/*.png"))
    for record, (crack, _, stain) in zip(model.predict(paths), model.scores(paths), strict=True):
        assert record["labels"] in (["good"], ["crack" if crack >= stain else "stain"])


def test_the_report_has_the_trade_off_with_intervals(run):
    page = (run.folder / "report.html").read_text(encoding="utf-8")
    assert page.index("An image passes if") < page.index("Defects caught against good images rejected")
    assert "100.0% <span" in page


def test_a_run_without_it_gets_one_afterwards(train, root, run, tmp_path):
    plain = train(*KEYS, f"data.root={root}", "train.batch_size=16")
    assert "operating_point" not in plain.summary
    scored = support.ampclas("eval", tmp_path / "eval", f"checkpoint={plain}", "split=test", *AIM)
    model = ampclas.load(plain.folder, thresholds=scored.folder)
    assert rates(model, root / "test") == pytest.approx(rates_in(scored.summary))
    copy = shutil.copytree(plain.folder, tmp_path / "copy")
    resumed = support.ampclas("train", copy, f"resume={copy}", *AIM)
    assert resumed.summary["operating_point"] == run.summary["operating_point"]


def test_an_edited_threshold_is_used_and_measured(run, root, tmp_path):
    copy = shutil.copytree(run.folder, tmp_path / "copy")
    edited = json.loads((copy / "thresholds.json").read_bytes())
    edited["classes"][1]["threshold"] = 1
    (copy / "thresholds.json").write_text(json.dumps(edited))
    assert rates(ampclas.load(copy), root / "val") == (1, 1)
    assert rates_in(
        support.ampclas("eval", tmp_path / "eval", f"checkpoint={copy}", "split=test").summary
    ) == (1, 1)


def test_an_unknown_class_is_refused(root, tmp_path):
    said = support.refusal("train", tmp_path, *KEYS, f"data.root={root}", "eval.normal_class=Good")
    assert "eval.normal_class: there is no class 'Good'. Did you mean 'good'?" in said


def screening(scores, labels, groups=None):
    truths = np.stack([np.arange(len(labels)), labels], 1)
    answers = type("Answers", (), {"normal_scores": np.array(scores, float), "truths": truths})
    return Screening(answers, ["good", "bad"], "good", groups)


@pytest.mark.parametrize(
    ("scores", "labels", "expected"),
    [([1, 1, 1], [0, 0, 1], (1, 1)), ([0.2, 0.2, 0.9], [0, 1, 0], (1, 0.5)), ([0.9, 0.8], [0, 0], (None, 0))],
)
def test_ties_and_a_split_without_defects(scores, labels, expected):
    screened = screening(scores, labels)
    assert rates_in({"operating_point": screened.at(screened.threshold_for(1))}) == expected


def test_images_of_one_part_count_as_one():
    scores, labels = [0.1] * 30 + [0.9] * 10, [1] * 40
    alone, grouped = (screening(scores, labels, groups).at(0.5) for groups in (None, np.arange(40) // 10))
    assert np.ptp(grouped["intervals"]["defects_caught"]) > 2 * np.ptp(alone["intervals"]["defects_caught"])


def test_the_threshold_of_two_classes_comes_with_its_false_alarms(train, root, tmp_path):
    run = train(*KEYS, f"data.root={root}", "data.label_map={stain:crack}", "eval.target_recall=0.9")
    model = ampclas.load(run.folder)
    assert run.json("thresholds.json")["classes"][0]["false_alarms"] == rates(model, root / "val")[1]
    test = support.ampclas("eval", tmp_path, f"checkpoint={run}", "split=test").summary
    assert test["test_at_thresholds"]["per_class"]["false_alarms"][0] == rates(model, root / "test")[1]


@support.posix_only("on Windows a run is one process")
def test_sharded_ranks_choose_it_and_draw_heat_maps(root, tmp_path):
    ranks = ["distributed.nproc=2", "distributed.strategy=stage3", f"output_dir={tmp_path}"]
    done = processes.run(processes.TRAIN_SCRIPT, *KEYS, f"data.root={root}", *AIM, *ranks)
    assert done.returncode == 0, done.stderr
    assert rates(ampclas.load(tmp_path), root / "val") == pytest.approx(
        rates_in(support.Output(tmp_path).summary)
    )
    assert 'class="heat"' in (tmp_path / "report.html").read_text(encoding="utf-8")
