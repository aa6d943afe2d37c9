"""Puts a model's buffers, such as norm statistics, back when its step is skipped."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

_alive: "weakref.WeakSet[BufferRollback]" = weakref.WeakSet()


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
        # For each dtype: the copy, and whether it is of the step in progress. That flag is a tensor, so
        # that a compiled forward pass is one graph for the first batch of a step and for later ones.
        self._saved: dict[torch.dtype, tuple[Tensor, Tensor]] = {}
        self._remembered = False
        self.remember()
        self._forget()
        _alive.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        _alive.add(self)

    def remember(self) -> None:
        if not torch.compiler.is_compiling():
            if self._remembered:
                return
            self._remembered = True
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for dtype, buffers in self._buffers().items():
                current, saved = _flat(buffers), self._saved.get(dtype)
                if saved is None or (saved[0].shape, saved[0].device) != (current.shape, current.device):
                    self._saved[dtype] = current, torch.ones((), dtype=torch.bool, device=current.device)
                else:
                    saved[0].copy_(torch.where(saved[1], saved[0], current))
                    saved[1].fill_(True)

    def _forget(self) -> None:
        self._remembered = False
        for _, of_this_step in self._saved.values():
            of_this_step.fill_(False)

    def _buffers(self) -> dict[torch.dtype, list[Tensor]]:
        by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for module, name in self._slots:
            if (buffer := getattr(module, name, None)) is not None:
                by_dtype.setdefault(buffer.dtype, []).append(buffer)
        return by_dtype

    def _restore_if(self, skipped: Tensor) -> None:
        for dtype, buffers in self._buffers().items():
            current, saved = _flat(buffers), self._saved.get(dtype)
            if saved is not None and (saved[0].shape, saved[0].device) == (current.shape, current.device):
                kept = torch.where(skipped.to(current.device) & saved[1], saved[0], current)
                pieces = zip(kept.split([buffer.numel() for buffer in buffers]), buffers, strict=True)
                torch._foreach_copy_(
                    buffers, [piece.view_as(buffer).to(buffer.device) for piece, buffer in pieces]
                )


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
