"""An exponential moving average of a model's weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainer.optim import masters
from trainer.optim.base import MultiPrecisionOptimizer


class EMA:
    """Averages the fp32 masters and the float buffers in fp32, whatever dtype the model is stored in.

    With `warmup`, update n uses a decay of at most (1 + n) / (10 + n), so that a short run's average
    is not mostly its initial weights. An `optimizer` averages its parameters as part of each step, and
    `update` must then follow every step.
    """

    def __init__(
        self,
        model: nn.Module,
        decay: float,
        warmup: bool = False,
        optimizer: MultiPrecisionOptimizer | None = None,
    ) -> None:
        if not 0 <= decay < 1:
            raise ValueError(f"decay must be at least 0 and below 1, got {decay}.")
        self.model, self.decay, self.warmup, self._optimizer = model, decay, warmup, optimizer
        self.weights = {name: value.clone() for name, value in masters.fp32_state_dict(model).items()}
        device = next(iter(self.weights.values())).device
        self.updates = torch.zeros((), dtype=torch.int64, device=device)
        # Counters cannot be averaged, nor can an attention mask that holds -inf.
        self._averaged = {
            name
            for name, value in self.weights.items()
            if value.is_floating_point() and value.isfinite().all()
        }
        self._locate()
        if optimizer is not None:
            optimizer.update_average(self)

    def _locate(self) -> None:
        """Note where each tensor is kept, since `state_dict` takes longer than all the rest of an update."""
        tables = [table for part in self.model.modules() for table in (part._parameters, part._buffers)]
        slots = {id(value): (table, key) for table in tables for key, value in table.items()}
        state = self.model.state_dict(keep_vars=True)
        self._slots: dict[str, Any] = {name: slots.get(id(state[name])) for name in self.weights}
        self._by_parameter = {state[name]: name for name in self.weights if name in self._averaged}
        self._rest: _Rest | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update({**state, "_optimizer": None, "_slots": {}})

    def average_of(self, param: Tensor) -> Tensor | None:
        """Its average, if a kernel can walk that beside the parameter."""
        if (name := self._by_parameter.get(param)) is None or not param.requires_grad:
            return None
        average = self.weights[name]
        return average if (average.device, average.stride()) == (param.device, param.stride()) else None

    @property
    def rate(self) -> Tensor:
        """The share of the weights in the next average."""
        if self.warmup:
            return (self.updates + 10).reciprocal().mul_(9).clamp_(min=1 - self.decay)
        return self.updates.new_full((), 1 - self.decay, dtype=torch.float32)

    def update(self, skipped: Tensor | None = None) -> None:
        """Call after each optimizer step. A `skipped` step changes nothing, and is not waited for."""
        with torch._C.DisableTorchFunction(), torch.no_grad():
            applied = 1 if skipped is None else ~skipped.to(self.updates.device)
            rate = self.rate.mul_(applied)
            self.updates += applied
            values = self._values()
            if self._rest is None or self._rest.names != list(values):
                self._rest = _Rest({name: self.weights[name] for name in values}, self._averaged)
            self._rest.update(values, rate)

    def _values(self) -> dict[str, Tensor]:
        """The model's tensors that the optimizer has not averaged, and that can change."""
        if not self._slots:
            self._locate()
        # A hook may put tensors into the state that no module keeps.
        state = self.model.state_dict(keep_vars=True) if None in self._slots.values() else {}
        done, values = self._optimizer.averaged if self._optimizer else (), {}
        for name, slot in self._slots.items():
            value = slot[0][slot[1]] if slot else state[name]
            if id(value) in done and self._by_parameter[value] == name:
                continue
            if type(value) is Tensor or not isinstance(value, nn.Parameter):
                values[name] = value
            elif value.requires_grad:
                values[name] = masters.linked_value(value)
        return values

    def state_dict(self) -> dict[str, Tensor]:
        return {"updates": self.updates, **{f"weights/{name}": value for name, value in self.weights.items()}}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, value in self.state_dict().items():
            value.copy_(state[name])


class _Rest:
    """Updates what no optimizer does: mostly norm statistics, which are many and small."""

    def __init__(self, weights: dict[str, Tensor], averaged: set[str]) -> None:
        self.names = list(weights)
        self._copied = {name: value for name, value in weights.items() if name not in averaged}
        self._by_device: dict[torch.device, dict[str, Tensor]] = {}
        for name in filter(averaged.__contains__, weights):
            self._by_device.setdefault(weights[name].device, {})[name] = weights[name]

    def update(self, values: dict[str, Tensor], rate: Tensor) -> None:
        if self._copied:
            torch._foreach_copy_(list(self._copied.values()), [values[name] for name in self._copied])
        for device, weights in self._by_device.items():
            averages = list(weights.values())
            differences = torch._foreach_sub([values[name] for name in weights], averages)
            torch._foreach_mul_(differences, rate.to(device))
            torch._foreach_add_(averages, differences)
