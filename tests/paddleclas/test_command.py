import subprocess
import sys

import pytest
import yaml
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from tests.paddleclas.recipes import CROP, NORMALIZE, TRAIN, config, multilabel, saved
from tests.paddleclas.test_conversion import FULL, OPS
from tests.support import ROOT, ampclas
from trainer.commands import cli
from trainer.config.data import without_list_keys
from trainer.config.train import parse_train_config


def run(*arguments):
    cli.run("import_paddleclas", list(map(str, arguments)))


def refusal(*arguments):
    with pytest.raises(SystemExit) as exited:
        run(*arguments)
    return exited.value.code


def composed(folder, name, *overrides):
    with initialize_config_dir(str(folder), version_base="1.3"):
        values = compose(name, [f"hydra.searchpath=[file://{cli.CONFIG_DIR}]", *overrides])
    return OmegaConf.to_container(values, resolve=True)


@pytest.mark.parametrize("kind", ["single", "multi"])
def test_an_imported_config_trains_on_the_lists_as_they_are(tmp_path, colours, monkeypatch, kind):
    monkeypatch.chdir(colours.parent)
    root, masks = f"./{colours.name}", [{"Cutout": {"length": 8}}, {"GridMask": {"d1": 4, "d2": 9}}]
    changes = FULL | {
        OPS: [CROP, {"RandAugment": None}, NORMALIZE, *masks],
        f"{TRAIN}.sampler": {"name": "MultiScaleSampler", "scales": [32, 64], "first_bs": 8},
    }
    if kind == "multi":
        changes = multilabel(root) | {"Loss.Train": [{"MultiLabelLoss": {"weight_ratio": True}}]}
    run(f"input={saved(tmp_path / 'theirs.yaml', changes, root)}", f"output={tmp_path}/ours/deep/birds.yaml")
    where = ["--config-dir", str(tmp_path / "ours"), "--config-name", "deep/birds"]
    summary = ampclas("train", tmp_path / "run", *where, "train.max_steps=2").summary
    assert (summary["status"], summary["steps"], summary["val"]["samples"]) == ("completed", 2, 6)


def test_a_second_import_keeps_an_edited_output_and_replaces_any_other(tmp_path):
    keys = f"input={saved(tmp_path / 'theirs.yaml', FULL)}", f"output={tmp_path}/ours.yaml"
    run(*keys), run(*keys)
    assert not list(tmp_path.glob("*.original*"))
    edited = (tmp_path / "ours.yaml").read_text("utf-8") + "seed: 7\n"
    (tmp_path / "ours.yaml").write_text(edited, "utf-8")
    run(*keys)
    assert (tmp_path / "ours.original.yaml").read_text("utf-8") == edited


def test_hydra_composes_what_was_checked(tmp_path):
    changes = FULL | {
        f"{TRAIN}.dataset.image_root": "a: ${b} #é/1e5",
        f"{TRAIN}.dataset.cls_label_path": "no",
    }
    run(f"input={saved(tmp_path / 'theirs.yaml', changes)}", f"output={tmp_path}/ours.yaml")
    assert parse_train_config(composed(tmp_path, "ours")) == config(changes)


def test_the_output_holds_only_differences_and_takes_another_model_or_data(tmp_path):
    theirs = saved(tmp_path / "theirs.yaml", {"Arch.name": "Xception41_deeplab"})
    run(f"input={theirs}", f"output={tmp_path}/ours.yaml")
    written = yaml.safe_load((tmp_path / "ours.yaml").read_text())
    assert written["optimizer"] == {"lr": 0.02, "momentum": 0.8, "weight_decay": 0}
    assert not {"loss", "schedule", "eval", "distributed"} & set(written)
    assert parse_train_config(composed(tmp_path, "ours")).model.args == {"bn_momentum": 0.01}
    values = composed(tmp_path, "ours", "model.name=resnet18", "data=digits")
    changed = parse_train_config(values | {"data": without_list_keys(values["data"])})
    assert (changed.model.args, changed.data.name, changed.data.image_size) == ({}, "digits", 32)


def test_overrides_change_one_place_of_an_anchor(tmp_path, capsys):
    path = saved(tmp_path / "theirs.yaml")
    assert "*id001" in path.read_text()  # NormalizeImage, which both lists share
    overrides = [
        "-o",
        f"{OPS}.3.NormalizeImage.mean=[0,0,0]",
        "-o",
        "AMP.level=O2",
        "-oOptimizer.lr.learning_rate=1e-1",
    ]
    run(f"input={path}", *overrides, f"output={tmp_path}/ours.yaml", "-o", f"{OPS}.2=None", "--all")
    ours = yaml.safe_load((tmp_path / "ours.yaml").read_text())
    assert (ours["data"]["mean"], ours["amp"]["dtype"], ours["optimizer"]["lr"]) == (
        [0, 0, 0],
        "float16",
        0.1,
    )
    assert ours["data"]["train_transforms"] == [{"name": "random_resized_crop"}]
    printed = capsys.readouterr().out
    assert "the mean and std of training, not its own" in printed
    assert "\n  Global.epochs\n" in printed


def test_a_folder_gives_a_table_whatever_it_holds(tmp_path, capsys):
    theirs, ours = tmp_path / "theirs", tmp_path / "theirs" / "ours"
    for name in ("train.yaml", "sub/a.yaml", "sub/a.yml"):
        saved(theirs / name)
    for name in ("Odd", "Odder"):
        saved(theirs / f"{name}.yaml", {"Arch.name": name})
    for name, text in {"broken": "a: [", "list": "- 1", "empty": "", "old": "ARCHITECTURE: {}"}.items():
        (theirs / f"{name}.yaml").write_text(text)
    for _ in range(2):
        run(f"input={theirs}", f"output={ours}")
        printed = " ".join(capsys.readouterr().out.split())
        assert "3 of 9 configs converted" in printed
        assert "2 an architecture with no counterpart" in printed
    written = {path.relative_to(ours).as_posix() for path in ours.rglob("*.yaml")}
    assert written == {"train_imported.yaml", "sub/a.yaml", "sub/a_imported.yaml"}
    run(f"input={theirs}", f"output={ours}", "model=small_cnn")
    assert [composed(ours, name)["model"]["source"] for name in ("Odd", "train_imported")] == [
        "small_cnn",
        "paddleclas",
    ]


def test_no_input_and_no_strangers_file_is_overwritten(tmp_path):
    path, other = saved(tmp_path / "theirs.yaml"), tmp_path / "mine.yaml"
    before = path.read_text()
    other.write_text("seed: 1\n")
    assert "is the input" in refusal(f"input={path}", f"output={path}", "overwrite=true")
    assert "is the input" in refusal(f"input={tmp_path}", f"output={tmp_path}", "overwrite=true")
    assert "overwrite=true" in refusal(f"input={path}", f"output={other}")
    assert (path.read_text(), other.read_text()) == (before, "seed: 1\n")
    run(f"input={path}", f"output={other}", "overwrite=true")
    assert "defaults:" in other.read_text()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("inptu=x", "Did you mean 'input'"),
        ("input=absent.yaml", "absent.yaml does not exist"),
        ("output=train.yaml", "would find our own train.yaml"),
        ("output=ours.json", "Use ours.yaml"),
        ("output=theirs.yaml/ours.yaml", "cannot write"),
        ("Global.epochs=2", "put -o before"),
        ("-o Global.epochs", "expected Key.sub=value"),
        ("-o Loss.Train.3.CELoss.weight=1", "Loss.Train is a list of 1"),
        ("-o Global.epochs.x=1", "Global.epochs is 8"),
        ("-o Global.epochs=many", "Global.epochs: expected a whole number"),
        ("-o AMP.scale_loss=1e-9", "amp.loss_scale.init: must be"),
        ("-o Arch.name=Unheard", "model=timm:resnet50"),
        ("model=timm model.name=resnet81", "'resnet81' is not in timm"),
    ],
)
def test_a_mistake_gets_a_short_message_and_writes_nothing(tmp_path, monkeypatch, arguments, expected):
    monkeypatch.chdir(saved(tmp_path / "theirs.yaml").parent)
    assert expected in refusal("input=theirs.yaml", "output=ours.yaml", *arguments.split())
    assert [path.name for path in tmp_path.iterdir()] == ["theirs.yaml"]


def test_the_script_converts_without_loading_torch(tmp_path):
    arguments = [f"input={saved(tmp_path / 'theirs.yaml')}", "output=ours/birds.yaml"]
    command = [sys.executable, "-X", "importtime", ROOT / "tools/import_paddleclas.py", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.endswith("train.py --config-dir ours --config-name birds\n")
    assert not any(line.endswith(" torch") for line in done.stderr.splitlines())
