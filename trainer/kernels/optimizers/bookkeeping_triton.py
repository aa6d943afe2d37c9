"""The Triton kernels of bookkeeping.py: one launch for the loss scale, and one for the buffers."""

import triton
import triton.language as tl
from torch import Tensor

from trainer.config.amp import MIN_LOSS_SCALE, LossScale
from trainer.kernels.optimizers.bundle import PIECE
from trainer.kernels.triton_math import launching_on

_MIN_LOSS_SCALE = tl.constexpr(MIN_LOSS_SCALE)


@triton.jit
def scale_kernel(
    loss_scale: tl.tensor,
    good_steps: tl.tensor,
    bad_steps: tl.tensor,
    skipped_steps: tl.tensor,
    incurable_steps: tl.tensor,
    was_skipped: tl.tensor,
    bad_loss: tl.tensor,
    growth_interval: tl.tensor,
    backoff_after: tl.tensor,
    growth_factor: tl.tensor,
    backoff_factor: tl.tensor,
    DYNAMIC: tl.constexpr,
) -> None:
    scale, skipped, streak = tl.load(loss_scale), tl.load(was_skipped) != 0, tl.load(incurable_steps)
    tl.store(skipped_steps, tl.load(skipped_steps) + skipped.to(tl.int64))
    if DYNAMIC:
        streak += ((tl.load(bad_loss) != 0) | (scale <= 1)).to(tl.int64)
        good = tl.where(skipped, 0, tl.load(good_steps) + 1)
        bad = tl.where(skipped, tl.load(bad_steps) + 1, 0)
        grow, back_off = good >= growth_interval, bad >= backoff_after
        grown, lowered = scale * growth_factor, tl.maximum(scale * backoff_factor, _MIN_LOSS_SCALE)
        tl.store(
            loss_scale, tl.where(grow & (grown < float("inf")), grown, tl.where(back_off, lowered, scale))
        )
        tl.store(good_steps, tl.where(grow, 0, good))
        tl.store(bad_steps, tl.where(back_off, 0, bad))
    else:
        streak += 1
    tl.store(incurable_steps, tl.where(skipped, streak, 0))


def count_step(
    scale: Tensor, counters: list[Tensor], skipped: Tensor, bad_loss: Tensor, rule: LossScale, dynamic: bool
) -> None:
    """See `bookkeeping.count_step`."""
    rates = (rule.growth_interval, rule.backoff_after, float(rule.growth_factor), float(rule.backoff_factor))
    with launching_on(scale.device):
        scale_kernel[(1,)](scale, *counters, skipped, bad_loss, *rates, dynamic, num_warps=1)


@triton.jit
def buffers_kernel(
    pieces: tl.tensor, held: tl.tensor, skipped: tl.tensor, RESTORE: tl.constexpr, PIECE: tl.constexpr
) -> None:
    piece, offsets = pieces + tl.program_id(0) * 3, tl.arange(0, PIECE)
    buffer = tl.load(piece).to(tl.pointer_type(tl.uint8)) + offsets
    saved = tl.load(piece + 1).to(tl.pointer_type(tl.uint8)) + offsets
    inside, holds = offsets < tl.load(piece + 2), tl.load(held + tl.program_id(0)) != 0
    if RESTORE:
        inside &= holds & (tl.load(skipped) != 0)
        tl.store(buffer, tl.load(saved, mask=inside), mask=inside)
    else:
        inside &= holds == 0
        tl.store(saved, tl.load(buffer, mask=inside), mask=inside)
    tl.debug_barrier()  # Every thread has read the flag before it changes.
    tl.store(held + tl.program_id(0), not RESTORE)


def move_buffers(pieces: Tensor, held: Tensor, skipped: Tensor | None) -> None:
    """Save the pieces that are not `held` yet. With `skipped`, release them, and put them back if it is set.

    A row of `pieces` has the address in the buffer, that in its copy, and the count of bytes.
    """
    with launching_on(pieces.device):
        buffers_kernel[(pieces.shape[0],)](
            pieces, held, held if skipped is None else skipped, skipped is not None, PIECE
        )
