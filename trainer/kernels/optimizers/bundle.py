"""The tensors of one multi-tensor launch, and the tables that let a kernel find them."""

import contextlib
import enum
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer.runtime import device as hardware

CHUNK = 8192  # elements that one program, or one turn of a CPU thread, handles
PIECE = 2048  # bytes of a model's buffer that one program saves or restores


class Rule(enum.IntEnum):
    """An update rule. Each reads a row of `COEFFICIENTS` numbers per tensor, laid out as shown.

    `factor` unscales and clips the gradient. The corrections are Adam's 1 - beta ** step.
    """

    ADAMW = 0  # factor, lr, decay, eps, 1 - beta1, 1 - beta2, correction1, correction2
    MOMENTUM = 1  # factor, lr, decay, momentum, nesterov
    RMSPROP = 2  # factor, lr, decay, eps, momentum, 1 - rho


COEFFICIENTS = 8


class Settings(NamedTuple):
    """A step's hyperparameters. `by_group` has a row for each group, and `groups` each tensor's group."""

    rule: Rule
    by_group: Tensor
    groups: Tensor
    clip_norm: float | None
    clip_tensor_norm: float | None


@dataclass
class Bundle:
    """Dense tensors on one device, with one parameter dtype and one gradient dtype.

    The tensors at one position have the same strides, so a kernel walks them as flat memory.
    An fp32 parameter is its own master. A rule with one moment has no `second`. `averages` are an
    EMA's. In float64, `norm_dtype` makes a norm the same however its gradient is split between ranks.
    """

    params: list[Tensor]
    masters: list[Tensor]
    first: list[Tensor]
    second: list[Tensor]
    grads: list[Tensor] = field(default_factory=list)
    averages: list[Tensor] = field(default_factory=list)
    norm_dtype: torch.dtype = torch.float32
    workspace: Any = None  # scratch memory that the backend reuses from step to step
    _grad_addresses: list[int] = field(default_factory=list)
    _grad_table: Tensor | None = None
    _reserved_table: Tensor | None = None

    @property
    def device(self) -> torch.device:
        return self.params[0].device

    @functools.cached_property
    def state_table(self) -> Tensor:
        """A row per tensor: the addresses of its parameter, master, two moments and average."""
        columns = (self.params, self.masters, self.first, self.second, self.averages)
        rows = zip(*(column or self.first for column in columns), strict=True)
        return self._upload([[tensor.data_ptr() for tensor in row] for row in rows])

    @property
    def grad_table(self) -> Tensor:
        """The gradients' addresses. The allocator usually hands out the same ones at every step."""
        addresses = [grad.data_ptr() for grad in self.grads]
        if self._reserved_table is not None:
            self._grad_addresses, self._grad_table = addresses, self._reserved_table
        if self._grad_table is None or addresses != self._grad_addresses:
            self._grad_addresses, self._grad_table = addresses, self._upload(addresses)
        return self._grad_table

    @contextlib.contextmanager
    def reserving_grad_table(self) -> Iterator[Tensor]:
        """Encloses the capture of a CUDA graph, and yields the `grad_table` that the graph will read.

        The table is made before the capture, since the graph's own memory is overwritten in each replay. It
        is filled afterwards, since a capture cannot copy from a passing tensor on the host.
        """
        table = self._reserved_table = self._upload([0] * len(self.params))
        try:
            yield table
            if self._grad_table is table:
                table.copy_(self._upload(self._grad_addresses))
        finally:
            self._reserved_table = self._grad_table = None

    @functools.cached_property
    def chunk_table(self) -> Tensor:
        """A row per chunk: its tensor, its first element and its length."""
        sizes = [param.numel() for param in self.params]
        return self._upload(
            [
                [index, start, min(CHUNK, size - start)]
                for index, size in enumerate(sizes)
                for start in range(0, size, CHUNK)
            ]
        ).view(-1, 3)

    @functools.cached_property
    def chunk_bounds(self) -> Tensor:
        """Each tensor's first chunk, and then the count of chunks."""
        counts = (-(-param.numel() // CHUNK) for param in self.params)
        return self._upload(list(itertools.accumulate(counts, initial=0)))

    def sum_by_tensor(self, per_chunk: Tensor) -> Tensor:
        totals = per_chunk.new_zeros(len(self.params), dtype=torch.float64)
        return totals.index_add_(0, self.chunk_table[:, 0], per_chunk.double()).to(self.norm_dtype)

    def _upload(self, values: list[int] | list[list[int]]) -> Tensor:
        return hardware.upload(torch.tensor(values, dtype=torch.int64, device="cpu"), self.device)
