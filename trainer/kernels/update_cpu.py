"""Calls `update_cpu.c`."""

import ctypes

import torch
from torch import Tensor

from trainer.kernels.bundle import Bundle, Rule
from trainer.kernels.native import DTYPE_CODES, library


def _call(name: str, bundle: Bundle, *rest: Tensor | int) -> None:
    chunks = bundle.chunk_table
    grad_dtype = DTYPE_CODES[bundle.grads[0].dtype]
    arguments = (chunks, ctypes.c_int64(len(chunks)), bundle.grad_table, grad_dtype, *rest)
    raw = [ctypes.c_void_p(arg.data_ptr()) if isinstance(arg, Tensor) else arg for arg in arguments]
    getattr(library("update_cpu"), name)(*raw, min(torch.get_num_threads(), len(chunks)))


def squared_norms(bundle: Bundle, inverse_scale: Tensor) -> Tensor:
    partial_sums = inverse_scale.new_empty(len(bundle.chunk_table))
    _call("squared_norms", bundle, inverse_scale, partial_sums)
    return bundle.sum_by_tensor(partial_sums)


def update(bundle: Bundle, rule: Rule, coefficients: Tensor, skip: Tensor) -> None:
    param_dtype = DTYPE_CODES[bundle.params[0].dtype]
    _call("update", bundle, bundle.state_table, param_dtype, int(rule), coefficients, skip)
