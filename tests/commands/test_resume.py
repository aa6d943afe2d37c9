import contextlib
import json
import os
import random
import shutil
import signal
import sys
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch

from tests import processes
from tests.support import ROOT, Output, ampclas, as_the_shell_reads, assert_identical, posix_only, refusal
from trainer.commands import cli
from trainer.config.trust import Trust
from trainer.data import sources
from trainer.engine import norm_statistics
from trainer.runs import checkpoint, folders
from trainer.runs.opening import open_to_resume
from trainer.runtime.literals import for_override

LAST = "checkpoints/last.safetensors"
TINY = ["model.width=2", "device=cpu"]
# Everything that has state or draws random numbers.
STATEFUL = [
    *("device=cpu", "amp.dtype=float16", "amp.loss_scale.growth_interval=3", "train.ema_decay=0.9"),
    *("data.mix.mixup_alpha=0.2", "train.log_every=1", "schedule.warmup_epochs=1"),
    "data.train_transforms=[random_resized_crop,flip,color_jitter,random_erasing]",
]


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """Bits are the same only at the same thread count."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def assert_same_run(run, straight):
    for name in (LAST, "checkpoints/best.safetensors", "weights.safetensors"):
        assert_identical(run.tensors(name), straight.tensors(name))
    states = [checkpoint.load(str(each), "resume", "last").state for each in (run, straight)]
    assert {**states[0], "images_per_s": 0} == {**states[1], "images_per_s": 0}
    assert run.metrics("val") == straight.metrics("val")
    lines = [
        [(r["step"], r["loss"], r["lr"], r["loss_scale"]) for r in each.metrics("train")]
        for each in (run, straight)
    ]
    assert lines[0] == lines[1]


@contextlib.contextmanager
def start(*overrides, until):
    """A run in a process group of its own, once it has printed `until`."""
    with processes.Process(processes.TRAIN_SCRIPT, *overrides) as process:
        process.wait_for_text(until)
        yield process


@posix_only("each attempt is a fork")
@pytest.mark.parametrize(("seed", "optimizer", "workers"), [(0, "adamw", 0), (1, "momentum", 1)])
def test_a_run_killed_at_random_moments_ends_with_the_same_bits(
    tmp_path, on_colours, seed, optimizer, workers
):
    overrides = [*on_colours, *STATEFUL, f"optimizer={optimizer}", "train.batch_size=5", "train.epochs=6"]
    killer = ["-m", "tests.commands.killer", str(seed), tmp_path / "cut"]
    printed = processes.output_of(*killer, *overrides, f"data.workers={workers}", "train.checkpoint_every=1")
    assert len([step for step in map(int, printed.split()) if step % 5]) >= 2  # in the middle of epochs
    assert_same_run(Output(tmp_path / "cut"), ampclas("train", tmp_path / "straight", *overrides))
    assert sorted(path.stem for path in (tmp_path / "cut/checkpoints").iterdir()) == [
        "best",
        "last",
        "previous",
    ]


def test_a_killed_process_leaves_a_run_that_ends_with_the_same_bits(tmp_path, on_colours):
    overrides = [*on_colours, *STATEFUL, "train.batch_size=2", "train.epochs=6", "train.checkpoint_every=5"]
    with start(*overrides, "data.workers=1", f"output_dir={tmp_path / 'cut'}", until=" step 17/") as process:
        process.kill()
        process.wait()
    assert Output(tmp_path / "cut").summary["status"] == "running"
    resumed = ampclas("train", tmp_path / "cut", *overrides, "resume=auto")
    assert "Resuming after step" in resumed.log
    assert_same_run(resumed, ampclas("train", tmp_path / "straight", *overrides))


@posix_only("it sends SIGKILL")
def test_two_ranks_that_are_killed_end_with_the_same_bits(tmp_path, on_colours):
    overrides = [
        *on_colours,
        *STATEFUL,
        "distributed.nproc=2",
        "train.batch_size=2",
        "train.epochs=5",
        "train.checkpoint_every=2",
    ]
    with start(*overrides, f"output_dir={tmp_path / 'cut'}", until=" step 9/") as process:
        os.kill(int((tmp_path / "cut" / folders.HOLDER_FILE).read_text().split()[1]), signal.SIGKILL)
        assert process.wait() == 1
        assert "Rank 0 was killed by SIGKILL" in process.stderr
    for name in ("cut", "straight"):
        processes.output_of(
            processes.TRAIN_SCRIPT, *overrides, f"output_dir={tmp_path / name}", "resume=auto"
        )
    assert "Resuming after step" in Output(tmp_path / "cut").log
    assert_same_run(Output(tmp_path / "cut"), Output(tmp_path / "straight"))


@posix_only("it signals a process group")
def test_sigterm_to_every_process_saves_and_prints_a_command_that_resumes(tmp_path, on_colours):
    overrides, folder = [*on_colours, *STATEFUL, "train.batch_size=2", "train.epochs=5"], tmp_path / "my run"
    with start(*overrides, "data.workers=1", f"output_dir={folder}", until=" step 5/") as process:
        os.kill(process.pid, signal.SIGSTOP)
        for second in (["resume=auto"], []):
            assert f"in use by a live run (process {process.pid} " in refusal(
                "train", folder, *overrides, *second
            )
        os.killpg(process.pid, signal.SIGTERM)
        os.kill(process.pid, signal.SIGCONT)
        process.wait()
    errors = process.stderr
    assert (process.returncode, Output(folder).summary["status"]) == (130, "interrupted")
    assert f"Step {Output(folder).summary['steps']} is saved" in errors
    python, script, *arguments = as_the_shell_reads(errors.splitlines()[-1])
    assert (python, script) == ("python", str(ROOT / "tools/train.py"))
    cli.run("train", arguments)
    assert_same_run(Output(folder), ampclas("train", tmp_path / "straight", *overrides))


@pytest.fixture
def reads(monkeypatch):
    """The paths of the images that this process decodes."""
    paths, read_image = [], sources.read_image
    monkeypatch.setattr(
        sources, "read_image", lambda path, *more: paths.append(path) or read_image(path, *more)
    )
    return paths


def test_a_resumed_run_decodes_only_what_is_left(tmp_path, on_colours, reads, monkeypatch):
    monkeypatch.setattr(norm_statistics, "_SETTLED", 0)  # as in a long run, whose norms need no images
    ampclas("train", tmp_path, *on_colours, "train.max_steps=2", "data.workers=0")
    before = {path for path in reads if "train" in Path(path).parts}
    reads.clear()
    ampclas("train", tmp_path, *on_colours, "train.max_steps=3", "data.workers=0", "resume=auto")
    after = [path for path in reads if "train" in Path(path).parts]
    assert (len(before), len(after), len(before | set(after))) == (16, 8, 24)


def test_a_stop_during_an_evaluation_keeps_the_epoch_and_scores_it_on_resume(
    tmp_path, on_colours, monkeypatch
):
    overrides, read_image = (
        [*on_colours, *STATEFUL, "train.epochs=1", "eval.batch_size=2"],
        sources.read_image,
    )

    def read_and_stop(path, *more):
        if "val" in Path(path).parts:
            signal.raise_signal(signal.SIGTERM)
        return read_image(path, *more)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(sources, "read_image", read_and_stop)
        ampclas("train", tmp_path / "cut", *overrides, "data.workers=0")
    assert (Output(tmp_path / "cut").summary["steps"], Output(tmp_path / "cut").metrics("val")) == (3, [])
    resumed = ampclas("train", tmp_path / "cut", *overrides, "resume=auto")
    assert_same_run(resumed, ampclas("train", tmp_path / "straight", *overrides))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return ampclas(
        "train", tmp_path_factory.mktemp("finished"), *TINY, "train.epochs=2", "train.batch_size=500"
    )


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished.folder, tmp_path / "run")


@pytest.mark.parametrize("damage", ["truncated", "one bit"])
def test_a_damaged_checkpoint_is_named_and_auto_falls_back(finished, copy, damage, capsys):
    content = (copy / LAST).read_bytes()
    (copy / LAST).write_bytes(
        content[:-99] + (bytes([content[-99] ^ 1]) + content[-98:]) * (damage == "one bit")
    )
    with (copy / "metrics.jsonl").open("ab") as file:
        file.write(b'\0\0\0\n{"split": "tra')
    overrides = [*TINY, "train.epochs=2", "train.batch_size=500"]
    message = refusal("train", copy, *overrides, f"resume={copy}")
    assert f"{copy / LAST} is damaged" in message
    (override,) = as_the_shell_reads(message.rpartition(" use ")[2])
    assert override == f"resume={for_override(str(folders.checkpoint_in(copy, 'previous')))}"
    resumed = ampclas("train", copy, *overrides, "resume=auto")
    assert f"{copy / LAST} is damaged" in capsys.readouterr().err
    assert_identical(resumed.tensors(LAST), finished.tensors(LAST))
    assert resumed.metrics("val") == finished.metrics("val")
    assert checkpoint.load(str(copy), "resume", "previous").state["steps"] == 3


def test_going_back_to_the_previous_checkpoint_sets_the_last_one_aside(finished, copy):
    ampclas(
        "train",
        copy,
        *TINY,
        "train.max_steps=4",
        "train.batch_size=500",
        f"resume={copy}/checkpoints/previous",
    )
    assert checkpoint.load(str(copy), "resume", "previous").state["steps"] == 3
    assert (copy / "checkpoints/last.superseded").read_bytes() == (finished.folder / LAST).read_bytes()


def test_no_flipped_bit_goes_unnoticed(copy):
    content, places = (copy / LAST).read_bytes(), random.Random(0)
    whole = open_to_resume(str(copy), Trust(), False)[0].saved
    for place in places.sample(range(len(content)), 300):
        flipped = bytes([content[place] ^ (1 << places.randrange(8))])
        (copy / LAST).write_bytes(content[:place] + flipped + content[place + 1 :])
        opened, damaged = open_to_resume(str(copy), Trust(), True)
        if not damaged:  # The bit was in padding or in a note that nothing reads.
            assert (opened.saved.state, opened.config) == (whole.state, whole.config)
            assert_identical(opened.saved.tensors, whole.tensors)


def test_auto_never_starts_afresh_over_a_run_that_it_cannot_continue(copy):
    for name in ("last", "previous"):
        folders.checkpoint_in(copy, name).write_text("junk")
    assert "previous.safetensors is damaged" in refusal("train", copy, *TINY, "resume=auto")
    shutil.rmtree(copy / "checkpoints")
    assert "holds a finished run, but no checkpoint" in refusal("train", copy, *TINY, "resume=auto")
    (copy / "weights.safetensors").unlink()
    assert "holds another run" in refusal("train", copy, *TINY)


def test_resuming_a_finished_run_changes_none_of_its_results(finished, copy):
    again = ampclas("train", copy, *TINY, "train.epochs=2", "train.batch_size=500", "resume=auto")
    of_this_command = {"peak_memory_bytes": again.summary["peak_memory_bytes"], "output_dir": str(copy)}
    assert again.summary == finished.summary | of_this_command
    assert again.lines("metrics.jsonl") == finished.lines("metrics.jsonl")
    assert "differ" not in again.log


def test_a_run_that_stopped_early_stays_stopped(tmp_path):
    overrides = [
        "model=custom",
        "model._target_=tests.models.Plain",
        "optimizer.lr=0",
        "train.batch_size=800",
    ]
    runs = [
        ampclas("train", tmp_path, *overrides, "train.early_stopping=1", "resume=auto").summary for _ in "12"
    ]
    assert [(run["steps"], run["stopped_early"]) for run in runs] == [(4, True)] * 2


def test_a_forgotten_override_is_pointed_out(copy, capsys):
    ampclas(
        "train",
        copy,
        *TINY,
        "train.epochs=3",
        "train.batch_size=500",
        "seed=1",
        "amp.level=O1",
        "resume=auto",
    )
    assert "seed was 0 and is 1; train.epochs was 2 and is 3; amp.level was O2" in capsys.readouterr().err


def test_a_changed_class_list_is_refused_with_the_difference(tmp_path, colours, on_colours):
    ampclas("train", tmp_path / "run", *on_colours, "train.max_steps=1")
    root = shutil.copytree(colours / "train", tmp_path / "data")
    (root / "red").rename(root / "rose")
    message = refusal("train", tmp_path / "run", *on_colours, f"data.root={root}", "resume=auto")
    assert "added 'rose'; removed 'red'" in message


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /dev/full")
def test_a_full_disk_is_a_clear_error_that_keeps_the_checkpoints(finished, copy, capsys):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    (copy / "train.log").unlink()
    (copy / "train.log").symlink_to("/dev/full")
    resource.setrlimit(resource.RLIMIT_FSIZE, ((copy / LAST).stat().st_size // 2, limits[1]))
    try:
        message = refusal(
            "train", copy, *TINY, "train.max_steps=8", "train.checkpoint_every=1", "resume=auto"
        )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert message.startswith(f"Error: Cannot write {copy / LAST}")
    assert "disk full" in message
    assert "Step 6 is saved" in message
    assert "Traceback" not in capsys.readouterr().err
    for path in (copy / "checkpoints").iterdir():
        assert path.read_bytes() == (finished.folder / "checkpoints" / path.name).read_bytes()


def test_a_config_that_lay_in_the_output_folder_is_kept(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    ampclas("train", tmp_path, *TINY, "train.max_steps=1")
    assert (tmp_path / "config.original.yaml").read_text() == "mine"


def test_a_checkpoint_cannot_name_a_file_to_unpickle(tmp_path, on_colours):
    data = [each for each in on_colours if not each.startswith("model.")]
    run = ampclas(
        "train", tmp_path / "run", *data, "model=timm", "model.name=test_resnet", "train.max_steps=1"
    )
    best = checkpoint.load(str(run), "checkpoint")
    best.config.model.args.update(checkpoint_path=str(tmp_path / "absent.pth"), pretrained=True)
    best.save(best.path)
    with safetensors.safe_open(best.path, "pt") as file:
        assert "checkpoint_path" in json.loads(file.metadata()["ampclas"])["config"]["model"]["args"]
    assert ampclas("eval", tmp_path / "eval", f"checkpoint={run}").summary["val"] == run.summary["val"]
