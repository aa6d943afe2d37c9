"""Puts a model's buffers, such as norm statistics, back when its step is skipped."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from trainer.compat.torch_private import buffer_table, saved_buffer_names, unseen_by_modes
from trainer.kernels.optimizers.bookkeeping import SavedBuffers

_alive: "weakref.WeakSet[BufferRollback]" = weakref.WeakSet()
_Copy = SavedBuffers  # Older pickles of whole models use this name.


class BufferRollback:
    """Copies the buffers before the first forward pass of each step."""

    def __init__(self, model: nn.Module) -> None:
        self._params = list(model.parameters())
        # Buffers are looked up by name each time, because a module may rebind them.
        self._slots = [(module, name) for module in model.modules() for name in saved_buffer_names(module)]
        with unseen_by_modes(), torch.no_grad():
            self._copies = {dtype: SavedBuffers(buffers) for dtype, buffers in self._buffers().items()}
        self._remembered = False
        _alive.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update({"_copies": {}, **state, "_remembered": False})
        _alive.add(self)

    def remember(self) -> None:
        if not torch.compiler.is_compiling():
            if self._remembered:
                return
            self._remembered = True
        with unseen_by_modes(), torch.no_grad():
            for dtype, buffers in self._buffers().items():
                copy = self._copies.get(dtype)
                if copy is None or not copy.fits(buffers):
                    copy = self._copies[dtype] = SavedBuffers(buffers)
                copy.save(buffers)

    def _buffers(self) -> dict[torch.dtype, list[Tensor]]:
        by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for module, name in self._slots:
            if name in (buffers := buffer_table(module)) and (buffer := buffers[name]) is not None:
                by_dtype.setdefault(buffer.dtype, []).append(buffer)
        return by_dtype

    def owns_any(self, ids: set[int]) -> bool:
        return not ids.isdisjoint(map(id, self._params))

    def end_step(self, skipped: Tensor) -> None:
        self._remembered = False
        for dtype, buffers in self._buffers().items():
            if (copy := self._copies.get(dtype)) and copy.fits(buffers):
                copy.end_step(buffers, skipped)


@torch.no_grad()
def end_step(params: Iterable[Tensor], skipped: Tensor) -> None:
    """Close the step of every model that owns one of these parameters. This never waits for a GPU."""
    stepped = set(map(id, params))
    for rollback in list(_alive):
        if rollback.owns_any(stepped):
            rollback.end_step(skipped)
