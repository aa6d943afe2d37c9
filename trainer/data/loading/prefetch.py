"""Copies each batch to an accelerator on a stream of its own, while the one before is being computed."""

from collections.abc import Generator, Iterable

import torch

from trainer.data.loading.batches import Batch
from trainer.runtime import device as hardware


def on_device(batches: Iterable[Batch], device: torch.device) -> Generator[Batch, None, None]:
    """The host runs ahead of the device, so a copy that is queued now overlaps the steps queued earlier."""
    if not hardware.can_pin_memory(device):
        yield from batches
        return
    streams = torch.get_device_module(device)
    side = streams.Stream(device)
    for batch in batches:
        with streams.stream(side):
            pixels, labels = (hardware.upload(each, device) for each in (batch.pixels, batch.labels))
        main = streams.current_stream(device)
        main.wait_stream(side)
        for each in (pixels, labels):
            # Otherwise the allocator could give their memory to the next copy while they are still in use.
            each.record_stream(main)
        yield batch._replace(pixels=pixels, labels=labels)
