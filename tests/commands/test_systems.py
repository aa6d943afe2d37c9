"""What Windows and macOS do differently. Each test also runs on Linux, acting the other system if need be."""

import copy
import errno
import io
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import mslex
import numpy as np
import pytest
import torch
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import example, given
from hypothesis import strategies as st
from omegaconf import OmegaConf

import ampclas as api
from tests import processes
from tests.support import Output, ampclas, assert_identical, refusal
from trainer.commands import cli
from trainer.data.loading import batches, workers
from trainer.data.loading.order import TrainingOrder, in_order
from trainer.data.sources import FileImages
from trainer.data.transforms.pipeline import Pipeline, Preprocessing
from trainer.runs import checkpoint, folders
from trainer.runtime import files, shell
from trainer.runtime.errors import exhausted
from trainer.runtime.processes import child_environment
from trainer.runtime.resume_hint import resume_command

TINY = ["model.width=2", "train.max_steps=2", "device=cpu"]


def python(*arguments, cwd, **environment):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=child_environment() | environment, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done.stdout


def test_the_order_of_images_is_the_same_where_a_long_has_32_bits(monkeypatch):
    class Narrow(np.random.RandomState):
        def randint(self, *arguments, dtype=np.int32, **named):
            return super().randint(*arguments, dtype=dtype, **named)

    monkeypatch.setattr(np.random, "RandomState", Narrow)
    requests = TrainingOrder(8, 4, 1, False, seed=3).requests(1, 3)
    recorded_on_linux = [([3, 5, 7, 6], 1551429074643318130), ([1, 3, 6, 0], 7868972861978348895)]
    assert [(request.indices, request.seeds[0]) for request in requests] == recorded_on_linux


def test_a_loaded_checkpoint_lets_go_of_its_file(tmp_path):
    loaded = checkpoint.load(str(ampclas("train", tmp_path, *TINY)), "run")
    expected = copy.deepcopy(loaded.tensors)
    with loaded.path.open("r+b") as file:  # Tensors that still map the file would change with it.
        file.write(bytes(loaded.path.stat().st_size))
    loaded.path.unlink()
    assert_identical(loaded.tensors, expected)


@pytest.fixture
def held_open(monkeypatch):
    """File names, each with how many more times Windows would refuse to replace or remove that file."""
    refusals = {}

    def guarded(change):
        def attempt(*paths, **named):
            held = [path.name for path in map(Path, paths) if refusals.get(path.name) and path.exists()]
            if held:
                refusals[held[0]] -= 1
                error = PermissionError(errno.EACCES, "Access is denied")
                error.winerror = 5
                raise error
            return change(*paths, **named)

        return attempt

    for name in ("replace", "unlink"):
        monkeypatch.setattr(Path, name, guarded(getattr(Path, name)))
    monkeypatch.setattr(files, "_PAUSES", (0, 0, 0))
    return refusals


def test_a_run_outlasts_a_virus_scanner_and_an_open_spreadsheet(tmp_path, held_open):
    held_open.update({"last.safetensors": 2, "best.safetensors": 2, "previous.safetensors": 2})
    held_open.update({"predictions.csv": 1000, "per_class.csv": 1000})
    run = ampclas("train", tmp_path, "model.width=4", "train.epochs=3", "amp.level=O0")
    assert [held_open[f"{name}.safetensors"] for name in ("last", "best", "previous")] == [0, 0, 0]
    assert checkpoint.load(str(run), "run").state["steps"] == run.summary["best"]["step"]
    for name in ("predictions.csv", "per_class.csv"):
        assert f"{name}: it is open in another program" in run.log


@pytest.mark.parametrize("was_ours", [False, True])
def test_a_result_that_stays_open_is_named_and_kept(tmp_path, held_open, was_ours):
    run = ampclas("train", tmp_path / "run", *TINY)
    if was_ours:
        ampclas("eval", tmp_path, f"checkpoint={run}")
    (tmp_path / "per_class.csv").write_text("mine")
    held_open["per_class.csv"] = 1000
    assert "per_class.csv: it is open in another program" in refusal("eval", tmp_path, f"checkpoint={run}")
    assert (tmp_path / "per_class.csv").read_text() == "mine"


SCRIPT = """
import multiprocessing, threading
from PIL import ImageOps
import ampclas

multiprocessing.set_start_method("spawn", force=True)
print("The script runs.")
BITS = 3
LOCK = threading.Lock()

def coarse():
    return lambda image: ImageOps.posterize(image, BITS)

def tied():
    return lambda image: LOCK and image

def train(target, workers):
    steps = "data.train_transforms=[flip,{name:custom,_target_:__main__.%s}]" % target
    ampclas.train(*OVERRIDES, steps, f"data.workers={workers}", f"output_dir={target}{workers}")

train("coarse", 1)
train("coarse", 0)
try:
    train("tied", 1)
except ampclas.UserError as error:
    print(error)
"""


def test_a_script_without_a_main_guard_trains_with_spawned_workers(tmp_path, on_colours):
    (tmp_path / "script.py").write_text(SCRIPT.replace("OVERRIDES", ascii([*on_colours, *TINY])))
    printed = processes.output_of("script.py", cwd=tmp_path)
    assert printed.count("The script runs.") == 1
    assert_identical(Output(tmp_path / "coarse1").tensors(), Output(tmp_path / "coarse0").tensors())
    assert "__main__.tied cannot be sent to a loader worker" in printed


@pytest.mark.parametrize(
    ("method", "images", "expected"),
    [("fork", 100, 4), ("spawn", 100, 0), ("spawn", 600, 2), ("spawn", 9000, 4)],
)
def test_a_worker_is_spawned_only_for_enough_images(monkeypatch, method, images, expected):
    monkeypatch.setattr(workers, "start_method", lambda: method)
    monkeypatch.setattr(workers, "default_count", lambda device, batch_bytes: 4)
    pipeline = Pipeline([], Preprocessing(3, (8, 8), (0.5,), (0.5,)))
    source = FileImages("", [], torch.zeros(0), 3)
    count, requests = batches.default_workers(source, pipeline, in_order(images, 10), torch.device("cpu"))
    assert (count, list(requests)) == (expected, list(in_order(images, 10)))


def test_a_small_evaluation_spawns_no_workers(tmp_path, on_colours, monkeypatch):
    run, counts, fetch = ampclas("train", tmp_path / "run", *on_colours, *TINY), [], workers.fetch

    def counting(source, requests, count, device):
        counts.append(count)
        return fetch(source, requests, count, device)

    monkeypatch.setattr(workers, "start_method", lambda: "spawn")
    monkeypatch.setattr(workers, "fetch", counting)
    ampclas("eval", tmp_path / "eval", f"checkpoint={run}", "data.workers=2")
    assert counts == [0]


@pytest.fixture
def with_a_cat(tmp_path, colours, on_colours):
    root = shutil.copytree(colours, tmp_path / "data 猫")
    for split in ("train", "val"):
        (root / split / "red").rename(root / split / "猫")
    return [*on_colours, f"data.root={root}", *TINY]


def test_every_line_reaches_a_pipe_that_lacks_its_letters(tmp_path, with_a_cat, monkeypatch):
    def printed_by(work, *arguments):
        monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
        work(*arguments)
        return sys.stdout.buffer.getvalue().decode("cp1252")

    cat, other = tmp_path / "猫", ampclas("train", tmp_path / "other", *TINY)
    assert r"\u732b: 8 + 2" in printed_by(api.train, *with_a_cat, f"output_dir={cat}")
    photo = tmp_path / "data 猫/val/猫/0.png"
    assert "0.png: " in printed_by(ampclas, "infer", tmp_path / "out", f"checkpoint={cat}", f"input={photo}")
    assert r"\u732b" in printed_by(ampclas, "compare", tmp_path / "out", f"runs=[{cat},{other}]")


def test_a_sweep_prints_into_such_a_pipe(tmp_path, with_a_cat):
    arguments = [processes.TRAIN_SCRIPT, "-m", *with_a_cat, "seed=1,2", "output_dir=sweep (猫)"]
    printed = processes.output_of(*arguments, cwd=tmp_path, PYTHONIOENCODING="cp1252")
    assert printed.count(r"\u732b: 8 + 2") == 2
    assert r"Results are in sweep (\u732b)" in printed


def value_of(argument, sweeping=False):
    *_, ours = cli.all_for_hydra("train", ["-m"] * sweeping + [argument])
    (override,) = OverridesParser.create().parse_overrides([ours])
    values = list(override.sweep_iterator()) if sweeping else override.value()
    return OmegaConf.create({"seed": 5, "key": [each.text for each in values] if sweeping else values}).key


@pytest.fixture
def as_on_windows(monkeypatch):
    monkeypatch.setattr(shell, "ON_WINDOWS", True)


@pytest.mark.parametrize("key", ["output_dir", "data.root", "data.args.folder"])
@pytest.mark.parametrize(
    "path", [r"runs\(new)", r"C:\a b\[1]\猫", r"\\server\share\x", "D:\\猫\\", r".\{x}\=y", r"C:\it's"]
)
def test_a_windows_path_stays_as_typed(as_on_windows, key, path):
    assert value_of(f"{key}={path}") == path


def test_windows_paths_in_lists_in_sweeps_and_with_references(as_on_windows):
    assert value_of(r"input=[a\(1).jpg, \\host\b c]") == [r"a\(1).jpg", r"\\host\b c"]
    assert value_of(r"data.root=C:\a\,D:\(b)", sweeping=True) == ["C:\\a\\", r"D:\(b)"]
    assert value_of(r"output_dir=runs\${seed}\(x)") == r"runs\5\(x)"
    assert value_of(r"data.delimiter=\,") == ","


def test_a_path_may_start_with_a_bracket():
    assert value_of("data.root=[2024] photos") == "[2024] photos"


def test_single_quotes_that_cmd_leaves_on_an_override_are_dropped(tmp_path):
    run = ampclas("train", tmp_path, *TINY, "'data.image_size=[12,10]'")
    assert OmegaConf.load(run.folder / "config.yaml").data.image_size == [12, 10]


@given(st.text("a猫 \\/()[]&^%'\",;=${}", min_size=1, max_size=8))
@example("runs\\my run (2)")
def test_the_printed_resume_command_survives_cmd(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shell, "ON_WINDOWS", True)
        patch.setenv("AMPCLAS_STARTED_BY", "ampclas")
        patch.setenv("AMPCLAS_ARGUMENTS", json.dumps([f"data.root={name}"]))
        program, command, root, folder, resume = mslex.split(
            resume_command(Path(name)), check=False, ucrt=True
        )
        assert (program, command, root, resume) == ("ampclas", "train", f"data.root={name}", "resume=auto")
        assert value_of(folder) == str(Path(name))


def test_cmd_finds_no_variable_in_what_is_printed(as_on_windows):
    assert mslex.split(shell.quote("a=%PATH% x"), check=True, ucrt=True) == ["a=%PATH% x"]


def test_the_shell_of_this_system_reads_what_is_printed(tmp_path):
    words = [
        "a=my run (2)",
        "b=[x,y]",
        "c=it's",
        "d=x&y|z",
        "e=;",
        "f=猫 \\",
        'g="q r"',
        "h=a^b",
        "i=top 10%",
    ]
    (tmp_path / "echo.py").write_text("import json, sys; print(json.dumps(sys.argv[1:]))")
    command = shell.join([sys.executable, "echo.py", *words])
    assert json.loads(subprocess.check_output(command, shell=True, cwd=tmp_path)) == words


@pytest.mark.parametrize(
    "text",
    [
        "DefaultCPUAllocator: not enough memory: you tried to allocate 68719476736 bytes.",
        "bad allocation",
        "Couldn't open shared file mapping: <torch_1_2_0>, error code: <1455>",
    ],
)
def test_the_words_of_windows_for_too_little_memory_get_the_advice(text):
    assert str(exhausted(RuntimeError(text), "Lower it.")) == "Out of memory. Lower it."


def test_this_systems_own_refusal_of_memory_gets_it_too():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**60, dtype=torch.uint8)
    assert str(exhausted(raised.value, "Lower it.")) == "Out of memory. Lower it."


def test_a_profile_goes_into_any_folder(tmp_path):
    assert ampclas("train", tmp_path / "run 猫", *TINY, "profile=1").json("trace.json")["traceEvents"]


def test_an_export_goes_into_any_folder(tmp_path):
    run = ampclas("train", tmp_path / "run 猫", *TINY)
    exported = ampclas("export", tmp_path / "pt2 猫", f"checkpoint={run}", "format=pt2")
    with (exported.folder / "model.pt2").open("rb") as file:
        assert torch.export.load(file).module()(torch.zeros(3, 1, 8, 8)).shape == (3, 10)


def test_a_locked_folder_names_its_holder_and_is_free_afterwards(tmp_path):
    with folders.locked(tmp_path):
        assert f"in use by a live run (process {os.getpid()} " in refusal("train", tmp_path, *TINY)
    assert ampclas("train", tmp_path, *TINY).summary["status"] == "completed"


def test_a_file_system_without_locks_gets_a_warning(tmp_path, monkeypatch):
    def refuse(*arguments, **named):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(filelock.FileLock, "acquire", refuse)
    assert "cannot be locked" in ampclas("train", tmp_path, *TINY).log


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
def test_a_forked_worker_does_not_keep_the_lock_of_a_killed_run(tmp_path):
    forking = multiprocessing.get_context("fork")
    (started, says_started), (released, release) = os.pipe(), os.pipe()

    def killed_run():
        with folders.locked(tmp_path):
            if not os.fork():
                os.write(says_started, b"1")
                os.read(released, 1)
            os._exit(0)

    run = forking.Process(target=killed_run)
    run.start()
    try:
        os.read(started, 1)
        run.join()
        with folders.locked(tmp_path):
            assert f"process {os.getpid()} " in (tmp_path / folders.HOLDER_FILE).read_text()
    finally:
        os.write(release, b"1")


STRICT_SCRIPT = """
import sys, warnings
from trainer.commands import cli

# Those two modules read only the ASCII files of Linux's kernel.
ours = "trainer[.](?!runtime[.](limits|device))"
warnings.filterwarnings("error", category=EncodingWarning, module=ours)
cli.run("train", [*sys.argv[1:], "output_dir=run"])
cli.run("train", ["resume=run", "train.max_steps=3"])
cli.run("eval", ["checkpoint=run", "output_dir=eval"])
"""


def test_no_text_file_is_opened_in_the_locales_encoding(tmp_path, with_a_cat):
    (tmp_path / "script.py").write_text(STRICT_SCRIPT)
    python("-X", "warn_default_encoding", "script.py", *with_a_cat, cwd=tmp_path)
    assert "猫" in (tmp_path / "eval/per_class.csv").read_text(encoding="utf-8")
