"""Calls `update_cpu.c`."""

import torch
from torch import Tensor

from trainer.kernels.building import DTYPE_CODES
from trainer.kernels.native import call
from trainer.kernels.optimizers.bundle import Bundle, Rule
from trainer.kernels.optimizers.update_portable import decide as decide


def _call(name: str, bundle: Bundle, *rest: Tensor | int | None) -> None:
    chunks = bundle.chunk_table
    grads = (chunks, len(chunks), bundle.grad_table, DTYPE_CODES[bundle.grads[0].dtype])
    call("optimizers/update_cpu", name, *grads, *rest)


def squared_norms(bundle: Bundle, inverse_scale: Tensor) -> Tensor:
    partial_sums = inverse_scale.new_empty(len(bundle.chunk_table), dtype=torch.float64)
    _call("squared_norms", bundle, inverse_scale, partial_sums, bundle.norm_dtype is torch.float64)
    return bundle.sum_by_tensor(partial_sums)


def update(
    bundle: Bundle, rule: Rule, coefficients: Tensor, skip: Tensor, average_rate: Tensor | None = None
) -> None:
    param_dtype, rate = DTYPE_CODES[bundle.params[0].dtype], average_rate if bundle.averages else None
    _call("update", bundle, bundle.state_table, param_dtype, int(rule), coefficients, skip, rate)
