"""What the benchmarks that run on their own share."""

import statistics
from collections.abc import Callable, Mapping

import torch

from trainer.runtime import device as hardware
from trainer.runtime.timing import sample_seconds


def median_seconds(
    contenders: Mapping[str, Callable[[], object]], rounds: int, device: torch.device, warmup: int = 2
) -> dict[str, float]:
    samples = sample_seconds(contenders, rounds, device, warmup)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def print_machine(device: torch.device) -> None:
    print(f"{hardware.describe(device)}, torch {torch.__version__}")
