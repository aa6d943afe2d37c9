"""Puts a model's buffers, such as norm statistics, back when its step is skipped."""

import weakref
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

_awaiting_step: "weakref.WeakSet[BufferRollback]" = weakref.WeakSet()


class BufferRollback:
    """Copies the buffers before the first forward pass of each step."""

    def __init__(self, model: nn.Module) -> None:
        self._params = list(model.parameters())
        # Buffers are looked up by name each time, because a module may rebind them.
        self._slots = [
            (module, name)
            for module in model.modules()
            for name in module._buffers
            if name not in module._non_persistent_buffers_set
        ]
        self._saved: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def remember(self) -> None:
        if self._slots and self not in _awaiting_step:
            with torch._C.DisableTorchFunction(), torch.no_grad():
                self._saved = {kind: _flat(buffers) for kind, buffers in self._buffers().items()}
            _awaiting_step.add(self)

    def _buffers(self) -> dict[tuple[torch.device, torch.dtype], list[Tensor]]:
        by_kind = defaultdict(list)
        for module, name in self._slots:
            if (buffer := module._buffers.get(name)) is not None:
                by_kind[buffer.device, buffer.dtype].append(buffer)
        return by_kind

    def _restore_if(self, skipped: Tensor) -> None:
        for kind, buffers in self._buffers().items():
            saved, current = self._saved.get(kind), _flat(buffers)
            if saved is not None and saved.shape == current.shape:
                kept = torch.where(skipped.to(current.device), saved, current)
                pieces = kept.split([buffer.numel() for buffer in buffers])
                torch._foreach_copy_(buffers, [p.view_as(b) for p, b in zip(pieces, buffers, strict=True)])


def _flat(buffers: list[Tensor]) -> Tensor:
    return torch.cat([buffer.reshape(-1) for buffer in buffers])


@torch.no_grad()
def end_step(params: Iterable[Tensor], skipped: Tensor) -> None:
    """Close the step of every model that owns one of these parameters. A device is never waited for."""
    stepped = {id(param) for param in params}
    for rollback in list(_awaiting_step):
        if any(id(param) in stepped for param in rollback._params):
            _awaiting_step.discard(rollback)
            if not skipped.is_cpu or skipped:
                rollback._restore_if(skipped)
