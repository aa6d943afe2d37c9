"""Remembers a run's folder in torchrun's store, so that ranks which torchrun restarts continue that run."""

import os
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from trainer.runtime.errors import typed_command

if TYPE_CHECKING:
    from torch.distributed import Store

_TIMEOUT = timedelta(minutes=5)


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


def _key() -> str:
    # One job may run several commands in turn.
    return f"ampclas/unfinished/{os.environ['TORCHELASTIC_RUN_ID']}/{typed_command()!a}"


def _store() -> "Store | None":
    """torchrun's own store, which outlives the ranks. Without torchrun, torch is not even loaded."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    from trainer.distributed import meeting

    return meeting.connect(_TIMEOUT)
