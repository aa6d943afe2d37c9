"""Loss scaling and step skipping, with all of its state on the device."""

import functools
from typing import Any

import torch
from torch import Tensor

from trainer.amp.policy import Policy
from trainer.compat.torch_private import unseen_by_modes
from trainer.config.amp import MIN_LOSS_SCALE
from trainer.kernels.optimizers.bookkeeping import COUNTERS, count_step
from trainer.optim import MasterWeights, with_masters


class PersistentOverflowError(FloatingPointError):
    """Steps keep overflowing, and a lower loss scale cannot cure it."""


class LossScaler:
    """`scale(loss).backward()`, `step(optimizer)` and `update()`, as with torch's `GradScaler`.

    The scaler takes 16-bit gradients, and skips a step with a non-finite loss or gradient even when it does
    not scale. It steps any torch optimizer, on fp32 masters where the parameters have 16 bits. With AdamW,
    Momentum or RMSProp from `ampclas.optim`, those three calls never wait for the device.
    """

    def __init__(self, policy: Policy) -> None:
        self.settings = policy.loss_scale
        self.enabled = policy.scales_loss
        self.dynamic = self.enabled and self.settings.dynamic
        self._scale = torch.tensor(self.settings.init if self.enabled else 1.0, dtype=torch.float32)
        self._counters = {name: torch.tensor(0) for name in COUNTERS}
        self.skipped = torch.tensor(False)  # whether the last step was skipped; a tensor on the device
        self._begin_step()

    def _begin_step(self) -> None:
        self._bad_loss: Tensor | None = None
        self._outcomes: dict[int, Tensor] = {}
        self._unscaled: set[int] = set()

    @property
    def loss_scale(self) -> Tensor:
        return self._scale.clone()

    def scale(self, loss: Tensor) -> Tensor:
        self.note_loss(loss)
        with unseen_by_modes():
            return loss.float() * self._scale if self.enabled else loss

    def note_loss(self, loss: Tensor, total: bool = False) -> None:
        """Skip this step if the loss is not finite. The `total` of all ranks replaces earlier losses."""
        with unseen_by_modes():
            if self._scale.device != loss.device:
                self._scale = self._scale.to(loss.device)
                self._counters = {name: count.to(loss.device) for name, count in self._counters.items()}
            with torch.no_grad():
                bad = (loss * 0).isnan()  # `isfinite` would launch four ops.
            self._bad_loss = _either(None if total else self._bad_loss, bad.any() if bad.dim() else bad)

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        """Leave true fp32 gradients in `.grad`, for code that reads or clips them before `step`."""
        if id(optimizer) in self._unscaled or id(optimizer) in self._outcomes:
            raise RuntimeError("unscale_() comes before step(), once per optimizer and update().")
        self._unscaled.add(id(optimizer))
        with unseen_by_modes(), torch.no_grad():
            for param in _with_gradients(optimizer):
                if param.grad.dtype.itemsize < 4:
                    # Unscaled, a 16-bit gradient would underflow.
                    wide, param.grad = param.grad.float(), None
                    param.grad_dtype = None
                    param.grad = wide
                param.grad.div_(self._scale.to(param.device))

    def step(self, optimizer: torch.optim.Optimizer | MasterWeights, skip: Tensor | None = None) -> None:
        """Unscale and step. `skip` is a further reason not to, such as an overflow on another rank."""
        with unseen_by_modes():
            skip = _either(self._bad_loss, skip)
        if id(optimizer) in self._outcomes:
            raise RuntimeError("step() was already called for this optimizer. Call update() first.")
        loss_scale = self._scale if self.enabled and id(optimizer) not in self._unscaled else None
        stepper = with_masters(optimizer)
        stepper.step(loss_scale=loss_scale, skip=skip)
        self._outcomes[id(optimizer)] = stepper.skipped

    def update(self) -> None:
        """End the step: count it, and grow or back off the scale."""
        if not self._outcomes:
            raise RuntimeError("update() comes after step().")
        with unseen_by_modes():
            skipped = functools.reduce(_either, self._outcomes.values()).to(self._scale.device)
            bad_loss = torch.zeros_like(skipped) if self._bad_loss is None else self._bad_loss
            counters = [self._counters[name] for name in COUNTERS]
            count_step(self._scale, counters, skipped, bad_loss, self.settings, self.dynamic)
            self.skipped = skipped
            self._begin_step()

    # The methods below wait for the device, so call them at log lines rather than at every step.

    def get_scale(self) -> float:
        return float(self._scale)

    @property
    def skipped_steps(self) -> int:
        return int(self._counters["skipped_steps"])

    def check(self, patience: int | None = None) -> None:
        """Raise if the last `patience` steps overflowed in a way that a lower scale cannot cure."""
        streak = int(self._counters["incurable_steps"])
        if streak >= (patience or self.settings.patience):
            if self.enabled and not self.dynamic:
                cause = f"with amp.loss_scale.init fixed at {self.get_scale():g}"
            else:
                cause = "and a lower loss scale cannot cure it"
            raise PersistentOverflowError(
                f"Persistent overflow: the loss or the gradients were non-finite in the last {streak} "
                f"steps, {cause}."
            )
        if self.get_scale() <= MIN_LOSS_SCALE:
            raise PersistentOverflowError(
                f"Persistent overflow: {self.skipped_steps} steps with a non-finite loss or gradients drove "
                f"the loss scale down to {self.get_scale():.1e}, where gradients vanish."
            )

    def state_dict(self) -> dict[str, Any]:
        counters = {name: int(count) for name, count in self._counters.items()}
        return {"scale": self.get_scale(), "dynamic": self.dynamic, **counters}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from `state`. Its scale is taken only if both scalers are dynamic."""
        if self.dynamic and state["dynamic"]:
            self._scale.fill_(state["scale"])  # in place, since a CUDA graph may hold its address
        for name, counter in self._counters.items():
            counter.fill_(state[name])


def _either(first: Tensor | None, second: Any) -> Any:
    if first is None or second is None:
        return second if first is None else first
    return first.to(second.device) | second


def _with_gradients(optimizer: torch.optim.Optimizer) -> list[Any]:
    return [param for group in optimizer.param_groups for param in group["params"] if param.grad is not None]
