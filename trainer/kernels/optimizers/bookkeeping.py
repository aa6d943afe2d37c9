"""The work around an update: adjusting the loss scale, and restoring buffers after a skipped step."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainer.compat.torch_private import foreach_copy_
from trainer.config.amp import MIN_LOSS_SCALE, LossScale
from trainer.kernels import first_use
from trainer.kernels.optimizers.bundle import PIECE
from trainer.runtime import device as hardware

COUNTERS = ("good_steps", "bad_steps", "skipped_steps", "incurable_steps")


def count_step(
    scale: Tensor, counters: list[Tensor], skipped: Tensor, bad_loss: Tensor, rule: LossScale, dynamic: bool
) -> None:
    """Advance the `COUNTERS`, and grow or back off a `dynamic` scale, all in place."""
    count, device = _count_portably, scale.device
    if hardware.kernel_backend(device) == "triton":

        def both() -> tuple[list[Tensor], list[Tensor]]:
            by_kernel = _count_made_up(_triton().count_step, device, dynamic)
            return by_kernel, _count_made_up(_count_portably, device, dynamic)

        if first_use.is_trusted(("loss scale", device, dynamic), "loss scale", device, both):
            count = _triton().count_step
    count(scale, counters, skipped, bad_loss, rule, dynamic)


def _triton() -> Any:
    """The kernels' module. It is imported on first use, since not every system has Triton."""
    from trainer.kernels.optimizers import bookkeeping_triton

    return bookkeeping_triton


def _count_portably(
    scale: Tensor, counters: list[Tensor], skipped: Tensor, bad_loss: Tensor, rule: LossScale, dynamic: bool
) -> None:
    good, bad, skipped_steps, incurable = counters
    incurable.add_(bad_loss | (scale <= 1) if dynamic else 1).mul_(skipped)
    skipped_steps += skipped
    if dynamic:
        grow = good.add_(1).mul_(~skipped) >= rule.growth_interval
        back_off = bad.add_(1).mul_(skipped) >= rule.backoff_after
        grown, lowered = scale * rule.growth_factor, (scale * rule.backoff_factor).clamp(min=MIN_LOSS_SCALE)
        torch.where(grow & (grown < math.inf), grown, torch.where(back_off, lowered, scale), out=scale)
        good.masked_fill_(grow, 0)
        bad.masked_fill_(back_off, 0)


def _count_made_up(count: Callable[..., None], device: torch.device, dynamic: bool) -> list[Tensor]:
    """The scale and the counters after each of five steps, for the kernel's first-use check."""
    scale, *counters = (torch.tensor(value, device=device) for value in (4.0, 0, 0, 0, 0))
    history = []
    for flags in ((False, False), (False, False), (False, False), (True, False), (True, True)):
        skipped, bad_loss = (torch.tensor(flag, device=device) for flag in flags)
        count(scale, counters, skipped, bad_loss, LossScale(growth_interval=2), dynamic)
        history += [each.to(torch.float32, copy=True) for each in (scale, *counters)]
    return history


class SavedBuffers:
    """A copy of buffers of one dtype, in one block, so that a few ops serve any number of them."""

    def __init__(self, buffers: list[Tensor]) -> None:
        self.shapes = [buffer.shape for buffer in buffers]
        self.saved = _flat(buffers)
        self._prepare()

    def _prepare(self) -> None:
        self._current = torch.empty_like(self.saved)
        sizes = [math.prod(shape) for shape in self.shapes]
        self._views = [
            part.view(shape) for part, shape in zip(self._current.split(sizes), self.shapes, strict=True)
        ]
        self._addresses: list[int] = []
        self._pieces: Tensor | None = None
        # Whether the copy is of this step. It is a tensor, so that a compiled forward pass is one graph for
        # the first batch of a step and for later ones. Each program of the kernel has a flag of its own.
        flags = len(sizes) + self.saved.nbytes // PIECE
        self._held = torch.zeros(flags, dtype=torch.bool, device=self.saved.device)

    def __getstate__(self) -> dict[str, Any]:
        return {"shapes": self.shapes, "saved": self.saved}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.shapes, self.saved = state["shapes"], state["saved"]
        self._prepare()

    def fits(self, buffers: list[Tensor]) -> bool:
        return buffers[0].device == self.saved.device and [buffer.shape for buffer in buffers] == self.shapes

    def save(self, buffers: list[Tensor]) -> None:
        """Copy the buffers, unless this step has already done so."""
        if torch.compiler.is_compiling():
            self.saved.copy_(torch.where(self._held[0], self.saved, _flat(buffers)))
        elif self._kernel_serves(buffers):
            return _triton().move_buffers(self._pieces, self._held, None)
        else:
            foreach_copy_(self._views, buffers)
            torch.where(self._held[0], self.saved, self._current, out=self.saved)
        self._held.fill_(True)
        return None

    def end_step(self, buffers: list[Tensor], skipped: Tensor) -> None:
        """Put the saved values back if the step was `skipped`."""
        skipped = skipped.to(self.saved.device)
        if self._kernel_serves(buffers):
            return _triton().move_buffers(self._pieces, self._held, skipped)
        if not skipped.is_cpu or skipped:
            foreach_copy_(self._views, buffers)
            torch.where(skipped & self._held[0], self.saved, self._current, out=self._current)
            foreach_copy_(buffers, self._views)
        self._held.fill_(False)
        return None

    def _kernel_serves(self, buffers: list[Tensor]) -> bool:
        device = self.saved.device
        if hardware.kernel_backend(device) != "triton":
            return False
        if (addresses := [buffer.data_ptr() for buffer in buffers]) != self._addresses:
            dense = all(buffer.is_contiguous() for buffer in buffers)
            self._addresses, self._pieces = addresses, _pieces(buffers, self.saved) if dense else None
        key = ("buffers", device)
        return self._pieces is not None and first_use.is_trusted(
            key, "buffer", device, lambda: _move_made_up(device)
        )


def _flat(buffers: list[Tensor]) -> Tensor:
    return torch.cat([buffer.reshape(-1).to(buffers[0].device) for buffer in buffers])


def _pieces(buffers: list[Tensor], block: Tensor) -> Tensor:
    """The table that `move_buffers` reads: each piece's address, its copy's address and its length."""
    places = itertools.accumulate((buffer.nbytes for buffer in buffers), initial=block.data_ptr())
    rows = [
        [buffer.data_ptr() + done, place + done, min(PIECE, buffer.nbytes - done)]
        for buffer, place in zip(buffers, places, strict=False)
        for done in range(0, buffer.nbytes or 1, PIECE)
    ]
    return hardware.upload(torch.tensor(rows, dtype=torch.int64, device="cpu"), block.device)


def _move_made_up(device: torch.device) -> tuple[list[Tensor], list[Tensor]]:
    """The kernel's result and the expected one, after two steps of two batches. The second is skipped."""
    buffer, saved = torch.zeros(2, PIECE // 3, dtype=torch.float32, device=device)
    pieces, held = _pieces([buffer], saved), torch.zeros(2, dtype=torch.bool, device=device)
    for skipped in (False, True):
        for _ in range(2):
            _triton().move_buffers(pieces, held, None)
            buffer += 0.3
        _triton().move_buffers(pieces, held, torch.tensor(skipped, device=device))
    return [buffer], [torch.full_like(buffer, 0.6)]
