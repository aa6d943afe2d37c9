"""An exponential moving average of a model's weights."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from trainer.optim import masters


class EMA:
    """Averages the fp32 masters and the float buffers in fp32, whatever dtype the model is stored in.

    With `warmup`, update n uses a decay of at most (1 + n) / (10 + n), so that a short run's average
    is not mostly its initial weights.
    """

    def __init__(self, model: nn.Module, decay: float, warmup: bool = False) -> None:
        if not 0 <= decay < 1:
            raise ValueError(f"decay must be at least 0 and below 1, got {decay}.")
        self.model, self.decay, self.warmup = model, decay, warmup
        self.weights = {name: value.clone() for name, value in masters.fp32_state_dict(model).items()}
        self.updates = torch.zeros((), dtype=torch.int64, device=next(iter(self.weights.values())).device)
        # Counters cannot be averaged, nor can an attention mask that holds -inf.
        self._averaged = {
            name
            for name, value in self.weights.items()
            if value.is_floating_point() and value.isfinite().all()
        }

    def update(self, skipped: Tensor | None = None) -> None:
        """Call after each optimizer step. A `skipped` step changes nothing, and is not waited for."""
        with torch._C.DisableTorchFunction(), torch.no_grad():
            applied = torch.ones_like(self.updates) if skipped is None else ~skipped.to(self.updates.device)
            rate = self.updates.new_full((), 1 - self.decay, dtype=torch.float32)
            if self.warmup:
                rate = rate.maximum(9 / (10 + self.updates))
            self.updates += applied
            averages, values = [], []
            for name, value in self.model.state_dict(keep_vars=True).items():
                if isinstance(value, nn.Parameter) and not value.requires_grad:
                    continue
                if name in self._averaged:
                    averages.append(self.weights[name])
                    values.append(masters.linked_value(value))
                elif isinstance(value, Tensor):
                    self.weights[name].copy_(value)
            differences = torch._foreach_sub(values, averages)
            torch._foreach_mul_(differences, rate * applied)
            torch._foreach_add_(averages, differences)

    def state_dict(self) -> dict[str, Tensor]:
        return {"updates": self.updates, **{f"weights/{name}": value for name, value in self.weights.items()}}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, value in self.state_dict().items():
            value.copy_(state[name])
