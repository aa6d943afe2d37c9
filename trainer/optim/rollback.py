"""Puts a model's buffers, such as norm statistics, back when its step is skipped."""

import math
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

_alive: "weakref.WeakSet[BufferRollback]" = weakref.WeakSet()


class _Copy:
    """Buffers of one dtype in one block, with a view for each, so that a few ops serve any number of them."""

    def __init__(self, buffers: list[Tensor]) -> None:
        self.shapes = [buffer.shape for buffer in buffers]
        self.saved = _flat(buffers)
        self._make_views()
        # A tensor, so that a compiled forward pass is one graph for the first batch of a step and later ones.
        self.of_this_step = torch.ones((), dtype=torch.bool, device=self.saved.device)

    def _make_views(self) -> None:
        self.current = torch.empty_like(self.saved)
        pieces = self.current.split([math.prod(shape) for shape in self.shapes])
        self.current_views = [piece.view(shape) for piece, shape in zip(pieces, self.shapes, strict=True)]

    def fits(self, buffers: list[Tensor]) -> bool:
        return buffers[0].device == self.saved.device and [buffer.shape for buffer in buffers] == self.shapes

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._make_views()  # Plain pickling gives each view a block of its own.


class BufferRollback:
    """Copies the buffers before the first forward pass of each step."""

    def __init__(self, model: nn.Module) -> None:
        self._params = list(model.parameters())
        # Buffers are looked up by name each time, because a module may rebind them.
        self._slots = [
            (module, name)
            for module in model.modules()
            for name, _ in module._buffers.items()
            if name not in module._non_persistent_buffers_set
        ]
        self._copies: dict[torch.dtype, _Copy] = {}
        self._remembered = False
        self.remember()
        self._forget()
        _alive.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update({"_copies": {}, **state})
        _alive.add(self)

    def remember(self) -> None:
        compiling = torch.compiler.is_compiling()
        if not compiling:
            if self._remembered:
                return
            self._remembered = True
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for dtype, buffers in self._buffers().items():
                copy = self._copies.get(dtype)
                if copy is None or not copy.fits(buffers):
                    self._copies[dtype] = _Copy(buffers)
                    continue
                if not compiling:
                    torch._foreach_copy_(copy.current_views, buffers)
                current = _flat(buffers) if compiling else copy.current
                copy.saved.copy_(torch.where(copy.of_this_step, copy.saved, current))
                copy.of_this_step.fill_(True)

    def _forget(self) -> None:
        self._remembered = False
        for copy in self._copies.values():
            copy.of_this_step.fill_(False)

    def _buffers(self) -> dict[torch.dtype, list[Tensor]]:
        by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for module, name in self._slots:
            if name in module._buffers and (buffer := module._buffers[name]) is not None:
                by_dtype.setdefault(buffer.dtype, []).append(buffer)
        return by_dtype

    def _restore_if(self, skipped: Tensor) -> None:
        for dtype, buffers in self._buffers().items():
            if (copy := self._copies.get(dtype)) and copy.fits(buffers):
                torch._foreach_copy_(copy.current_views, buffers)
                undo = skipped.to(copy.saved.device) & copy.of_this_step
                torch.where(undo, copy.saved, copy.current, out=copy.current)
                torch._foreach_copy_(buffers, copy.current_views)


def _flat(buffers: list[Tensor]) -> Tensor:
    return torch.cat([buffer.reshape(-1).to(buffers[0].device) for buffer in buffers])


@torch.no_grad()
def end_step(params: Iterable[Tensor], skipped: Tensor) -> None:
    """Close the step of every model that owns one of these parameters. A device is never waited for."""
    stepped = {id(param) for param in params}
    for rollback in list(_alive):
        if any(id(param) in stepped for param in rollback._params):
            if not skipped.is_cpu or skipped:
                rollback._restore_if(skipped)
            rollback._forget()
