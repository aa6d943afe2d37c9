"""The store, a small key-value server, through which the ranks of a run find each other."""

import os
import secrets
import socket
import time
from datetime import timedelta

from torch.distributed import Store, TCPStore

from trainer.runtime.errors import UserError
from trainer.runtime.slurm import LOOPBACK

_POLL_SECONDS = 0.02


def serve(address: str, port: int) -> TCPStore:
    """A store for ranks on this machine listens on loopback alone. Port 0 means any free one."""
    if address != LOOPBACK:
        return TCPStore(address, port, is_master=True, wait_for_workers=False)
    listener = socket.create_server((address, port))
    port = listener.getsockname()[1]
    return TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def connect(timeout: timedelta) -> TCPStore:
    """A new connection to the store that the environment names."""
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    # A client does not need libuv, and torch for Windows, which lacks it, refuses a client that asks for it.
    return TCPStore(address, port, timeout=timeout, use_libuv=False)


def agree_on_attempt(store: Store, rank: int, size: int, seconds: float) -> str:
    """A random name for this attempt at the run, which is the same on every rank.

    torchrun keeps its store when it restarts the ranks, with the addresses and the failure of the dead ones
    in it. Its count of restarts cannot tell the attempts apart, since each node counts only its own failures.
    So each rank posts a random word, and rank 0 answers under that word, where no old answer can be.
    """
    if rank > 0:
        word = secrets.token_hex(8)
        store.set(f"asks/{rank}", word)
        attempt = store.get(f"answer/{word}").decode()
        store.set(f"{attempt}/present/{rank}", "1")
        return attempt
    attempt, deadline = secrets.token_hex(8), time.monotonic() + seconds
    missing = list(range(1, size))
    while missing := [other for other in missing if not store.check([f"{attempt}/present/{other}"])]:
        if time.monotonic() > deadline:
            raise UserError(
                f"distributed: {len(missing)} of the {size} ranks did not start within {seconds:g} seconds, "
                f"rank {missing[0]} among them. Every process of the job must run this command. If they "
                "were only slow, raise distributed.timeout."
            )
        for other in missing:
            if store.check([f"asks/{other}"]):
                store.set(f"answer/{store.get(f'asks/{other}').decode()}", attempt)
        time.sleep(_POLL_SECONDS)
    return attempt
