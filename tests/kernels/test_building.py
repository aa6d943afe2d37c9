"""The kernels build with what pip installs, for every system."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.support import ROOT
from trainer.kernels import building, native
from trainer.runtime import device as hardware
from trainer.runtime.device import Processor

SOURCES = sorted(building.FOLDER.rglob("*.c"))


def test_a_model_trains_on_the_fast_kernels_with_no_program_on_the_path(tmp_path):
    script = """
import torch, warnings
from trainer import amp, optim
from trainer.kernels import first_use
warnings.simplefilter("error", first_use.KernelFallbackWarning)
model = torch.nn.Linear(8, 8)
optimizer = optim.AdamW(model.parameters())
amp.decorate(model, amp.Policy("O2", "float16"), optimizer)(torch.ones(2, 8)).sum().backward()
optimizer.step()
assert first_use.verdicts and all(first_use.verdicts.values())
"""
    bare = os.environ | {"PATH": str(tmp_path), "CC": "missing", "XDG_CACHE_HOME": str(tmp_path / "my 猫")}
    subprocess.run([sys.executable, "-c", script], env=bare, cwd=ROOT, check=True)


def build_every_kernel(folder, system, processor):
    """The linkers refuse a name that no kernel defines."""
    for source in SOURCES:
        dtype = None if source.stem in ("losses", "update_cpu") else torch.float16
        building.build(source, folder / f"{source.stem}.library", processor, dtype, system)
    assert len(list(folder.glob("*.library"))) == len(SOURCES) > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("system", "processor"), [("win32", Processor("avx512", True, pairs=True)), ("darwin", Processor("neon"))]
)
def test_every_kernel_builds_for_other_systems_and_needs_no_library(tmp_path, system, processor):
    build_every_kernel(tmp_path, system, processor)


@pytest.mark.slow
def test_every_kernel_builds_for_linux_on_arm_where_convolutions_use_fused_multiply_add(tmp_path):
    build_every_kernel(tmp_path, "linux", Processor("neon"))
    for name in ("products", "winograd", "depthwise"):
        code = (tmp_path / f"{name}.o").read_bytes()
        words = np.frombuffer(code, "<u4", len(code) // 4)
        # FMLA on four fp32 lanes, by a vector and by one lane, whatever their registers.
        assert ((words & 0xFFE0FC00 == 0x4E20CC00) | (words & 0xFFC0F400 == 0x4F801000)).sum() >= 24, name


def test_a_build_is_kept_until_its_source_changes(monkeypatch, tmp_path):
    shutil.copy(building.FOLDER / "cpu/host.h", tmp_path)
    monkeypatch.setattr(building, "cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(building, "FOLDER", tmp_path)
    source = '#include "host.h"\n#include "answer.h"\nKERNEL(answer, void) { return ANSWER; }\n'
    (tmp_path / "answer.c").write_text(source)

    def answer(value):
        (tmp_path / "answer.h").write_text(f"#define ANSWER {value}\n")
        function = building.load.__wrapped__("answer", hardware.processor).answer
        function.restype = native.ctypes.c_double
        return function(None, None), {each.stat().st_ino for each in tmp_path.glob("cache/kernels/*")}

    answers = [answer(value) for value in (1, 1, 2)]
    assert [(value, len(files)) for value, files in answers] == [(1, 1), (1, 1), (2, 2)]
    assert answers[0] == answers[1]
    monkeypatch.setattr(building, "cache_folder", lambda: tmp_path / "answer.c")  # Now nothing can be kept.
    assert answer(3)[0] == 3


def test_a_kernel_runs_on_all_of_torchs_threads(monkeypatch, tmp_path):
    """Each job waits for the others to begin, and gives up after some seconds."""
    shutil.copy(building.FOLDER / "cpu/host.h", tmp_path)
    monkeypatch.setattr(building, "FOLDER", tmp_path)
    (tmp_path / "meeting.c").write_text("""#include "host.h"
static int64_t begun, met;
static void meet(const void *plan, int64_t job, void *memory) {
    __atomic_fetch_add(&begun, 1, __ATOMIC_SEQ_CST);
    for (int64_t i = 0; i < 1LL << 34; i++)
        if (__atomic_load_n(&begun, __ATOMIC_SEQ_CST) == 3) {
            __atomic_fetch_add(&met, 1, __ATOMIC_SEQ_CST);
            return;
        }
}
KERNEL(meeting, void) { in_parallel(host, meet, 0, 3); return met; }
""")
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert native.call("meeting", "meeting") == 3
    finally:
        torch.set_num_threads(threads)
