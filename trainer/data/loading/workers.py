"""The loader's worker processes: how many there are, how a batch leaves one, and how they end."""

import contextlib
import errno
import functools
import multiprocessing.connection
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from importlib.machinery import ModuleSpec
from multiprocessing import reduction
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from trainer.compat.torch_private import loader_workers, shut_down_workers, stop_watching_workers
from trainer.runtime import device as hardware
from trainer.runtime import limits
from trainer.runtime.errors import UserError
from trainer.runtime.processes import CHILD_MODULE, STOP_SIGNALS, stop_signals_held

_BATCHES_HELD = 4  # by a worker: two sent ahead, the one that it is making, and that one's separate images
_OWN_BYTES = 2**27  # the memory that a worker's process needs beside its batches
_OWN_FILES = 8  # the file descriptors that a worker needs


def default_count(device: torch.device, batch_bytes: int) -> int:
    """As many workers as this rank's cores can run, and as its share of half the memory can hold."""
    ranks = limits.local_ranks()
    cores = limits.cores_per_rank()
    # On a CPU, workers take their cores from the model.
    by_cores = cores // 4 if device.type == "cpu" else cores - 1
    by_memory = limits.memory_bytes() / 2 / ranks / (_BATCHES_HELD * batch_bytes + _OWN_BYTES)
    # Evaluation has workers of its own, beside those of training.
    return int(min(by_cores, by_memory, limits.open_files() / 2 / _OWN_FILES))


class _Parcel:
    """A batch on its way out of a worker, in a file that exists only in memory. It unpickles as the batch.

    torch would use /dev/shm, which Docker limits to 64 MB, and would drop a batch that does not fit there.
    """

    def __init__(self, batch: Any, pinned: bool) -> None:
        # The order of the dimensions in memory, so that neither side rearranges the pixels.
        order = sorted(range(batch.pixels.dim()), key=lambda dim: -batch.pixels.stride(dim))
        pixels = batch.pixels.permute(order).contiguous()
        with os.fdopen(os.memfd_create("ampclas-batch"), "wb") as file:
            pickle.dump(
                (batch._replace(pixels=None, labels=None), batch.labels.numpy(), pixels.shape, order), file
            )
            file.write(pixels.numpy().data)
            file.flush()
            self._arguments = (reduction.DupFd(file.fileno()), pinned)

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return _unpack, self._arguments


def _unpack(handle: Any, pinned: bool) -> Any:
    with os.fdopen(handle.detach(), "rb") as file:
        file.seek(0)
        batch, labels, shape, order = pickle.load(file)
        pixels: Tensor = torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        file.readinto(pixels.numpy().data)
    return batch._replace(
        pixels=pixels.permute([order.index(dim) for dim in range(len(order))]),
        labels=torch.from_numpy(labels),
    )


def _pack(batch: Any, pinned: bool) -> Any:
    in_a_worker = torch.utils.data.get_worker_info() is not None
    packed = in_a_worker and hasattr(os, "memfd_create") and not isinstance(batch, Exception)
    return _Parcel(batch, pinned) if packed else batch


def _follow_the_parent(_worker: int) -> None:
    # Terminals and schedulers signal every process of a job, but the run needs its batch in order to save.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    # torch's own watch misses a parent that is killed while the worker starts.
    threading.Thread(target=_end_with_the_parent, daemon=True).start()


def _end_with_the_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def start_method() -> str:
    """How workers start. Linux forks under every Python, since spawning takes seconds to import torch."""
    asked_for = multiprocessing.get_start_method(allow_none=True)
    return "fork" if sys.platform == "linux" and asked_for != "spawn" else "spawn"


@contextlib.contextmanager
def _with_our_main_module() -> Iterator[None]:
    """Makes a spawned worker start with our module. The user's script would start the training again."""
    main = sys.modules["__main__"]
    spec, main.__spec__ = getattr(main, "__spec__", None), ModuleSpec(CHILD_MODULE, None)
    try:
        yield
    finally:
        main.__spec__ = spec


def fetch(
    source: Any, requests: Iterable[Any], count: int, device: torch.device
) -> Generator[Any, None, None]:
    """`source[request]` for each request in order, from `count` workers or from this process.

    The workers start at once, and end when the generator is closed.
    """
    batches = _fetch(source, requests, count, device)
    next(batches)
    return batches


def _fetch(
    source: Any, requests: Iterable[Any], count: int, device: torch.device
) -> Generator[Any, None, None]:
    pinned = hardware.can_pin_memory(device)
    loader = DataLoader(
        source,
        batch_size=None,
        sampler=requests,
        num_workers=count,
        collate_fn=functools.partial(_pack, pinned=pinned),
        pin_memory=pinned,
        worker_init_fn=_follow_the_parent,
        multiprocessing_context=start_method() if count else None,
        generator=torch.Generator(),
    )
    try:
        with stop_signals_held() if count else contextlib.nullcontext(), _with_our_main_module():
            batches: Any = iter(loader)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EMFILE, errno.EAGAIN, errno.ENOMEM):
            raise
        cause = "/dev/shm is full" if error.errno == errno.ENOSPC else error.strerror
        raise UserError(f"data.workers: cannot start {count} workers ({cause}). Use fewer, or 0.") from None
    processes = loader_workers(batches) if count else []
    try:
        yield None  # `fetch` takes this one.
        yield from batches
    except (EOFError, OSError, RuntimeError):
        _name_the_dead(processes)
        raise
    finally:
        # A traceback that keeps this frame would keep the workers, and Python waits for them at exit.
        if processes:
            _stop(batches, processes)


def _name_the_dead(processes: list[Any]) -> None:
    """Raise a `UserError` that says how a worker died, if one did."""
    # The loader fails a moment before the process is gone.
    with contextlib.suppress(RuntimeError):  # torch's handler of SIGCHLD raises it.
        multiprocessing.connection.wait([process.sentinel for process in processes], 1)
    for process in processes:
        if code := process.exitcode:
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
            raise UserError(
                f"A loader worker {how}. The usual cause is lack of memory: lower data.workers or the batch "
                "size. With data.workers=0, a decoder that crashes shows where."
            ) from None


def _stop(batches: Any, processes: list[Any]) -> None:
    """End the workers, which ignore torch's SIGTERM, and which a dead worker may have left blocked."""
    stop_watching_workers(batches)
    if not all(process.is_alive() for process in processes):
        for process in processes:
            process.kill()
    for process in processes:
        process.terminate = process.kill
    shut_down_workers(batches)
