"""Captures work on an NVIDIA GPU as a CUDA graph, which the host can then launch again in one call."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

T = TypeVar("T")
_WAITED = "synchronizing CUDA operation"  # in the warning of torch's debug mode


def are_supported(device: torch.device) -> bool:
    return device.type == "cuda"


class Recorder:
    """All graphs of one recorder share their memory, so a replay overwrites the results of the others."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def warm_up(self, work: Callable[[], T]) -> tuple[T, str | None]:
        """Does the work eagerly. Returns its result, and the line at which the host waited, if it did.

        A capture that meets such a wait fails, and can leave torch's random generator unusable.
        """
        mode = torch.cuda.get_sync_debug_mode()
        with self._on_own_stream(), warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            warnings.filterwarnings("always", f".*{_WAITED}")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = work()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        wait = None
        for each in caught:
            if _WAITED in str(each.message):
                wait = f"line {each.lineno} of {each.filename}"
            else:
                warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
        return result, wait

    def capture(self, work: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Records the work without doing it. Returns what replays it, and the result that a replay fills."""
        graph = torch.cuda.CUDAGraph()
        # The loader's thread pins memory meanwhile, which the default mode would take for an error.
        recording = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        with self._on_own_stream(), recording:
            result = work()
        return graph.replay, result

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """The default stream cannot be captured, and libraries must have set up on the one that is."""
        main = torch.cuda.current_stream(self.device)
        self._stream.wait_stream(main)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            main.wait_stream(self._stream)
