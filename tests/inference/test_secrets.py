"""A variable's value reaches the code that needs it in every process, and none of the run's files."""

import pytest

from tests.inference.test_privacy import SECRET, TRACKER, assert_private
from tests.support import ampclas, posix_only, refusal
from trainer.runs import withheld

TINY = ["model.width=2", "train.max_steps=1", "amp.level=O0"]
# The callback checks its token against `expected`, which is spelt backwards so that it may be in the files.
CALLBACK = (
    f"callbacks=[{{_target_:{TRACKER},every_rank:true,token:'${{oc.env:MY_TOKEN}}',notes:'\\${{none}}',"
    f"expected:'{SECRET[::-1]}'}}]"
)


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", SECRET)


def test_the_runs_records_hold_the_interpolation_and_start_a_run_again(tmp_path):
    run = ampclas("train", tmp_path / "run", *TINY, CALLBACK)
    for name in ("config.yaml", "tracked.txt"):
        assert "${oc.env:MY_TOKEN}" in (run.folder / name).read_text(encoding="utf-8")
    ampclas("train", run.folder, *TINY, CALLBACK, "resume=auto", "train.max_steps=2")
    assert "callbacks was" not in run.log
    own = [f"--config-dir={run}", "--config-name=config"]
    again = ampclas("train", tmp_path / "again", *own)
    ampclas(
        "compare", tmp_path / "compare", f"runs=[{run},{again},{ampclas('train', tmp_path / 'b', *TINY)}]"
    )
    assert_private(tmp_path.rglob("*"), SECRET)


@pytest.mark.parametrize(
    "how", [pytest.param("distributed.nproc=2", marks=posix_only("Windows has no ranks")), "-m"]
)
def test_ranks_and_the_jobs_of_a_sweep_get_the_value_and_do_not_write_it(tmp_path, how):
    ampclas("train", tmp_path, how, *TINY, CALLBACK)
    assert list(tmp_path.rglob("tracked.txt"))
    assert_private(tmp_path.rglob("*"), SECRET)


def test_a_resume_names_the_path_that_its_checkpoint_does_not_hold(tmp_path, on_colours, monkeypatch):
    run = ampclas("train", tmp_path / "run", *on_colours, *TINY)
    (run.folder / withheld.PATHS_FILE).unlink()
    monkeypatch.setattr(withheld, "cache_folder", lambda: tmp_path / "another cache")
    assert "Add data.root=..." in refusal("train", run.folder, f"resume={run}", "train.max_steps=2")
    resumed = ampclas("train", run.folder, f"resume={run}", "train.max_steps=2", on_colours[1])
    assert resumed.summary["steps"] == 2
