import csv
import json
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics as oracle

from tests.support import ROOT, ampclas, assert_identical, refusal
from trainer.inference.loading import load
from trainer.inference.standalone import Model

RARE, COMMON = "<b>缺陷 & 'x'", "=ok"
LAST = "checkpoints/last.safetensors"


@pytest.fixture(scope="module")
def inspection(tmp_path_factory):
    """Dark defects among bright parts, with one defect in the wrong validation folder."""
    root, generator = tmp_path_factory.mktemp("inspection"), np.random.default_rng(0)
    for split, counts in (("train", (6, 58)), ("val", (8, 24)), ("test", (5, 15))):
        for name, count, level in zip((RARE, COMMON), counts, (100, 150), strict=True):
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                shade = 40 if (split, name, index) == ("val", COMMON, 7) else generator.normal(level, 14)
                pixels = generator.normal(shade, 10, (8, 8)).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(root / split / name / f"{index}.png")
    model = [
        "model=custom",
        "model._target_=tests.models.brightness",
        "optimizer.lr=0.2",
        "schedule=constant",
    ]
    return [
        "data=folder",
        f"data.root={root}",
        "data.image_size=8",
        "train.batch_size=16",
        *model,
        "data.train_transforms=[]",
    ]


TARGET = "model._target_=tests.models.brightness"


@pytest.fixture(scope="module")
def balanced(tmp_path_factory, inspection):
    return ampclas(
        "train",
        tmp_path_factory.mktemp("runs") / "2024_01_05",
        *inspection,
        "data.sampler=balanced",
        "eval.monitor=f1",
        "train.epochs=3",
    )


def table(output, name="predictions.csv"):
    with (output.folder / name).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def page(output):
    tags, text, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        text.append,
    )
    parser.feed((output.folder / "report.html").read_text(encoding="utf-8"))
    return tags, text


def test_a_run_names_each_image_and_shows_the_wrong_label_first(balanced):
    rows, (tags, text) = table(balanced), page(balanced)
    assert (list(rows[0]), len(rows)) == (
        ["path", "label", "predicted", "score", "loss", RARE, "'" + COMMON],
        32,
    )
    assert {row["label"] for row in rows} == {RARE, "'" + COMMON}
    labels, predicted = ([row[key] for row in rows] for key in ("label", "predicted"))
    assert balanced.summary["val"]["f1"] == pytest.approx(oracle.f1_score(labels, predicted, average="macro"))
    assert balanced.summary["val"]["loss"] == pytest.approx(
        np.mean([float(row["loss"]) for row in rows]), rel=1e-5
    )
    assert list(table(balanced, "per_class.csv")[0]) == [
        "class",
        "samples",
        "accuracy",
        "precision",
        "recall",
        "f1",
    ]
    assert next(each["title"] for _, each in tags if "title" in each).endswith(f"val/{COMMON}/7.png")
    assert RARE in text
    sources = [attributes["src"] for _, attributes in tags if "src" in attributes]
    assert len(sources) == 1 + sum(a != b for a, b in zip(labels, predicted, strict=True))  # with a heat map
    assert all(source.startswith("data:image/") for source in sources)
    assert not {"script", "link"} & {tag for tag, _ in tags}
    assert "95% interval" in balanced.log
    assert "barely" not in balanced.log


def test_eval_writes_the_same_and_can_leave_the_pictures_out(tmp_path, balanced):
    scored = ampclas("eval", tmp_path, f"checkpoint={balanced}", TARGET, "eval.thumbnails=false")
    assert table(scored) == table(balanced)
    assert scored.json("thresholds.json") == balanced.json("thresholds.json")
    assert scored.summary["assessment"] == balanced.summary["assessment"]
    tags, text = page(scored)
    assert [tag for tag, _ in tags if tag in ("img", "svg")] == ["svg"] * 5
    assert any(each.endswith("7.png") for each in text)


@pytest.mark.parametrize("which", ["best", "last"])
def test_the_test_split_is_scored_at_the_validation_thresholds(tmp_path, balanced, which):
    shared = [f"checkpoint={balanced}/checkpoints/{which}", TARGET, "eval.target_recall=1"]
    val, test = (ampclas("eval", tmp_path / split, *shared, f"split={split}") for split in ("val", "test"))
    chosen = val.json("thresholds.json")
    assert (test.json("thresholds.json"), chosen["positive"], chosen["classes"][0]["recall"]) == (
        chosen,
        RARE,
        1,
    )
    rows = table(test)
    scores = [float(row["score"]) if row["predicted"] == RARE else 1 - float(row["score"]) for row in rows]
    called = np.array(scores) >= chosen["classes"][0]["threshold"]
    expected = oracle.precision_recall_fscore_support(
        [row["label"] == RARE for row in rows], called, average="binary"
    )
    false_alarms = called[[row["label"] != RARE for row in rows]].mean()
    assert [
        values[0] for values in test.summary["test_at_thresholds"]["per_class"].values()
    ] == pytest.approx((*expected[:3], false_alarms))


def test_infer_and_export_use_the_given_thresholds(tmp_path, inspection, balanced):
    shared = [f"checkpoint={balanced}", TARGET]
    images = inspection[1].removeprefix("data.root=") + "/val"
    chosen = ampclas("eval", tmp_path / "eval", *shared, "amp.level=O0", "eval.target_recall=0.5").json(
        "thresholds.json"
    )
    chosen["classes"][0]["threshold"] = 0.95
    (file := tmp_path / "mine.json").write_text(json.dumps(chosen))
    plain, decided = (
        table(ampclas("infer", tmp_path / str(index), *shared, f"input={images}", "format=csv", *own))
        for index, own in enumerate(([], [f"thresholds={file}"]))
    )
    for rows, threshold in ((plain, 0.5), (decided, 0.95)):
        assert [row["predicted"] == RARE for row in rows] == [float(row[RARE]) >= threshold for row in rows]
    assert plain != decided
    exported = ampclas("export", tmp_path / "export", *shared, f"thresholds={file}")
    shipped = Model(exported.folder).predict(row["path"] for row in decided)
    assert [record["labels"] == [RARE] for record in shipped] == [row["predicted"] == RARE for row in decided]
    own = load(balanced.folder, targets=[TARGET.partition("=")[2]], thresholds=True).thresholds
    assert own.values == [row["threshold"] for row in balanced.json("thresholds.json")["classes"]]


@pytest.mark.parametrize("balancing", ["data.sampler=balanced", "loss.class_weights=balanced"])
def test_balancing_finds_the_rare_class_and_resumes_to_the_same_bits(tmp_path, inspection, balancing):
    plain = ampclas(
        "train", tmp_path / "plain", *inspection, "train.max_steps=6", "data.mean=[0.5]", "optimizer.lr=0.1"
    )
    shared = [*inspection, balancing, "eval.monitor=recall", "data.mean=[0.5]", "optimizer.lr=0.1"]
    straight = ampclas("train", tmp_path / "straight", *shared, "train.max_steps=6")
    assert float(table(straight, "per_class.csv")[0]["recall"]) > float(
        table(plain, "per_class.csv")[0]["recall"]
    )
    assert "the baseline of always answering '=ok'" in plain.log
    resumed = ampclas("train", tmp_path / "resumed", *shared, "train.max_steps=3")
    ampclas("train", resumed, *shared, "resume=auto", "train.max_steps=6")
    assert_identical(resumed.tensors(LAST), straight.tensors(LAST))


def test_a_resumed_run_writes_the_files_that_a_kill_left_out(tmp_path, balanced, figures):
    copy = shutil.copytree(balanced.folder, tmp_path / balanced.folder.name)  # The report names its run.
    for name in ("predictions.csv", "thresholds.json", "report.html"):
        (copy / name).unlink()
    ampclas("train", copy, f"resume={copy}", TARGET)
    for name in ("predictions.csv", "thresholds.json", "report.html"):
        assert (copy / name).read_bytes() == (balanced.folder / name).read_bytes()
    assert [axes.get_title() for axes in figures["curves.png"].axes] == ["Loss", "f1", "Learning rate"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("loss.class_weights={defect:5}", "loss.class_weights: there is no class 'defect'"),
        ("loss.class_weights={defect:-5}", "loss.class_weights.defect: must be at least 0"),
        ("loss.class_weights=balance", "loss.class_weights: expected one of balanced"),
        ("eval.positive_class=ok", "there is no class 'ok'. Did you mean '=ok'?"),
    ],
)
def test_a_class_that_is_none_is_refused(tmp_path, inspection, override, message):
    assert message in refusal("train", tmp_path, *inspection, override)


def test_no_epochs_score_and_save_the_starting_weights(tmp_path, inspection, balanced):
    run = ampclas("train", tmp_path, *inspection, f"model.pretrained={balanced}", "train.epochs=0")
    assert (run.summary["steps"], run.summary["val"]["top1"]) == (0, balanced.summary["val"]["top1"])
    assert_identical(
        run.tensors("checkpoints/best.safetensors")["model/head.weight"], run.tensors()["head.weight"]
    )
    assert ampclas("train", tmp_path, f"resume={run}", TARGET, "train.epochs=1").summary["steps"] == 4


def test_compare_shows_what_differs_and_what_had_no_effect(tmp_path, monkeypatch, capsys, figures):
    monkeypatch.chdir(tmp_path)
    shared = ["model.width=2", "train.max_steps=20", "eval.monitor=f1", "eval.batch_size=400"]
    runs = {"2024_01_05": [], "b": ["amp.use_promote=false"], "c": ["optimizer.lr=0.02"]}
    scores = [
        ampclas("train", tmp_path / name, *shared, *own).summary["val"]["f1"] for name, own in runs.items()
    ]
    capsys.readouterr()
    rows = table(ampclas("compare", tmp_path / "out", "runs=[2024_01_05,b, c/]"), "compare.csv")
    assert list(rows[0])[:4] == ["run", "amp.use_promote", "optimizer.lr", "status"]
    assert [(row["run"], float(row["f1"])) for row in rows] == list(zip(runs, scores, strict=True))
    said = capsys.readouterr().out
    assert "The winner is run c, with f1" in said
    assert "Runs 2024_01_05 and b differ only in amp.use_promote, which had no effect." in said
    assert "optimizer.lr, which" not in said
    titles = [axes.get_title() for axes in figures["compare.png"].axes]
    assert (titles[0], titles[-2:]) == ("f1", ["Training loss", "Validation f1"])
    assert "has no config.yaml" in refusal("compare", tmp_path / "out", "runs=[b,out]")


def test_compare_reads_the_folders_of_released_runs(tmp_path):
    runs = [ROOT / f"tests/commands/format_{number}" for number in (1, 2)]
    rows = table(ampclas("compare", tmp_path, f"runs=[{runs[0]},{runs[1]}]"), "compare.csv")
    expected = [json.loads((run / "summary.json").read_text())["status"] for run in runs]
    assert [row["status"] for row in rows] == expected
