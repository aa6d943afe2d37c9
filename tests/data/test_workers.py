import math
import multiprocessing
import os
import signal
import time

import pytest
import torch

from tests.support import assert_identical, posix_only
from trainer.data.loading import workers
from trainer.data.loading.batches import Batch
from trainer.data.loading.order import in_order
from trainer.runtime import limits
from trainer.runtime.errors import exhausted

CPU, GPU, MB = torch.device("cpu"), torch.device("cuda"), 2**20


@pytest.mark.parametrize(
    ("cores", "ranks", "megabytes", "files", "device", "expected"),
    [
        (64, 1, math.inf, math.inf, GPU, 63),
        (64, 4, math.inf, math.inf, GPU, 15),
        (64, 1, math.inf, math.inf, CPU, 16),
        (1, 2, math.inf, math.inf, GPU, 0),
        (64, 2, 4096, math.inf, GPU, 4),
        (256, 1, math.inf, 1024, GPU, 64),
    ],
)
def test_the_count_follows_the_machine(monkeypatch, cores, ranks, megabytes, files, device, expected):
    monkeypatch.setattr(limits, "cores", lambda: cores)
    monkeypatch.setattr(limits, "memory_bytes", lambda: megabytes * MB)
    monkeypatch.setattr(limits, "open_files", lambda: files)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert workers.default_count(device, 32 * MB) == expected


class Source:
    """Batches in each layout that the pipeline gives. One worker may kill itself as another hangs."""

    def __init__(self, fatal=None):
        self.fatal = fatal

    def __getitem__(self, request):
        first = request.indices[0]
        if self.fatal is not None and first >= self.fatal:
            time.sleep(0.2 if first == self.fatal else 60)
            os.kill(os.getpid(), signal.SIGKILL)
        pixels = (torch.arange(3 * 4 * 5 * 6) + first).byte().view(3, 4, 5, 6)
        forms = (pixels, pixels.permute(0, 3, 1, 2), pixels[:, :1], pixels[:, :, ::2])
        return Batch(forms[first % 4], torch.tensor([first] * 3), request, {first: "broken"})


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="only Linux has these files, and Docker's limit")
def test_batches_arrive_whole_without_any_room_in_dev_shm(monkeypatch):
    def full(*_):
        raise RuntimeError("unable to allocate shared memory(shm): No space left on device")

    for name in ("_share_fd_cpu_", "_share_filename_cpu_", "_new_shared"):
        monkeypatch.setattr(torch.UntypedStorage, name, full)
    arrived, expected = (list(workers.fetch(Source(), in_order(8, 1), count, CPU)) for count in (2, 0))
    assert [batch[2:] for batch in arrived] == [batch[2:] for batch in expected]
    assert_identical([batch[:2] for batch in arrived], [batch[:2] for batch in expected])
    assert arrived[1].pixels.stride() == expected[1].pixels.stride()


@posix_only("it sends SIGKILL")
@pytest.mark.parametrize("fatal", [0, 2])
def test_a_killed_worker_is_named_and_the_others_end(fatal):
    with pytest.raises((ValueError, RuntimeError)) as raised:
        for _ in workers.fetch(Source(fatal), in_order(8, 1), 2, CPU):
            time.sleep(0.3)
    assert "loader worker was killed" in str(exhausted(raised.value, "") or raised.value)
    del raised
    assert multiprocessing.active_children() == []
