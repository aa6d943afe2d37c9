"""`shrink`, with tiny networks of random weights, whose latencies are made up."""

import json
import math
import shutil
import types

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import ampclas as api
from tests.commands.test_stored_scores import CLASSES, SMALL, write_photos
from tests.support import Output, ampclas, assert_identical, refusal
from trainer.commands import api as api_commands
from trainer.data.transforms.pipeline import Preprocessing
from trainer.inference import sessions
from trainer.models import pretrained
from trainer.models.classifier import Classifier
from trainer.models.libraries import timm_model
from trainer.plans.shrink import finishing, planning
from trainer.plans.shrink.timing import Stopwatch
from trainer.runs.opening import open_run

QUICK, SLOW = "test_resnet", "test_efficientnet"
MS_AT_32 = {QUICK: 0.5, SLOW: 3.0, "small_cnn": 400}
KEYS = [f"students=[{QUICK},{SLOW}]", "latency_ms=5", "train.epochs=6", "train.batch_size=8"]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    root = tmp_path_factory.mktemp("shrink")
    write_photos(root)
    ampclas("train", root / "teacher", "data=folder", f"data.root={root / 'data'}", *SMALL, "train.epochs=15")
    return root


@pytest.fixture
def machine(monkeypatch):
    machine = types.SimpleNamespace(offline=set(), int8_speed_up=0.5, ms=dict(MS_AT_32))
    machine.slowdowns = iter(())  # of the first timings

    def latency(stopwatch, classifier, config):
        return machine.ms[config.model.title] * math.prod(classifier.preprocessing.size) / 32**2

    def published(config, size, key):
        if config.name in machine.offline:
            raise pretrained.NotFetchedError(config, key, "there is no network")
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return timm_model(config, size).state_dict()

    monkeypatch.setattr(Stopwatch, "file_of", latency)
    monkeypatch.setattr(Stopwatch, "quickly", lambda stopwatch, ms: ms * next(machine.slowdowns, 1))
    monkeypatch.setattr(Stopwatch, "int8_speed_up", lambda *_: machine.int8_speed_up)
    monkeypatch.setattr(pretrained, "_from_library", published)
    return machine


@pytest.fixture
def keys(shared, machine):
    return [f"checkpoint={shared / 'teacher'}", *KEYS]


def answers(folder, paths):
    session = onnxruntime.InferenceSession(folder / "export/model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    return np.stack([session.run(["scores"], {"image": np.asarray(Image.open(path))})[0] for path in paths])


def test_a_machine_that_is_busy_for_a_moment_does_not_cost_the_student_its_size(tmp_path, keys, machine):
    machine.slowdowns = iter([1, 3, 3])
    run = ampclas("shrink", tmp_path, *keys, "train.epochs=1")
    assert run.summary["shrink"]["image_size"] == [96, 96]


def test_the_result_is_an_ordinary_run_with_its_export_and_a_comparison(tmp_path, shared, keys):
    summary = api.shrink(
        shared / "teacher", *KEYS, {"unlabelled": shared / "more", "output_dir": tmp_path / "run"}
    )
    run, result, teacher = Output(tmp_path / "run"), summary["shrink"], Output(shared / "teacher").summary
    assert run.summary == summary
    # The slower model meets the latency only on images too small to be worth a trial.
    assert [(each["model"], *each["image_size"]) for each in result["tried"]] == [(QUICK, 96, 96)]
    assert (result["score"], result["teacher_score"]) == (summary["val"]["top1"], teacher["val"]["top1"])
    assert (result["teacher_latency_ms"], result["frame_size"], result["dtype"]) == (
        100,
        [128, 128],
        "float32",
    )
    assert result["latency_ms"] > 0
    assert summary["val_images"] == teacher["val_images"]
    assert "and 12 unlabelled" in run.log
    page = (run.folder / "report.html").read_text(encoding="utf-8")
    assert "Accuracy against latency" in page and "teacher: small_cnn" in page and f"student: {QUICK}" in page

    paths = sorted(shared.glob("data/test/*/*.png"))
    scores = answers(run.folder, paths)
    assert [CLASSES[each] for each in scores.argmax(1)] == [path.parent.name for path in paths]
    np.testing.assert_allclose(scores, api.load(run.folder).scores(paths), atol=0.02)
    api.train({"output_dir": tmp_path / "again"}, config=run.folder / "config.yaml")
    assert_identical(Output(tmp_path / "again").tensors(), run.tensors())


def test_a_latency_that_nothing_meets_is_refused_with_the_best_that_can_be_had(tmp_path, keys):
    said = refusal("shrink", tmp_path / "run", *keys, "latency_ms=0.1")
    assert f"The best that can be had is 0.5 ms, with {QUICK} at 32x32" in said
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("given", "said"),
    [
        (["unlabelled=nowhere"], "unlabelled: there is no folder"),
        (["students=[resnet_18]"], "resnet18"),
        (["train.minutes=3"], "that key is minutes"),
        (["train.batch_sise=3"], "batch_size"),
        (["data.eval_transforms=[{name:resize,interpolation:lanczos}]"], "lanczos"),
    ],
)
def test_bad_input_is_refused_before_any_work(tmp_path, keys, monkeypatch, given, said):
    monkeypatch.setattr(Stopwatch, "file_of", None)
    assert said in refusal("shrink", tmp_path / "run", *keys, *given)
    assert not (tmp_path / "run").exists()


def test_the_teachers_folder_is_never_the_students(shared, keys):
    assert "holds another run" in refusal("shrink", shared / "teacher", *keys)
    assert "shrink did not start" in refusal("shrink", shared / "teacher", *keys, "resume=auto")


def test_offline_it_takes_the_student_that_is_there_or_says_what_to_download(
    tmp_path, keys, machine, monkeypatch
):
    machine.offline = {QUICK, SLOW}
    assert f"hf download timm/{QUICK}" in refusal("shrink", tmp_path, *keys)
    machine.offline = {QUICK}
    monkeypatch.setattr(finishing, "finished", lambda request, trust, summary, plan: summary)
    assert f"Chosen: {SLOW} at 32x32" in ampclas("shrink", tmp_path, *keys, "train.epochs=1").log


def test_a_stopped_command_goes_on_with_its_student(tmp_path, shared, keys, machine, monkeypatch, capsys):
    keys = [*keys, f"unlabelled={shared / 'more'}", "train.epochs=2", "train.log_every=1"]
    monkeypatch.setattr(finishing, "finished", lambda request, trust, summary, plan: summary)
    straight = ampclas("shrink", tmp_path / "straight", *keys)

    def stop_at_the_first_epoch(hook):
        if hook.training.progress.steps == 7:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr("trainer.engine.callbacks.pacing.Pacer.on_step", stop_at_the_first_epoch)
        ampclas("shrink", tmp_path / "run", *keys)
    assert "shrink" in capsys.readouterr().err.partition("To go on, run:")[2].split()[1]
    assert "another latency_ms" in refusal("shrink", tmp_path / "run", *keys, "resume=auto", "latency_ms=1")
    machine.ms = {}
    run = ampclas("shrink", tmp_path / "run", *keys, "resume=auto")
    assert "Resuming after step 5" in run.log
    assert_identical(run.tensors(), straight.tensors())


def test_a_teacher_that_is_fast_enough_and_as_good_is_kept(tmp_path, shared, keys, machine):
    machine.ms["small_cnn"] = 1
    run, teacher = ampclas("shrink", tmp_path, *keys), Output(shared / "teacher")
    assert run.summary["shrink"]["score"] == run.summary["shrink"]["teacher_score"] == 1
    assert_identical(*(open_run(each.folder, "run").saved.tensors["model"] for each in (run, teacher)))
    assert (tmp_path / "export/model.onnx").is_file()


@pytest.mark.parametrize(("speed_up", "dtype"), [(2.0, "int8"), (0.9, "float32")])
def test_int8_is_kept_only_if_the_file_is_faster(tmp_path, keys, machine, monkeypatch, speed_up, dtype):
    machine.int8_speed_up = 2.0
    monkeypatch.setattr("trainer.inference.int8.quantizing.latencies", lambda *_: [speed_up, 1.0])
    result = ampclas("shrink", tmp_path, *keys, f"students=[{QUICK}]", "data.image_size=32").summary["shrink"]
    assert result["dtype"] == dtype
    assert (b"QuantizeLinear" in (tmp_path / "export/model.onnx").read_bytes()) == (dtype == "int8")


def test_tags_on_moved_grey_images_keep_their_thresholds(tmp_path, colours, machine):
    keys = ["data=list", "data.multilabel=true", "data.channels=1", *SMALL, "train.epochs=1"]
    keys += ["data.train_list=train_multi.txt", "data.val_list=val_multi.txt", "eval.target_recall=0.9"]
    data = shutil.copytree(colours, tmp_path / "data")
    teacher = ampclas("train", tmp_path / "teacher", *keys, f"data.root={data}")
    moved = f"data.root={data.rename(tmp_path / 'moved')}"
    run = ampclas("shrink", tmp_path / "run", f"checkpoint={teacher}", *KEYS, "train.epochs=1", moved)
    about = json.loads((run.folder / "export/model.json").read_bytes())
    assert (about["activation"], about["preprocessing"]["channels"], len(about["thresholds"])) == (
        "sigmoid",
        1,
        3,
    )
    assert run.summary["shrink"]["teacher_score"] == teacher.summary["val"]["map"]


def test_what_is_timed_is_the_whole_file_on_one_thread(monkeypatch):
    opened, open_session = [], sessions.open_session
    monkeypatch.setattr(
        sessions, "open_session", lambda *given: opened.append(open_session(*given)) or opened[-1]
    )
    config = api_commands.training_config("model=timm", f"model.name={QUICK}")
    classifier = Classifier.build(config.model, CLASSES, Preprocessing(3, (32, 32), (0.5,) * 3, (0.2,) * 3))
    assert Stopwatch((40, 50), 3).int8_speed_up(classifier, config) > 0
    assert [each.get_session_options().intra_op_num_threads for each in opened] == [1, 1]
    assert [each.get_inputs()[0].type for each in opened] == ["tensor(uint8)"] * 2


def test_a_teacher_that_cannot_be_traced_is_timed_in_torch(shared):
    threads = torch.get_num_threads()
    ms, runtime = planning._latency_of(open_run(shared / "teacher", "run"), Stopwatch((40, 50), 3))
    assert (ms > 0, runtime, torch.get_num_threads()) == (True, "torch", threads)
