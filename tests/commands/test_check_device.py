"""`check_device`: that sound code passes, and that each planted fault is reported."""

import dataclasses
import getpass
import json
import os
import platform
import signal
import sys
import textwrap
from pathlib import Path

import psutil
import pytest
import torch

from tests import processes, replaying
from tests.support import ROOT, Output, ampclas, posix_only, refusal
from trainer.amp import LossScaler
from trainer.commands import cli
from trainer.commands.check_device import jobs, kernels, report, timing, worker
from trainer.engine.graphs import StepGraphs
from trainer.engine.step import TrainingStep
from trainer.kernels import first_use
from trainer.kernels.cpu import activations, attention
from trainer.kernels.optimizers import update_cpu, update_portable
from trainer.optim import EMA, MultiPrecisionOptimizer
from trainer.runtime import device as hardware

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")
FACTS = {
    "name": "cpu",
    "description": "a stand-in",
    "dtype": "bfloat16",
    "free_memory_bytes": 2**40,
    "exclusive": False,
    "lacks": {"graphs": "It has none."},
    "versions": {},
    "details": {},
}
# It runs as each job's process starts, in place of the job, and so spares the import of torch.
PLANTED = """
import json, os, pathlib, signal, subprocess, sys, time

def save(**outcome):
    pathlib.Path("outcome.json").write_text(json.dumps(outcome))

def hang_with_a_child():
    command = [sys.executable, "-S", "-c", "import time; time.sleep(99)"]
    child = subprocess.Popen(command, start_new_session=True)
    pathlib.Path({pids!r}).write_text(f"{{os.getpid()}} {{child.pid}}")

name = pathlib.Path.cwd().name
save(status="passed", machine={facts!r} if name == "device" else {{}})
{faults}
os._exit(0)
"""


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """Each job passes at once, unless the given code does otherwise."""

    def write(faults=""):
        code = PLANTED.format(facts=FACTS, faults=textwrap.dedent(faults), pids=str(tmp_path / "pids"))
        (tmp_path / "sitecustomize.py").write_text(code, encoding="utf-8")

    monkeypatch.syspath_prepend(tmp_path)
    return write


@pytest.fixture
def outcome_of(tmp_path, monkeypatch):
    """Runs a check in this process, and undoes its settings afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(first_use, "verdicts", {})
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    return lambda name: worker.run(next(job for job in jobs.CHECKS if job.name == name), "cpu")


def statuses(found):
    return {check["name"]: check["status"] for check in found["checks"]}


def assert_all_ended(tmp_path):
    pids = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
    left = [psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)]
    assert [each for each in psutil.wait_procs(left, 5)[1] if each.status() != psutil.STATUS_ZOMBIE] == []


def test_the_command_runs_a_check_on_this_machine(tmp_path, capsys):

    found = ampclas("check_device", tmp_path, "checks=[kernels_losses,cuda_*]").json("device.json")
    assert statuses(found) == {"device": "passed", "kernels_losses": "passed", "cuda_graphs": "skipped"}
    assert (found["passed"], found["timings"], found["versions"]["torch"]) == (True, [], torch.__version__)
    assert found["device"].startswith("cpu (")
    shown = capsys.readouterr().out + json.dumps(found)
    assert "on the C kernels" in shown
    assert [each for each in (ROOT, tmp_path) if str(each) in shown] == []


def test_a_crash_and_a_hang_are_reported_and_lose_no_other_check(tmp_path, plant):
    plant("""
    if name == "heal":
        import ctypes
        ctypes.string_at(0) if os.name == "posix" else os._exit(3)
    if name == "levels":
        print("loading", pathlib.Path.cwd() / "file.py")
        hang_with_a_child()
        time.sleep(99)
    """)
    keys = ("checks=[levels,heal,resume,cuda_graphs]", "check_seconds=4", "at_once=2")
    message = refusal("check_device", tmp_path / "out", *keys)
    found = Output(tmp_path / "out").json("device.json")
    ended = {"levels": "timeout", "heal": "failed", "resume": "passed", "cuda_graphs": "skipped"}
    assert statuses(found) == {"device": "passed", **ended}
    assert (found["passed"], found["finished"]) == (False, True)
    assert "heal" in message and "levels" in message
    details = {check["name"]: check["detail"] for check in found["checks"]}
    assert "crashed" in details["heal"]
    assert details["levels"].endswith("loading .../file.py")
    assert details["cuda_graphs"] == "It has none."
    assert_all_ended(tmp_path)


@posix_only("On Windows, os.kill cannot send Ctrl-C to one process.")
def test_ctrl_c_keeps_the_results_so_far_and_ends_every_process(tmp_path, plant):
    plant(f"""
    if name == "resume":
        hang_with_a_child()
        os.kill({os.getpid()}, {int(signal.SIGINT)})
        time.sleep(99)
    """)

    with pytest.raises(SystemExit, match="130"):
        cli.run("check_device", ["checks=[heal,resume]", "at_once=1", f"output_dir={tmp_path / 'out'}"])
    found = Output(tmp_path / "out").json("device.json")
    assert statuses(found) == {"device": "passed", "heal": "passed"}
    assert (found["passed"], found["finished"]) == (False, False)
    assert_all_ended(tmp_path)


def test_when_the_time_runs_out_a_timing_keeps_its_rows_and_only_a_check_fails(tmp_path, plant, monkeypatch):

    monkeypatch.setattr(jobs.Job, "least_seconds", property(lambda _: 0, lambda *_: None))
    row = dict.fromkeys(["model", "dtype", "batch_size", "image_size", "mode", "peer"], "x")
    row |= {"ms": 1, "peer_ms": 2, "speed_up": 2}
    plant(f"""
    if name != "device":
        save(timings=[{row}] if name.startswith("time_") else [])
        time.sleep(99)
    """)
    keys = ("checks=[time_*_eager_bfloat16]", "minutes=0.06")
    found = ampclas("check_device", tmp_path / "out", *keys).json("device.json")
    assert list(statuses(found).values()) == ["passed", "skipped", "skipped"]
    assert (found["passed"], found["timings"]) == (True, [row])
    message = refusal("check_device", tmp_path / "out", "checks=[heal,resume]", "at_once=1", "minutes=0.06")
    assert message.endswith("did not pass: heal, resume.")


def test_a_mistyped_check_is_refused(tmp_path):
    assert "Did you mean 'resume'?" in refusal("check_device", tmp_path, "checks=resum")


@pytest.mark.parametrize("name", ["kernels_layers", "kernels_optimizers", "heal", "resume", "skipped_step"])
def test_sound_code_passes(outcome_of, name):
    outcome = outcome_of(name)
    assert outcome.status == "passed", outcome.detail


def test_a_kernel_that_is_wrong_only_beyond_its_first_use_check_fails(outcome_of, monkeypatch):
    times_slope = activations._times_slope

    def wrong_at_the_end(grad, x, slopes):
        result = times_slope(grad, x, slopes)
        if result.dim() == 4:
            result[-1, -1, -1, -1] += 0.02
        return result

    monkeypatch.setattr(activations, "_times_slope", wrong_at_the_end)
    outcome = outcome_of("kernels_layers")
    assert outcome.status == "failed"
    assert "gelu in torch.float16: gradient 1 is off by 0.0" in outcome.detail
    assert "conv2d" not in outcome.detail


def test_an_error_that_the_portable_path_shares_fails(outcome_of, monkeypatch):
    monkeypatch.setattr(update_portable, "clip_factors", lambda squares, *_: torch.ones_like(squares))
    assert "Momentum in torch.float32: a weight is off" in outcome_of("kernels_optimizers").detail


@pytest.mark.filterwarnings("ignore::trainer.kernels.first_use.KernelFallbackWarning")
def test_a_kernel_that_falls_back_fails_though_the_results_are_right(outcome_of, monkeypatch):
    monkeypatch.setattr(update_cpu, "update", lambda *_: None)
    outcome = outcome_of("kernels_optimizers")
    assert (outcome.status, "The fast adamw kernel is not usable" in outcome.detail) == ("failed", True)
    outcome = outcome_of("heal")
    assert (outcome.status, "the portable path ran in place of" in outcome.detail) == ("failed", True)


def test_a_kernel_that_is_never_reached_fails(outcome_of, monkeypatch):
    monkeypatch.setattr(attention, "applies", lambda *_: False)
    monkeypatch.setattr(kernels, "_LAYERS", {"attention": kernels._LAYERS["attention"]})
    assert "the fast attention kernel did not run" in outcome_of("kernels_layers").detail


def test_a_resume_that_forgets_the_loss_scale_fails(outcome_of, monkeypatch):
    monkeypatch.setattr(LossScaler, "load_state_dict", lambda *_: None)
    outcome = outcome_of("resume")
    assert (outcome.status, "from an unbroken one" in outcome.detail) == ("failed", True)


def test_a_skipped_step_that_moves_the_average_fails(outcome_of, monkeypatch):

    update = EMA.update
    monkeypatch.setattr(EMA, "update", lambda ema, skipped: update(ema))
    assert outcome_of("skipped_step").detail == "A skipped step changed the state."


def test_a_run_that_is_not_compiled_fails(outcome_of, monkeypatch):
    monkeypatch.setattr(TrainingStep, "compile", lambda *_: None)
    assert outcome_of("compile").detail == "Only 0 of 20 steps ran compiled."


def test_graphs_pass_only_if_they_are_replayed_and_follow_the_learning_rate(outcome_of, monkeypatch):
    assert outcome_of("cuda_graphs").detail == "Only 0 of 20 steps were replayed."
    replaying.install(monkeypatch, "portable")
    outcome = outcome_of("cuda_graphs")
    assert outcome.status == "passed", outcome.detail
    replay = StepGraphs._replay

    def at_the_captured_rate(graphs, graph, inputs):
        with monkeypatch.context() as patch:
            patch.setattr(MultiPrecisionOptimizer, "settings_on", lambda *_: graph.settings.clone())
            return replay(graphs, graph, inputs)

    monkeypatch.setattr(StepGraphs, "_replay", at_the_captured_rate)
    outcome = outcome_of("cuda_graphs")
    assert (outcome.status, "The replayed run has a loss of" in outcome.detail) == ("failed", True)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps a process's memory")
def test_the_memory_check_meets_a_real_cap(tmp_path):
    job = next(job for job in jobs.CHECKS if job.name == "out_of_memory")
    order = json.dumps({"job": dataclasses.asdict(job), "device": "cpu", "seconds": 240})
    processes.output_of("-m", worker.__name__, order, cwd=tmp_path)
    assert "went on in passes of 32" in Output(tmp_path).json("outcome.json")["detail"]


def test_a_gpu_that_torch_cannot_use_fails_the_first_check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hardware, "_why_the_gpu_is_unusable", lambda: "its driver is planted.")
    outcome = worker.run(jobs.PROBE, "auto")
    assert (outcome.status, outcome.machine["name"]) == ("failed", "cpu")
    assert "its driver is planted" in outcome.detail


def test_a_timing_has_a_row_for_each_peer_and_one_for_graphs(monkeypatch):
    monkeypatch.setattr(hardware, "tune", lambda *_, **__: None)
    replaying.install(monkeypatch, "portable")
    rows = list(timing.rows(CPU, "test_resnet", "bfloat16", False, 2, image_size=32))
    assert [(row["mode"], row["peer"]) for row in rows[-2:]] == [
        ("eager", "torch in fp32"),
        ("eager + graphs", "torch in fp32"),
    ]
    assert all(row["ms"] > 0 < row["peer_ms"] and row["batch_size"] == 2 for row in rows)


def test_the_targets_set_our_fastest_mode_against_each_peer():
    times = {"eager": (100, 90), "eager + graphs": (80, 91), "compiled": (60, 66)}
    work = {"model": "resnet50", "dtype": "float16", "peer": report.AUTOCAST}
    rows = [work | {"mode": mode, "ms": ms, "peer_ms": peer} for mode, (ms, peer) in times.items()]
    assert [(each["speed_up"], each["target"]) for each in report.targets(rows)] == [(1.5, 1.25), (1.1, 1)]


def test_a_detail_names_no_user_host_or_folder(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(platform, "node", lambda: "gpu7.lab.example")
    monkeypatch.setattr(Path, "home", lambda: Path("/users/Ada King"))
    for text, expected in {
        f'File "{Path.home() / "env" / "jit.py"}", line 3': 'File ".../jit.py", line 3',
        r"cannot open 'D:\\lab\\secret\\a.dll'": "cannot open '.../a.dll'",
        "/scratch/torchinductor_ada is full": ".../torchinductor_NAME is full",
        "gpu7:41 cannot reach gpu7.lab.example at 10.0.0.7.": "NAME:41 cannot reach NAME at ADDRESS.",
        "adamw with torch 2.14.1 on 1/2 of outputs/a/b": "adamw with torch 2.14.1 on 1/2 of outputs/a/b",
    }.items():
        assert report.anonymous(text) == expected
