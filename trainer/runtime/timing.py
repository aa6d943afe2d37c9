"""Times several ways of doing the same work, in turn, so that they share the machine's noise."""

import time
from collections.abc import Callable, Mapping

import torch

from trainer.runtime import device as hardware


def sample_seconds(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int,
    device: torch.device,
    warmup: int = 2,
    repeats: int = 1,
) -> dict[str, list[float]]:
    """The time of one call in each round. `repeats` calls run between two waits for the device."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(warmup + rounds):
        # No contender always follows the same other one, whose data would fill the caches.
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            hardware.synchronize(device)
            start = time.perf_counter()
            for _ in range(repeats):
                contenders[name]()
            hardware.synchronize(device)
            samples[name].append((time.perf_counter() - start) / repeats)
    return {name: seconds[warmup:] for name, seconds in samples.items()}
