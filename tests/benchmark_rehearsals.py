"""The benchmarks at tiny sizes. `make bench-rehearsal` runs these, and `make test` does not."""

import argparse

import pytest

from benchmarks import __main__ as suite
from benchmarks import intervals, jpegs, peers
from benchmarks.report import Bench, ratio


@pytest.mark.parametrize(
    ("arguments", "rows"),
    [
        (
            ["--suite", "gpu"],
            [
                "test_vit  float16",
                "compiled",
                "model.bfloat16()",
                "torch-optimi",
                "cross_entropy, 256x1000",
                "the EMA: ms",
            ],
        ),
        (
            ["step", "engine", "losses", "loader"],
            ["O2 saves", "the engine over", "fp16 BCE", "loader, 500x375"],
        ),
    ],
)
def test_the_suites_run_at_tiny_sizes(capsys, arguments, rows):
    assert suite.main([*arguments, "--tiny", "--device", "cpu"]) == 0
    printed = capsys.readouterr().out
    assert [row for row in rows if row not in printed] == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("peer", peers.PEERS)
def test_each_peer_is_timed_from_its_second_step(tmp_path, peer):
    root, clock = jpegs.write_classes(tmp_path, 10, (32, 32)), peers.Clock()
    sizes = {"model": "resnet18", "size": 32, "batch_size": 2, "steps": 2, "workers": 0}
    peers.PEERS[peer](argparse.Namespace(root=root, tuned=True, autocast=False, **sizes), clock)
    assert (clock.images, clock.ended > clock.started) == (2, True)


def test_the_simulation_of_intervals_runs(capsys):
    intervals.main(5)
    assert "best of 8" in capsys.readouterr().out


def test_a_missed_target_is_called_one(tmp_path):
    bench = Bench(None, tmp_path)
    for bound in ({"at_least": 2}, {"at_least": 2.1}, {"at_most": 2}, {"at_most": 1.9}):
        bench.target("work", ratio([2, 4, 90], [1, 2, 3]), **bound)
    assert [row[-1] for row in bench.verdicts] == ["met", "MISSED", "met", "MISSED"]
