"""Leaves notes in a launcher's store, so that the ranks which it starts next continue the same run."""

import os
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from trainer.runtime.errors import UserError, typed_command

if TYPE_CHECKING:
    from torch.distributed import Store

_TIMEOUT = timedelta(minutes=5)
MICRO_BATCH_KEY = "micro_batch"  # in our own launcher's store


class SmallerBatchError(UserError):
    """The ranks ran out of memory and have ended. New ones can continue `folder` with this micro-batch."""

    def __init__(self, message: str, folder: Path, micro_batch: int) -> None:
        super().__init__(message)
        self.folder, self.micro_batch = folder, micro_batch


def unfinished_folder() -> str | None:
    """Where an earlier attempt of this torchrun job ran this command, unless it finished."""
    store = _store()
    return os.fsdecode(store.get(_key())) if store and store.check([_key()]) else None


def remember(folder: Path) -> None:
    if store := _store():
        store.set(_key(), os.fsencode(folder))  # type: ignore[arg-type]


def forget() -> None:
    if store := _store():
        store.delete_key(_key())
        store.delete_key(f"{_key()}/{MICRO_BATCH_KEY}")


def ask_for_micro_batch(images: int, own_store: "Store") -> None:
    """Our launcher reads the run's `own_store`, and ranks that torchrun restarts read torchrun's."""
    own_store.set(MICRO_BATCH_KEY, str(images))
    if store := _store():
        store.set(f"{_key()}/{MICRO_BATCH_KEY}", str(images))


def asked_micro_batch() -> int | None:
    """What an earlier attempt of this torchrun job asked for, when it ran out of memory."""
    store = _store()
    return int(store.get(key)) if store and store.check([key := f"{_key()}/{MICRO_BATCH_KEY}"]) else None


def _key() -> str:
    # One job may run several commands in turn.
    return f"ampclas/unfinished/{os.environ['TORCHELASTIC_RUN_ID']}/{typed_command()!a}"


def _store() -> "Store | None":
    """torchrun's own store, which outlives the ranks. Without torchrun, torch is not even loaded."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    from trainer.distributed import meeting

    return meeting.connect(_TIMEOUT)
