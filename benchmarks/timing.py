"""Times several ways of doing the same work, in turn, so that they share the machine's noise."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

from trainer import device as hardware


def median_seconds(
    contenders: Mapping[str, Callable[[], object]], rounds: int, device: torch.device, warmup: int = 2
) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(warmup + rounds):
        for name, work in contenders.items():
            hardware.synchronize(device)
            start = time.perf_counter()
            work()
            hardware.synchronize(device)
            samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[warmup:]) for name, seconds in samples.items()}


def print_machine(device: torch.device) -> None:
    print(f"{hardware.describe(device)}, torch {torch.__version__}")
