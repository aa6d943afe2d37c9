"""What has one owner: result folders, the matching of classes, `fit`, and the list of commands."""

import shutil
import sys

import pytest
import safetensors.torch
import torch
from hydra import compose, initialize_config_dir

from tests.support import Output, ampclas, assert_identical, refusal
from trainer import commands
from trainer.commands import cli, hydra_errors
from trainer.config.train import parse_train_config
from trainer.engine.fit import fit
from trainer.models.classifier import match_classes
from trainer.runs.results import Results
from trainer.runtime.errors import UserError

TINY = ["data=folder", "data.image_size=8", "model.width=2", "data.workers=0", "amp.level=O0"]


def write(folder, command, model, *names):
    with Results(command, str(folder), names, model).writing() as made:
        for name in names:
            (made / name).write_text(f"{command} {model}")


def test_a_command_replaces_its_own_results_and_no_others(tmp_path):
    write(tmp_path, "eval", "a", "predictions.csv")
    write(tmp_path, "eval", "b", "predictions.csv")
    write(tmp_path, "infer", "b", "predictions.jsonl")
    with pytest.raises(UserError, match="written by eval"):
        write(tmp_path, "infer", "b", "predictions.csv")
    assert (tmp_path / "predictions.csv").read_text() == "eval b"
    (tmp_path / "predictions.csv").unlink()
    write(tmp_path, "infer", "b", "predictions.csv")
    assert (tmp_path / "predictions.csv").read_text() == "infer b"


def test_two_models_exports_never_share_a_description(tmp_path):
    write(tmp_path, "export", "a", "model.onnx", "model.json")
    with pytest.raises(UserError, match=r"model\.onnx is of another model"):
        write(tmp_path, "export", "b", "model.pt2", "model.json")
    assert (tmp_path / "model.json").read_text() == "export a"
    write(tmp_path, "export", "a", "model.pt2", "model.json")
    assert (tmp_path / "model.pt2").exists()


def test_work_that_fails_claims_only_what_it_wrote(tmp_path):
    write(tmp_path, "export", "a", "model.onnx", "model.json")
    results = Results("export", str(tmp_path), ("model.onnx", "model.json"), "b")
    with pytest.raises(ZeroDivisionError), results.writing():
        raise ZeroDivisionError
    with pytest.raises(UserError, match="of another model"):
        write(tmp_path, "export", "b", "model.pt2", "model.json")


def test_a_users_own_file_is_renamed_only_if_a_result_takes_its_name(tmp_path):
    for name in ("config.json", "config.original.json", "thresholds.json"):
        (tmp_path / name).write_text(f"my {name}")
    for _ in range(2):
        with Results("export", str(tmp_path), ("config.json", "thresholds.json")).writing():
            (tmp_path / "config.json").write_text("ours")
    assert {path.name: path.read_text() for path in tmp_path.glob("[!.]*")} == {
        "config.json": "ours",
        "config.original.json": "my config.original.json",
        "config.original1.json": "my config.json",
        "thresholds.json": "my thresholds.json",
    }


def test_training_in_a_users_project_loses_none_of_their_files(tmp_path):
    names = ["config.yaml", "train.log", "predictions.csv", "report.html", "summary.json", "README.md"]
    for name in names:
        (tmp_path / name).write_text(name)
    for steps in (1, 2):
        ampclas("train", tmp_path, "model.width=2", f"train.max_steps={steps}", "resume=auto")
    kept = [*tmp_path.glob("*.original*"), tmp_path / "README.md"]
    assert sorted(path.read_text() for path in kept) == sorted(names)


def test_an_edited_result_is_the_users_own(tmp_path):
    write(tmp_path, "export", "a", "model.json", "predict.py")
    (tmp_path / "predict.py").write_text("my edit")
    write(tmp_path, "export", "a", "model.json", "predict.py")
    assert {path.name: path.read_text() for path in tmp_path.glob("*.py")} == {
        "predict.py": "export a",
        "predict.original.py": "my edit",
    }
    assert not list(tmp_path.glob("model.original*"))


def test_no_file_of_the_earlier_model_stays_among_a_new_ones(tmp_path):
    write(tmp_path, "eval", "a", "summary.json", "thresholds.json")
    with Results("eval", str(tmp_path), ("summary.json", "thresholds.json"), "b").writing():
        (tmp_path / "summary.json").write_text("of b")
    assert [path.name for path in tmp_path.glob("[!.]*")] == ["summary.json"]


def test_a_resume_keeps_what_the_user_changed_in_the_runs_folder(tmp_path):
    ampclas("train", tmp_path, "model.width=2", "train.max_steps=1")
    edits = {name: f"{(tmp_path / name).read_text('utf-8')}# mine" for name in ("config.yaml", "report.html")}
    for name, text in edits.items():
        (tmp_path / name).write_text(text, "utf-8")
    ampclas("train", tmp_path, "train.max_steps=2", "resume=auto")
    kept = {
        path.name.replace(".original", ""): path.read_text("utf-8") for path in tmp_path.glob("*.original*")
    }
    assert kept == edits


@pytest.fixture(scope="module")
def run(tmp_path_factory, colours):
    return ampclas(
        "train", tmp_path_factory.mktemp("run"), *TINY, f"data.root={colours}", "train.max_steps=3"
    )


def test_a_runs_own_tables_survive_infer_into_its_folder(run, colours):
    before, given = (
        (run.folder / "predictions.csv").read_bytes(),
        [f"checkpoint={run}", f"input={colours}/val"],
    )
    assert "holds a run, whose predictions.csv" in refusal("infer", run.folder, *given, "format=csv")
    assert len(ampclas("infer", run.folder, *given).lines("predictions.jsonl")) == 6
    assert (run.folder / "predictions.csv").read_bytes() == before


def test_starting_afresh_keeps_a_best_checkpoint_that_was_left_alone(run, tmp_path):
    best = (run.folder / "checkpoints/best.safetensors").read_bytes()
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/best.safetensors").write_bytes(best)
    ampclas("train", tmp_path, "model.width=2", "train.max_steps=1", "resume=auto")
    assert (tmp_path / "checkpoints/best.original.safetensors").read_bytes() == best


def test_a_finished_run_without_checkpoints_is_not_started_again(run, tmp_path):
    copy = shutil.copytree(run.folder, tmp_path / "run", ignore=shutil.ignore_patterns("*.safetensors"))
    assert "holds a finished run" in refusal("train", copy, "resume=auto")


def test_training_does_not_replace_an_evaluation(run, tmp_path):
    before = ampclas("eval", tmp_path, f"checkpoint={run}").summary
    assert "written by eval" in refusal("train", tmp_path, "train.max_steps=1")
    assert ampclas("eval", tmp_path, f"checkpoint={run}").summary["val"] == before["val"]


def test_classes_are_matched_by_name_and_namesakes_in_order():
    assert match_classes(["crane", "cat", "crane"], ["cat", "eel", "crane", "crane"]) == [1, None, 0, 2]


def test_only_classes_without_names_are_matched_by_position():
    assert match_classes(["0", "1"], ["cat", "dog"]) == match_classes(["cat", "dog"], ["0", "1"]) == [0, 1]
    assert (
        match_classes(["ant", "bee"], ["cat", "dog"]) == match_classes(["0"], ["cat", "dog"]) == [None, None]
    )
    assert match_classes(["0", "1"], ["1", "0"]) == [1, 0]


def renamed(colours, folder, **names):
    shutil.copytree(colours, folder)
    for split in ("train", "val"):
        for old, new in names.items():
            (folder / split / old).rename(folder / split / new)
    return f"data.root={folder}"


def test_a_known_class_keeps_its_row_of_a_pretrained_head(run, colours, tmp_path):
    keys = [*TINY, renamed(colours, tmp_path / "data", blue="sky"), "train.epochs=0"]
    tuned = ampclas("train", tmp_path / "tuned", *keys, f"model.pretrained={run}")
    fresh, trained = (
        ampclas("train", tmp_path / "fresh", *keys).tensors(),
        run.tensors("checkpoints/best.safetensors"),
    )
    assert (run.summary["classes"], tuned.summary["classes"]) == (
        ["blue", "green", "red"],
        ["green", "red", "sky"],
    )
    for name in ("head.weight", "head.bias"):
        assert_identical(tuned.tensors()[name], torch.cat([trained[f"model/{name}"][1:], fresh[name][2:]]))
    assert "start afresh: 'sky'" in tuned.log
    teacher = f"distill.model={{source:small_cnn,width:2,pretrained:'{run}'}}"
    assert "no weights for the class 'sky'" in refusal("train", tmp_path / "taught", *keys, teacher)


def test_a_teacher_with_its_classes_in_another_order_teaches_the_same(run, colours, tmp_path):
    lines = [line.rsplit(" ", 1) for line in (colours / "train_list.txt").read_text().splitlines()]
    (tmp_path / "list.txt").write_text("".join(f"{path} {2 - int(label)}\n" for path, label in lines))
    (tmp_path / "names.txt").write_text("red\ngreen\nblue\n")
    shared = [*TINY[1:], f"data.root={colours}"]
    listed = ["data=list", f"data.train_list={tmp_path}/list.txt", f"data.class_names={tmp_path}/names.txt"]
    listed.append("data.leaks=keep")  # The list has only the first run's training images.
    reversed_run = ampclas(
        "train", tmp_path / "reversed", *shared, *listed, "train.epochs=0", f"model.pretrained={run}"
    )
    assert reversed_run.summary["classes"] == ["red", "green", "blue"]
    first, second = (
        ampclas(
            "train",
            tmp_path / name,
            "data=folder",
            *shared,
            "train.max_steps=2",
            f"distill.checkpoint={teacher}",
        )
        for name, teacher in (("first", run), ("second", reversed_run))
    )
    torch.testing.assert_close(
        first.metrics("train")[0]["loss"], second.metrics("train")[0]["loss"], rtol=1e-6, atol=0
    )


def test_fit_gives_the_same_run_each_time_in_one_process(tmp_path):
    def trained(name, *keys):
        with initialize_config_dir(str(commands.CONFIG_DIR), version_base="1.3"):
            values = cli.plain_values(compose("train", ["model.width=2", "train.max_steps=2", *keys]))
        assert fit(parse_train_config(values | {"output_dir": str(tmp_path / name)}))["status"] == "completed"
        return safetensors.torch.save(Output(tmp_path / name).tensors())

    first, other, again = trained("first"), trained("other", "amp.level=O1", "seed=1"), trained("again")
    assert first == again != other


def test_a_new_command_is_one_module_and_its_yaml(tmp_path, monkeypatch, capsys, request):
    (tmp_path / "greet.py").write_text(
        "from trainer.commands import Command\n"
        "COMMAND = Command('say hello')\n"
        "def main(values):\n"
        "    print('hello', values['name'])\n"
    )
    shutil.copytree(commands.CONFIG_DIR, tmp_path / "configs")
    (tmp_path / "configs/greet.yaml").write_text("defaults: [_hydra, _self_]\nname: you\noutput_dir: null\n")
    monkeypatch.setattr(commands, "__path__", [*commands.__path__, str(tmp_path)])
    request.addfinalizer(lambda: sys.modules.pop("trainer.commands.greet"))
    for module in (cli, hydra_errors):
        monkeypatch.setattr(module, "CONFIG_DIR", tmp_path / "configs")
    for arguments, printed in ((["--help"], "say hello"), (["greet", "name=Ada"], "hello Ada")):
        monkeypatch.setattr(sys, "argv", ["ampclas", *arguments])
        cli.main()
        assert printed in capsys.readouterr().out
    assert "Did you mean 'name'?" in refusal("greet", tmp_path, "nme=Ada")
