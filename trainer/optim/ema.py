"""An exponential moving average of a model's weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainer.compat.torch_private import (
    buffer_table,
    foreach_add_,
    foreach_copy_,
    foreach_mul_,
    foreach_sub,
    parameter_table,
    unseen_by_modes,
)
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
        tables = [
            table for part in self.model.modules() for table in (parameter_table(part), buffer_table(part))
        ]
        slots = {id(value): (table, key) for table in tables for key, value in table.items()}
        state = self.model.state_dict(keep_vars=True)
        self._slots: dict[str, Any] = {
            name: slots.get(id(state[name]), _stray(name, state[name])) for name in self.weights
        }
        self._has_strays = any(table is None for table, _ in self._slots.values())
        self._parameter_names = {name for name in self.weights if isinstance(state[name], nn.Parameter)}
        self._by_parameter = {state[name]: name for name in self.weights if name in self._averaged}
        self._groups: list[_Group] = []
        self._done: frozenset[int] = frozenset()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update({**state, "_optimizer": None, "_slots": {}})

    def average_of(self, param: Tensor) -> Tensor | None:
        """The parameter's average, or None unless the two share a device and a memory layout."""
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
        """Call after each optimizer step. A `skipped` step changes nothing. This never waits for a GPU."""
        with unseen_by_modes(), torch.no_grad():
            applied = 1 if skipped is None else ~skipped.to(self.updates.device)
            rate = self.rate.mul_(applied)
            self.updates += applied
            if not self._slots:
                self._locate()
            done = self._optimizer.averaged if self._optimizer else frozenset()
            if not self._groups or (done is not self._done and done != self._done):
                self._groups, self._done = self._group(done), done
            # A hook may put tensors into the state that no module keeps.
            state = self.model.state_dict(keep_vars=True) if self._has_strays else {}
            for group in self._groups:
                group.update([table[key] if table else state[key] for table, key in group.slots], rate)

    def _group(self, done: frozenset[int]) -> list["_Group"]:
        """Group the tensors that the optimizer does not average: mostly small norm statistics."""
        moved = {name for value, name in self._by_parameter.items() if id(value) in done}
        kinds: dict[tuple[Any, ...], list[str]] = {}
        for name, average in self.weights.items():
            if name not in moved:
                kind = (name in self._averaged, name in self._parameter_names, average.device, average.dtype)
                kinds.setdefault(kind, []).append(name)
        return [
            _Group([self.weights[name] for name in names], [self._slots[name] for name in names], *kind[:2])
            for kind, names in kinds.items()
        ]

    def state_dict(self) -> dict[str, Tensor]:
        return {"updates": self.updates, **{f"weights/{name}": value for name, value in self.weights.items()}}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, value in self.state_dict().items():
            value.copy_(state[name])


def _stray(name: str, value: Tensor) -> tuple[dict[str, Tensor] | None, str]:
    """Where to find a tensor that no module keeps. None means in `state_dict`, anew at each update."""
    # A parameter, such as a shard, stays the same object, so it can be kept.
    return {name: value} if isinstance(value, nn.Parameter) else None, name


class _Group:
    """Tensors that are updated alike. Buffers' averages move into one block, so that three ops serve them."""

    def __init__(self, averages: list[Tensor], slots: list[Any], averaged: bool, parameters: bool) -> None:
        self.averages, self.slots, self.averaged, self.parameters = averages, slots, averaged, parameters
        if averaged and not parameters:
            self.block = torch.cat([average.reshape(-1) for average in averages])
            self.scratch, sizes = torch.empty_like(self.block), [average.numel() for average in averages]
            for average, part in zip(averages, self.block.split(sizes), strict=True):
                average.data = part.view(average.shape)
            self.views = [
                part.view_as(each) for each, part in zip(averages, self.scratch.split(sizes), strict=True)
            ]

    def update(self, values: list[Tensor], rate: Tensor) -> None:
        averages, rate = self.averages, rate.to(self.averages[0].device)
        if self.parameters:
            averages = [
                average for average, value in zip(averages, values, strict=True) if value.requires_grad
            ]
            values = [masters.linked_value(value) for value in values if value.requires_grad]
        if not values:
            return
        if not self.averaged:
            foreach_copy_(averages, values)
        elif self.parameters:
            differences = foreach_sub(values, averages)
            foreach_mul_(differences, rate)
            foreach_add_(averages, differences)
        else:
            foreach_copy_(self.views, values)
            self.block += self.scratch.sub_(self.block).mul_(rate)
