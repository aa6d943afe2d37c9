"""Files that users hand on hold no absolute path, no value of a variable and no comment from their code."""

import dataclasses
import io
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnx_ir
import pytest
import torch

import ampclas
from tests import support
from tests.inference import private_parts
from tests.inference.private_parts import received
from tests.support import ROOT, refusal
from trainer.config.after_training import overridden
from trainer.inference import standalone
from trainer.runs import withheld
from trainer.runs.opening import open_run

SECRET = "sesame-7f3a9b"
NET, STEP, TRACKER = (f"{private_parts.__name__}.{name}" for name in ("Net", "unchanged", "Tracker"))
TARGETS = f"targets=[{NET},{STEP},{TRACKER}]"
BEST = "checkpoints/best.safetensors"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The user's own folder, which also stands in for their cache."""
    folder = tmp_path_factory.mktemp("jane_roe")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(withheld, "cache_folder", lambda: folder / "cache")
        patch.setenv("MY_TOKEN", SECRET)
        patch.setenv("MY_WIDTH", "3")
        yield folder


@pytest.fixture(scope="module")
def keys(home, colours):
    root = shutil.copytree(colours, home / "data")
    shutil.move(root / "val_list.txt", home / "val_list.txt")
    notes = (home / "notes.txt").as_posix()
    return [
        *("data=list", f"data.root={root}", f"data.val_list={home / 'val_list.txt'}", "data.image_size=12"),
        *("model=custom", f"model._target_={NET}", f"model.args.notes='{notes}'"),
        *("model.args.token=${oc.env:MY_TOKEN}", "model.args.width='${oc.decode:${oc.env:MY_WIDTH}}'"),
        f"data.eval_transforms=[{{_target_:{STEP},token:'Bearer ${{model.args.token}}',notes:'{notes}'}}]",
        f"callbacks=[{{_target_:{TRACKER},args:{{token:'${{oc.env:MY_TOKEN}}',notes:'file://{notes}'}}}}]",
        *("train.max_steps=2", "train.batch_size=8", "data.workers=0", "amp.level=O0"),
    ]


@pytest.fixture(scope="module")
def run(home, keys):
    return support.ampclas("train", home / "run", *keys)


@pytest.fixture
def elsewhere(run, tmp_path, monkeypatch):
    """A checkpoint on its own, on a machine that has never seen the run."""
    monkeypatch.setattr(withheld, "cache_folder", lambda: tmp_path / "another cache")
    return Path(shutil.copy(run.folder / BEST, tmp_path))


def contents(data):
    yield data
    if zipfile.is_zipfile(io.BytesIO(data)):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for name in archive.namelist():
                yield from contents(archive.read(name))


def assert_private(files, *words):
    """No file holds one of the words, also inside an archive. `files` may not be empty."""
    files = [path for path in files if path.is_file()]
    assert files
    for path in files:
        for data in contents(path.read_bytes()):
            assert [word for word in words if word.encode() in data] == [], path.name


def assert_shippable(files):
    places = (ROOT.as_posix(), json.dumps(str(ROOT))[1:-1], "site-packages", "jane_roe")
    assert_private(files, SECRET, "private remark", *places)


def test_weights_and_pages_name_no_place_and_no_secret(run, keys, home, tmp_path):
    assert "labelled <b>" in (run.folder / "report.html").read_text(encoding="utf-8")
    support.ampclas("eval", tmp_path / "eval", f"checkpoint={run}", TARGETS)
    root = shutil.copytree(home / "data", home / "damaged")
    (root / "train/red/0.png").write_text("no image")
    support.ampclas("check_data", tmp_path / "check", *keys, f"data.root={root}")
    assert "0.png: cannot read" in (tmp_path / "check/check_data.html").read_text(encoding="utf-8")
    assert_shippable([*run.folder.rglob("*.safetensors"), *run.folder.glob("*.html")])
    assert_shippable(tmp_path.rglob("*.html"))


@pytest.mark.parametrize("form", ["format=onnx", "amp.level=O2", "quantize=int8 max_drop=1", "format=pt2"])
def test_an_export_names_no_place_no_secret_and_no_source(run, tmp_path, form):
    support.ampclas("export", tmp_path, f"checkpoint={run}", TARGETS, *form.split())
    assert_shippable(tmp_path.iterdir())


def test_the_second_file_of_weights_and_the_script_are_the_exports_own(run, tmp_path, monkeypatch):
    def as_if_large(self, path, **_):
        onnx_ir.save(self.model, path, external_data=f"{path.name}.data", size_threshold_bytes=200)

    (tmp_path / "model.onnx.data").write_text("mine")
    with monkeypatch.context() as patch:
        patch.setattr(torch.onnx.ONNXProgram, "save", as_if_large)
        support.ampclas("export", tmp_path, f"checkpoint={run}", TARGETS)
    assert (tmp_path / "model.onnx.original.data").read_text() == "mine"
    assert_shippable(tmp_path.iterdir())
    script = (tmp_path / "predict.py").read_bytes()
    (tmp_path / "predict.py").write_text("edited")
    support.ampclas("export", tmp_path, f"checkpoint={run}", TARGETS)
    assert (tmp_path / "predict.py").read_text() == "edited"
    assert (tmp_path / "predict.new.py").read_bytes() == script
    assert not (tmp_path / "model.onnx.data").exists()


def test_the_script_gives_a_custom_step_its_variable():
    hidden = {"headers": ["<env Bearer ${oc.env:MY_TOKEN}>"], "size": 3}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MY_TOKEN", SECRET)
        assert standalone.from_environment(hidden) == {"headers": [f"Bearer {SECRET}"], "size": 3}


def test_trusted_code_gets_its_values_again_after_a_resume(run, home, tmp_path, monkeypatch):
    notes = (home / "notes.txt").as_posix()
    monkeypatch.setenv("MY_TOKEN", "a-newer-token")
    monkeypatch.delenv("MY_WIDTH")  # It set the architecture, so the checkpoint has its value.
    received.clear()
    resumed = support.ampclas("train", tmp_path, f"resume={run}", TARGETS, "train.max_steps=3")
    assert received == {
        "model": ("a-newer-token", notes),
        "transform": ("Bearer a-newer-token", notes),
        "callback": ("a-newer-token", f"file://{notes}"),
        "state": ("a-newer-token", f"file://{notes}"),
    }
    assert_private(resumed.folder.rglob("*.safetensors"), "a-newer-token", "jane_roe")


def test_only_code_that_is_named_reads_the_environment(run, monkeypatch):
    assert SECRET not in repr(open_run(run.folder, "run").config)
    opened = ampclas.load(run.folder, targets=[NET, STEP]).config
    assert (opened.model.args["token"], SECRET in repr(opened.callbacks)) == (SECRET, False)
    monkeypatch.delenv("MY_TOKEN")
    with pytest.raises(ampclas.UserError, match=r"model\.args\.token: .*MY_TOKEN"):
        ampclas.load(run.folder, targets=[NET, STEP])


@pytest.mark.parametrize("text", ["<env ${oc.env:MY_TOKEN}>", "${oc.env:MY_TOKEN}"])
def test_a_checkpoint_cannot_choose_to_read_a_variable_as_a_path(run, tmp_path, text):
    saved = open_run(run.folder, "run").saved
    config = overridden(saved.config, data={"root": text})
    dataclasses.replace(saved, config=config).save(tmp_path / "other.safetensors")
    assert SECRET not in repr(open_run(tmp_path / "other.safetensors", "run").config)


def test_a_copied_run_or_checkpoint_still_finds_its_data(run, tmp_path, monkeypatch):
    def score(checkpoint):
        return support.ampclas("eval", tmp_path / "eval", f"checkpoint={checkpoint}", TARGETS).summary["val"]

    assert score(shutil.copy(run.folder / BEST, tmp_path)) == run.summary["val"]
    monkeypatch.setattr(withheld, "cache_folder", lambda: tmp_path / "another cache")
    assert score(shutil.copytree(run.folder, tmp_path / "moved")) == run.summary["val"]


def test_without_its_paths_a_checkpoint_predicts_and_names_the_keys_to_give(run, elsewhere, home, tmp_path):
    image = np.zeros((9, 9, 3), np.uint8)
    theirs, ours = (ampclas.load(each, targets=[NET, STEP]) for each in (elsewhere, run.folder))
    assert theirs.predict(image) == ours.predict(image)
    command = ("eval", tmp_path / "eval", f"checkpoint={elsewhere}", TARGETS)
    assert refusal(*command).endswith("Add data.root=... data.val_list=...")
    given = [f"data.root={home / 'data'}", f"data.val_list={home / 'val_list.txt'}"]
    assert support.ampclas(*command, *given).summary["val"] == run.summary["val"]


def test_a_root_from_a_variable_is_read_from_it_again(home, colours, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_DATA", str(shutil.copytree(colours, tmp_path / "on_monday")))
    keys = ["data=list", "data.root=${oc.env:MY_DATA}", "data.val_list=val_list.txt", "data.image_size=12"]
    summary = ampclas.train(*keys, "train.max_steps=1", "model.width=2", f"output_dir={tmp_path / 'run'}")
    monkeypatch.setenv("MY_DATA", str((tmp_path / "on_monday").rename(tmp_path / "on_tuesday")))
    scored = support.ampclas("eval", tmp_path / "eval", f"checkpoint={tmp_path / 'run'}")
    assert scored.summary["val"] == summary["val"]
    assert_private(
        [tmp_path / "run" / BEST, *(home / "cache/paths").iterdir(), tmp_path / "run/train.log"], "on_monday"
    )


@pytest.mark.parametrize(
    ("text", "is_a_path"),
    [
        *((text, True) for text in ("/home/j/a b", r"C:\Users\j", "D:/j", r"\\nas\j", "//nas/j", "/数据/j")),
        *((text, True) for text in ("sqlite:////home/j.db", "file:///C:/j", "--out=/j", "local-dir:/j")),
        *((text, False) for text in ("timm/resnet18", "https://example.org/j", "s3://j/k", "/", "a / b")),
    ],
)
def test_the_absolute_paths_of_every_system_are_withheld_and_restored(home, tmp_path, text, is_a_path):
    hider = withheld.Hider()
    hidden = hider.state({text: [text]})
    hider.remember(tmp_path)
    assert ("j" not in repr(hidden)) if is_a_path else hidden == {text: [text]}
    assert withheld.restored_state(hidden, tmp_path) == {text: [text]}
