"""The bytes of parameters, gradients and optimizer state that a rank holds, by strategy and rank count."""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterable
from typing import Any

import timm
import torch
from torch import Tensor

from trainer import amp, losses
from trainer.config import optimizers
from trainer.config.train import Distributed
from trainer.distributed.replica import DataParallel, Replica
from trainer.distributed.sharding import Sharded
from trainer.distributed.world import World, joined
from trainer.optim.building import build_optimizer
from trainer.runtime.processes import launched_ranks

POLICY = amp.Policy("O2", "bfloat16", master_grad=True)


def held_bytes(tensors: Iterable[Any]) -> int:
    """By storage, so that padding counts, and what FSDP has freed does not."""
    plain = (getattr(tensor, "_local_tensor", tensor) for tensor in tensors if isinstance(tensor, Tensor))
    return sum(
        {tensor.untyped_storage()._cdata: tensor.untyped_storage().nbytes() for tensor in plain}.values()
    )


def measure(strategy: Any, name: str, world: World) -> list[int]:
    """Parameters when the backward pass starts, then gradients and optimizer state when it has ended."""
    model = timm.create_model(name)
    replica: Replica
    if strategy == "ddp":
        replica = DataParallel(model, POLICY, world, find_unused=False)
    else:
        replica = Sharded(model, POLICY, world, Distributed(strategy=strategy))
    owned = replica.owned_parameters()
    optimizer, scaler = build_optimizer(optimizers.AdamW(lr=1e-3), model, owned), amp.LossScaler(POLICY)
    for _ in range(2):
        with replica.batch(ends_step=True):
            output: Any = replica.forward(torch.randn(2, 3, 64, 64))
            loss = losses.cross_entropy(output, torch.arange(2))
            parameters = held_bytes([*model.parameters(), *owned.values()])
            loss.backward()
        gradients = held_bytes(param.grad for param in model.parameters())
        replica.update(optimizer, scaler, loss.detach())
        scaler.update()
    return [
        parameters,
        gradients,
        held_bytes(t for state in optimizer.state_dict()["state"].values() for t in state.values()),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet18", help="a timm model")
    name = parser.parse_args().model
    if launched_ranks() is None:
        print(f"{name}, AdamW, O2 with master_grad: MiB on the rank that holds most")
        print(
            f"{'ranks':6}{'strategy':9}{'parameters':>11}{'gradients':>11}{'optimizer':>11}{'total':>8}",
            flush=True,
        )
        for ranks in (1, 2, 4):
            torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
            torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
            command = [*torchrun, "-m", "benchmarks.sharding", "--model", name]
            subprocess.run(command, check=True, env={"OMP_NUM_THREADS": "1", **os.environ})
        return
    with joined(torch.device("cpu"), timeout=300) as world:
        for strategy in ("ddp", "stage1", "stage2", "stage3"):
            sizes = [size / 2**20 for size in max(world.gather(measure(strategy, name, world)), key=sum)]
            if world.leads:
                columns = "".join(f"{size:11.1f}" for size in sizes)
                print(f"{world.size:<6}{strategy:9}{columns}{sum(sizes):8.1f}")


if __name__ == "__main__":
    main()
