"""What the Python functions take besides overrides, and what they return."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import example, given
from hypothesis import strategies as st
from omegaconf import OmegaConf

import ampclas
from tests import support
from tests.support import Output, assert_identical, posix_only
from trainer.commands import api, arguments, cli
from trainer.runs import folders

TINY = {"data.image_size": 16, "model.width": 2, "train": {"max_steps": 2, "batch_size": 8}}
ODD = "a, 'b' \"c\" ${d} \\${e} 猫=[f]\\"

texts = st.lists(st.sampled_from([*"\\\"',:=${}[]# \n1aé", "${", "null", "1e3"]), max_size=5).map("".join)
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts | st.integers(), inner),
    max_leaves=4,
)


@given(values)
@example({ODD: [ODD, {"name": ODD}]})
def test_any_value_of_a_mapping_arrives_as_given(value):
    [override] = cli.all_for_hydra("train", arguments.overrides_for({"model.args.x": value}))
    OmegaConf.create([override])  # Hydra keeps each override in its own config.
    config = OmegaConf.create({"x": OverridesParser.create().parse_override(override).value()})
    assert OmegaConf.to_container(config, resolve=True)["x"] == value


def test_keys_may_be_dotted_or_nested_and_values_of_other_types():
    data = {"root": Path(ODD), "image_size": np.array([8, 16]), "exclude": (ODD, "b"), "suffix": "007"}
    data |= {"label_map": {ODD: "null", None: None, np.int64(3): 1.5}, "where": {"a.b": ["x,y"]}}
    data |= {"train_transforms": [{"name": "flip", "p": np.float32(0.25)}], "val_list": None}
    config = api.training_config(
        *arguments.overrides_for({"data": "list", "seed": np.int64(3), "train.drop_last": np.True_}),
        *arguments.overrides_for({"data": data, "experiment": None, "optimizer": {"lr": 1e-5}}),
    )
    assert (config.seed, config.train.drop_last, config.optimizer.lr) == (3, True, 1e-5)
    assert (config.data.root, config.data.suffix) == (str(Path(ODD)), "007")
    assert (config.data.image_size, config.data.exclude) == ((8, 16), (ODD, "b"))
    assert config.data.label_map == {ODD: "null", "": None, "3": "1.5"}
    assert (config.data.where, config.data.train_transforms[0].p) == ({"a.b": ["x,y"]}, 0.25)


def test_a_folder_is_the_data_and_a_yaml_file_the_config(tmp_path, colours):
    (tmp_path / "mine.yaml").write_text("defaults: [train, {override data: folder}, _self_]\nseed: 5\n")
    first = ampclas.train(colours, TINY, {"output_dir": tmp_path / "a, ${b} é"})
    second = ampclas.train(tmp_path / "mine.yaml", str(colours), TINY, f"output_dir={tmp_path / 'b'}")
    assert first == Output(tmp_path / "a, ${b} é").summary
    compared = ampclas.compare(first, tmp_path / "b", {"output_dir": tmp_path / "both"})
    assert compared == Output(tmp_path / "both").json("compare.json")
    assert [run["settings"] for run in compared["runs"]] == [{"seed": "0"}, {"seed": "5"}]
    assert [run["val"] for run in compared["runs"]] == [first["val"], second["val"]]
    with pytest.raises(ampclas.UserError, match="holds a run"):
        ampclas.train(tmp_path / "b")


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda root: ampclas.train(root, {"data.root": root}), "given twice"),
        (lambda root: ampclas.train(root / "train_list.txt"), "no YAML file and no folder"),
        (lambda root: ampclas.train(root / "nothing"), "does not exist"),
        (lambda root: ampclas.train(root / "a.yaml", config="b.yaml"), "Keep one"),
        (lambda root: ampclas.train({"train": {"epoch": 1}}), "Did you mean 'train.epochs'"),
        (lambda root: ampclas.train("seed = 1"), "Cannot read"),
        (lambda root: ampclas.train({"seed": object()}), "seed: a config holds"),
        (lambda root: ampclas.train(pd.DataFrame()), "table="),
        (lambda root: ampclas.train(table=[1]), "expected a pandas DataFrame"),
        (lambda root: ampclas.evaluate(root), "holds no checkpoint"),
        (lambda root: ampclas.export({}), "summary that train returned"),
        (lambda root: ampclas.compare([root]), "at least two"),
        (lambda root: ampclas.check_data("data=folder"), "data.root: this key is required"),
    ],
)
def test_a_mistake_is_a_user_error(colours, call, expected):
    with pytest.raises(ampclas.UserError, match=expected):
        call(colours)


@pytest.fixture
def frame(colours, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = sorted(colours.glob("train/*/*.png"))
    return pd.DataFrame({"path": paths, "label": [path.parent.name for path in paths]})


def test_a_run_on_a_table_evaluates_and_resumes_after_it_has_moved(tmp_path, colours, frame):
    relative = frame.assign(path=[path.relative_to(colours) for path in frame.path])
    constant = "schedule=constant"
    whole = ampclas.train(
        colours, TINY, constant, "train.max_steps=3", "train.checkpoint_every=1", table=relative
    )
    summary = ampclas.train(colours, TINY, constant, "output_dir=run", table=relative)
    assert summary["classes"] == ["blue", "green", "red"]
    compared = ampclas.compare([whole, summary])
    assert "data.train_list" not in compared["runs"][0]["settings"]

    shutil.move("run", "moved")
    assert support.ampclas("eval", tmp_path / "eval", "checkpoint=moved").summary["val"] == summary["val"]
    repeated = ampclas.train(Path("moved/config.yaml"))
    assert len(list(Path(repeated["output_dir"]).glob("table-*"))) == 1
    assert_identical(Output(Path(repeated["output_dir"])).tensors(), Output(Path("moved")).tensors())
    cli.run("train", ["resume=moved", "train.max_steps=3"])
    assert_identical(Output(Path("moved")).tensors(), Output(Path(whole["output_dir"])).tensors())
    assert "train_list" not in Output(Path("moved")).log.partition("Settings differ")[2].splitlines()[0]
    assert ampclas.train("resume=moved", "train.max_steps=4", table=relative)["steps"] == 4


def test_the_other_commands_take_a_summary_and_return_their_json(tmp_path, colours, frame):
    shutil.copytree(colours / "train", "train")
    table = frame.assign(
        path=[path.relative_to(colours) for path in frame.path], part=["train", "train", "val", "test"] * 6
    )
    summary = ampclas.train(
        "experiment=finetune", "model=small_cnn", "model.pretrained=false", TINY, table=table
    )
    shutil.rmtree("train")  # The run lies below the old root, and its table does not move with the images.
    scores = ampclas.evaluate(summary, "split=test", colours)
    assert scores == Output(Path(scores["output_dir"])).summary
    assert scores["test"]["samples"] == 6
    exported = ampclas.export(summary["output_dir"], {"format": "pt2"})
    written = Output(Path(exported["output_dir"])).json("model.json")
    assert exported == written | {"status": "completed", "output_dir": exported["output_dir"]}


@pytest.mark.parametrize(
    ("change", "keys", "counts"),
    [
        (
            lambda f: f.astype({"label": pd.CategoricalDtype(["red", "x", "green", "blue"])}),
            {},
            {"blue": 8, "green": 8, "red": 8},
        ),
        (lambda f: f.assign(label=f.label == "red").set_index("path"), {}, {"False": 16, "True": 8}),
        (
            lambda f: f.assign(label=[0, 1, np.nan] * 8).set_index("path").rename_axis(None),
            {"label_map": {np.nan: None}},
            {"0": 8, "1": 8},
        ),
        (
            lambda f: f.assign(label=np.float32([0.1, 0.7] * 12), name="x", category="y"),
            {},
            {"0.1": 12, "0.7": 12},
        ),
        (lambda f: f.assign(label=[["a, b", "猫"], {"猫"}, ()] * 8), {}, {"a, b": 8, "猫": 16}),
        (
            lambda f: f.assign(hot=list(np.eye(2, dtype=bool)) * 12),
            {"columns.label": "hot"},
            {"0": 12, "1": 12},
        ),
        (
            lambda f: f.assign(a=True, b=[0, 1] * 12).rename(columns={"path": 7}),
            {"columns": {"path": "7", "label": ["a", "b"]}},
            {"a": 24, "b": 12},
        ),
    ],
)
def test_the_cells_of_a_table_may_have_any_of_pandas_types(frame, change, keys, counts):
    found = ampclas.check_data(TINY, {"data": keys}, table=change(frame))
    assert found == Output(Path(found["output_dir"])).json("check_data.json")
    train, val = found["counts"]["train"], found["counts"]["val"]
    assert {name: train[name] + val[name] for name in train} == counts


@pytest.mark.parametrize(
    ("setting", "label", "expected"),
    [
        ("output_dir=new/run", None, r"table.iloc\[5\]: its label is blank"),
        ("data.columns.label=kind", "red", "data.columns: table has no column 'kind'"),
        ("data=folder", "red", "table= needs data=list"),
        ("optimizer.lr=-1", "red", "optimizer.lr"),
    ],
)
def test_a_refused_table_leaves_nothing(tmp_path, frame, setting, label, expected):
    frame.loc[5, "label"] = label
    with pytest.raises(ampclas.UserError, match=expected):
        ampclas.train(TINY, setting, table=frame)
    assert not list(tmp_path.iterdir())


def test_another_runs_table_stays_as_it_is(tmp_path, frame):
    ampclas.train(TINY, "output_dir=run", table=frame)
    [table] = tmp_path.glob("run/table-*")
    other = frame.assign(label=["a", "b"] * 12)
    for each, resume, expected in ((frame, None, "another run"), (other, "auto", "classes differ")):
        with pytest.raises(ampclas.UserError, match=expected):
            ampclas.train(TINY, {"output_dir": "run", "resume": resume}, table=each)
    with folders.locked(table.parent), pytest.raises(ampclas.UserError, match="in use"):
        ampclas.train(TINY, "output_dir=run", "resume=auto", table=other)
    assert list(tmp_path.glob("run/table-*")) == [table]
    assert [json.loads(line)["label"] for line in table.read_text().splitlines()] == list(frame.label)


@posix_only("a run on Windows is one process")
def test_several_ranks_train_on_a_table(frame):
    summary = ampclas.train(TINY, "distributed.nproc=2", table=frame)
    assert (summary["status"], summary["ranks"]) == ("completed", 2)
    assert len(list(Path().glob("outputs/*/table-*"))) == 1
