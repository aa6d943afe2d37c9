"""Chooses the implementation of the optimizers' two passes for a bundle."""

import importlib
from types import ModuleType

import torch
from torch import Tensor

from trainer.kernels import first_use, update_portable
from trainer.kernels.bundle import CHUNK, Bundle, Rule


def backend_for(bundle: Bundle, rule: Rule) -> ModuleType:
    """A module with `squared_norms` and `update`, as `update_portable` defines them."""
    device, dtypes = bundle.device, (bundle.params[0].dtype, bundle.grads[0].dtype)
    name = first_use.backend_for(device)
    if name == "portable":
        return update_portable
    module = f"trainer.kernels.update_{name}"
    key = (module, rule, device, *dtypes)
    if key not in first_use.verdicts:
        try:
            # A wrong update cannot be taken back, so the check runs on made-up tensors.
            actual = _rehearse(importlib.import_module(module), rule, device, *dtypes)
            first_use.require_agreement(actual, _rehearse(update_portable, rule, device, *dtypes))
            first_use.verdicts[key] = True
        except Exception as error:
            first_use.reject(key, rule.name.lower(), device, error)
    return importlib.import_module(module) if first_use.verdicts[key] else update_portable


def _rehearse(
    backend: ModuleType, rule: Rule, device: torch.device, param_dtype: torch.dtype, grad_dtype: torch.dtype
) -> list[Tensor]:
    """All that an applied and a skipped step leave, on whole, partial and misaligned chunks."""
    generator = torch.Generator().manual_seed(0)

    def column(dtype: torch.dtype) -> list[Tensor]:
        values = [torch.rand(size, generator=generator, device="cpu") for size in (CHUNK + 37, 1100)]
        aligned, shifted = (tensor.to(device, dtype) for tensor in values)
        return [aligned, shifted[1:]]

    masters = column(torch.float32)
    params = masters if param_dtype is torch.float32 else column(param_dtype)
    second = [] if rule is Rule.MOMENTUM else column(torch.float32)
    bundle = Bundle(params, masters, column(torch.float32), second, column(grad_dtype))
    rows = [[0.5, 0.1, 0.2, 0.3, 0.4, 0.6, 0.7, 0.8], [0.8, 0.2, 0.1, 0.6, 0.0, 0.3, 0.5, 0.4]]
    coefficients = torch.tensor(rows, dtype=torch.float32, device=device)
    norms = backend.squared_norms(bundle, coefficients[0, 0])
    for skip in (False, True):
        backend.update(bundle, rule, coefficients, torch.tensor(skip, device=device))
    return [norms, *params, *masters, *bundle.first, *second]
