import subprocess
import sys

import pytest
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from tests.support import ROOT, ampclas, refusal
from trainer.commands import cli
from trainer.config.schema import parse, to_plain
from trainer.config.train import TrainConfig, parse_train_config

CHOICES = [f"{path.parent.name}={path.stem}" for path in sorted((ROOT / "configs").glob("*/[!_]*.yaml"))]
REQUIRED = {f"{group}._target_": "x.y" for group in ("data", "loss", "optimizer", "schedule")}
REQUIRED |= {
    "optimizer.algorithm": "adopt",
    "data.root": "x",
    "model.name": "x",
    "model._target_": "x.y",
    "loss.terms": [{"name": "bce"}],
}


@pytest.mark.parametrize("choice", CHOICES)
def test_every_shipped_config_composes_and_round_trips(choice):
    with initialize_config_dir(str(ROOT / "configs"), version_base="1.3"):
        composed = compose("train", [choice])
    for key in OmegaConf.missing_keys(composed):
        OmegaConf.update(composed, key, REQUIRED[key])
    config = parse_train_config(OmegaConf.to_container(composed))
    assert parse(TrainConfig, to_plain(config)) == config


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("amp.levle=O2", "amp.levle: unknown key. Did you mean 'amp.level'"),
        ("+amp.levle=O2", "amp.levle: unknown key. Did you mean 'level'"),
        ("+epochs=2", "epochs: unknown key"),
        ("amp.use_promote=2", "amp.use_promote: expected true or false, got 2"),
        ("amp.level=O3", "amp.level: expected one of O0, OD, O1, O2"),
        ("amp.level=O0,O1", "for a sweep add -m"),
        ("amp.custom_black_list=[liner]", "unknown op 'liner'. Did you mean 'linear'"),
        ("amp.custom_black_list=[linear] amp.custom_white_list=[linear]", "both hold 'linear'"),
        ("amp.custom_black_list=[linear", "Cannot read"),
        (
            "amp.fp32_modules=[haed]",
            "amp.fp32_modules: 'haed' matches nothing in this model. Did you mean 'head'",
        ),
        ("train.batch_size=0", "train.batch_size: must be at least 1"),
        ("train.epochs=1.5", "train.epochs: expected a whole number"),
        ("optimizer.lr=fast", "optimizer.lr: expected a number"),
        ("optimizer.lr=${nowhere}", "optimizer.lr"),
        ("optimizer.nesterov=true", "belongs to optimizer=momentum"),
        ("optimizer=adam", "optimizer: unknown choice 'adam'. Did you mean 'adamw'"),
        ("data=folder", "data.root: this key is required"),
        ("data=folder data.root=/no/such/place", "data.root: there is no folder"),
        ("data.mean=[0.1,0.2]", "data.mean: got 2 values"),
        ("data.train_transforms=[{name:flp}]", "data.train_transforms[0].name: unknown choice 'flp'"),
        ("data.train_transforms=[{name:rand_augment,config:rand-x9}]", "not a timm string"),
        ("data.train_transforms=[random_erasing,flip]", "Put it last"),
        ("device=abacus", "device: unknown device"),
        ("device=cuda:99", "device: this machine has no"),
        ("model=timm model.name=resnet81", "timm has no 'resnet81'"),
        ("model=torchvision model.name=alexnet", "Check data.image_size"),
        ("model=resnet18 +model.args.deep=1", "model.args"),
        ("model=custom model._target_=no.such.factory", "model._target_: cannot import"),
        ("model=custom model._target_=tests.models.Overflowing", "missing a required argument: 'batches'"),
        ("model.pretrained=true", "small_cnn has no published weights"),
        ("model.freeze=[*]", "no parameter is left to train"),
        ("loss=bce_probability", "ends in a sigmoid"),
        ("loss.class_weights=[1,2]", "got 2 values for 10 classes"),
        ("eval.metrics=[map]", "'map' is no metric for single-label data"),
        (
            "data=list data.root=x data.multilabel=true eval.metrics=[top1]",
            "'top1' is no metric for multi-label",
        ),
        ("data=list data.root=x data.multilabel=true loss=cross_entropy", "Use loss=bce"),
        ("experiment=null", "experiment: null is none of its choices"),
        ("data.image_size=3000000", "Out of memory. Lower train.batch_size or data.image_size"),
        (
            "model=custom model._target_=tests.models.Plain data.multi_scale=[8,12]",
            "data.multi_scale: the model",
        ),
        ("resume=/no/such/run", "resume: /no/such/run does not exist"),
    ],
)
def test_a_mistake_gets_a_short_message_and_starts_nothing(tmp_path, overrides, expected):
    message = refusal("train", tmp_path / "run", *overrides.split())
    assert expected in message
    assert len(message) < 400
    assert not (tmp_path / "run").exists()


def test_a_mistake_is_reported_without_a_traceback_and_before_torch_loads(tmp_path):
    command = [sys.executable, "-X", "importtime", ROOT / "tools/train.py", "amp.custom_black_list=[sofmax]"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    *imports, message = done.stderr.splitlines()
    assert (done.returncode, message) == (
        1,
        "Error: amp.custom_black_list: unknown op 'sofmax'. Did you mean 'softmax'?",
    )
    assert all(line.startswith("import time:") and not line.endswith(" torch") for line in imports)


def test_a_users_own_config_builds_on_ours(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "defaults:\n  - train\n  - _self_\namp: {level: O1}\ntrain: {max_steps: 1}\n"
    )
    run = ampclas("train", tmp_path / "données (2)", "--config-dir", str(tmp_path), "--config-name", "mine")
    assert (run.summary["amp"]["level"], run.summary["steps"]) == ("O1", 1)


MINE = "# @package _global_\ndefaults:\n  - train\n  - _self_\n# für 猫\namp:\n  level: O1\n"
BOMB = "a0: &a0 [x, x, x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


def composed(folder, content, name="mine.yaml"):
    (folder / name).write_bytes(content)
    cli.run(
        "train", ["--config-dir", str(folder), "--config-name", "mine", "--cfg", "job", "amp.dtype=float16"]
    )


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (MINE.replace("\n", "\r\n").encode("utf-8-sig"), "mine.yaml"),
        (MINE.replace("\n", " \r\n\r\n").encode("utf-16"), "mine.yaml"),
        (MINE.replace("  ", "\u00a0\u00a0").encode(), "mine.yaml"),
        (f"---\n{MINE}...\n".encode(), "mine.yml"),
    ],
    ids=["notepad", "powershell", "pasted", "yml"],
)
def test_a_config_means_the_same_however_it_is_saved(tmp_path, capsys, content, name):
    composed(tmp_path, MINE.encode())
    plain = capsys.readouterr().out
    (tmp_path / "mine.yaml").unlink()
    composed(tmp_path, content, name)
    assert capsys.readouterr().out == plain
    assert "level: O1" in plain


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (MINE.replace("  level", "\tlevel").encode(), r", line 7: .* Use spaces, not tabs"),
        (f'{MINE}output_dir: "C:\\Users\\me"'.encode(), r", line 8: .* 'single quotes'"),
        (f"{MINE}amp: {{}}".encode(), ", line 8: found duplicate key amp"),
        ("seed: 1 # é".encode("cp1252"), ": this is not UTF-8 text"),
        (b"- seed: 1", ": a config holds keys and values"),
        (BOMB.encode(), ", line 6: a config may hold 50,000 values"),
        (b"a: &a [*a]", r", line 1: \*a stands inside"),
        (b"a: " + b"[" * 50 + b"]" * 50, ", line 1: a config may be nested 40 deep"),
        (b"#" * 1_000_001, ": a config may have 1,000,000 bytes"),
        (b"a: !!python/object/apply:os.getpid []", ", line 1: could not determine a constructor"),
    ],
    ids=range(10),
)
def test_a_config_that_cannot_be_read_is_named_with_its_line(tmp_path, content, expected):
    with pytest.raises(SystemExit, match=rf"^Error: \S+/mine\.yaml{expected}"):
        composed(tmp_path, content)


def test_a_config_without_our_defaults_is_told_to_start_with_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").write_text("amp: {level: O1}")
    with pytest.raises(SystemExit, match=r"starts with defaults: \[train, _self_\]"):
        cli.run("train", ["--config-dir", str(tmp_path), "--config-name", "mine"])


def test_running_out_of_memory_in_a_step_names_the_key(tmp_path):
    message = refusal("train", tmp_path, "model=custom", "model._target_=tests.models.Greedy")
    assert message.startswith(
        "Error: Out of memory. Not even 1 image(s) at a time fit. Lower data.image_size"
    )


def test_the_default_job_has_no_idle_key_of_its_data(tmp_path):
    assert "data.decoding" not in ampclas("train", tmp_path / "a", "train.epochs=0").summary["no_effect"]
    given = ampclas("train", tmp_path / "b", "train.epochs=0", "data.decoding=pillow")
    assert "data.decoding" in given.summary["no_effect"]
