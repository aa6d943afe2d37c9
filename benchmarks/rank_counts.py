"""The collectives of a ResNet-50 step and the ops of its update, on two ranks that take a GPU's path."""

import json
import subprocess
import sys
from typing import Any

import timm
import torch
import torch.distributed as dist

from benchmarks.counting import Counts, as_on_a_gpu
from benchmarks.end_to_end import ROOT
from benchmarks.report import Bench
from trainer import amp
from trainer.config import optimizers
from trainer.config.train import Distributed
from trainer.distributed.replica import DataParallel, Replica
from trainer.distributed.sharding import Sharded
from trainer.distributed.world import World, joined
from trainer.optim.building import build_optimizer
from trainer.reporting.tables import text_table

CPU, ALONE = torch.device("cpu"), "one process"
STRATEGIES = (ALONE, "ddp", "stage1", "stage2", "stage3")


def measure(strategy: Any, level: Any, world: World) -> dict[str, int]:
    model, policy = (
        timm.create_model("resnet50", channels=(2, 2, 2, 2), num_classes=2),
        amp.Policy(level, "bfloat16"),
    )
    replica: Replica
    if strategy == ALONE:
        replica = Replica(amp.decorate(model, policy), policy)
    elif strategy == "ddp":
        replica = DataParallel(model, policy, world, find_unused=False)
    else:
        replica = Sharded(model, policy, world, Distributed(strategy=strategy))
    owned = None if strategy == ALONE else replica.owned_parameters()
    optimizer, scaler = (
        build_optimizer(optimizers.AdamW(lr=1e-3, clip_norm=1.0), model, owned),
        amp.LossScaler(policy),
    )
    group: Any = dist.group.WORLD
    for _ in range(3):  # DDP arranges its buckets in the second step.
        before, counts = group._get_sequence_number_for_group(), Counts()
        with replica.batch(ends_step=True):
            output: Any = replica.forward(torch.randn(2, 3, 16, 16))
            loss = output.float().sum()
            with counts:
                scaled = scaler.scale(loss)
            scaled.backward()
        with counts:
            replica.update(optimizer, scaler, loss.detach())
            scaler.update()
    return {"collectives": group._get_sequence_number_for_group() - before, "ops": counts.ops}


def run(bench: Bench) -> None:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "benchmarks.rank_counts"]
    done = subprocess.run(torchrun, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    results = json.loads(done.stdout.splitlines()[-1])
    rows = [["", "collectives at O1", "at O2", "ops of the update at O2"]]
    for strategy, (o1, o2) in results.items():
        rows.append([strategy, *map(str, (o1["collectives"], o2["collectives"], o2["ops"]))])
        if strategy != ALONE:
            bench.target(
                f"{strategy}: update ops over one process", o2["ops"] / results[ALONE][1]["ops"], at_most=1.5
            )
            bench.target(
                f"{strategy}: collectives, O2 over O1", o2["collectives"] / o1["collectives"], at_most=1.5
            )
    print(f"\nA step of ResNet-50 with clipping, on two ranks\n{text_table(rows)}")


if __name__ == "__main__":
    with joined(CPU, timeout=300) as ranks, as_on_a_gpu(CPU):
        counted = {name: [measure(name, level, ranks) for level in ("O1", "O2")] for name in STRATEGIES}
        if ranks.leads:
            print(json.dumps(counted))
