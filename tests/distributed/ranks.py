"""Runs many jobs in one process group, since starting ranks takes longer than a job."""

import json
import pickle
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

from tests import plotting
from trainer.config.train import parse_train_config
from trainer.distributed.world import joined
from trainer.engine.rank import train_as

if __name__ == "__main__":
    folder, cpu = Path(sys.argv[1]), torch.device("cpu")
    plotting.turn_off(pytest.MonkeyPatch())
    with joined(cpu, 120) as world:
        for name, values in pickle.loads((folder / "jobs.pickle").read_bytes()).items():
            config = parse_train_config(values)
            before = dist.group.WORLD._get_sequence_number_for_group()
            torch.compiler.reset()
            counters.clear()
            summary = train_as(world, config, cpu, str(folder / name), config.resume)
            collectives = dist.group.WORLD._get_sequence_number_for_group() - before
            record = {**summary, "collectives": collectives, "graphs": counters["stats"]["unique_graphs"]}
            (folder / f"{name}.rank{world.rank}.json").write_text(json.dumps(record))
