"""Chooses the implementation of the optimizers' passes for a bundle."""

import importlib
from types import ModuleType

import torch
from torch import Tensor

from trainer.kernels import first_use
from trainer.kernels.optimizers import update_portable
from trainer.kernels.optimizers.bundle import CHUNK, Bundle, Rule, Settings


def backend_for(bundle: Bundle, rule: Rule) -> ModuleType:
    """A module with `squared_norms`, `decide` and `update`, as `update_portable` defines them."""
    device = bundle.device
    name = first_use.backend_for(device)
    if name == "portable":
        return update_portable
    module = f"trainer.kernels.optimizers.update_{name}"
    dtypes = (bundle.params[0].dtype, bundle.grads[0].dtype, bundle.norm_dtype)
    kind = (rule, device, *dtypes, bool(bundle.averages))

    def both() -> tuple[list[Tensor], list[Tensor]]:
        return _rehearse(importlib.import_module(module), *kind), _rehearse(update_portable, *kind)

    trusted = first_use.is_trusted((module, *kind), rule.name.lower(), device, both)
    return importlib.import_module(module) if trusted else update_portable


def _rehearse(
    backend: ModuleType,
    rule: Rule,
    device: torch.device,
    param_dtype: torch.dtype,
    grad_dtype: torch.dtype,
    norm_dtype: torch.dtype,
    averaged: bool,
) -> list[Tensor]:
    """Every tensor after one applied and one skipped step, on whole, partial and misaligned chunks."""
    generator = torch.Generator().manual_seed(0)

    def column(dtype: torch.dtype = torch.float32) -> list[Tensor]:
        values = [torch.rand(size, generator=generator, device="cpu") for size in (CHUNK + 37, 1100)]
        aligned, shifted = (tensor.to(device, dtype) for tensor in values)
        return [aligned, shifted[1:]]

    masters = column()
    params = masters if param_dtype is torch.float32 else column(param_dtype)
    second, averages = [] if rule is Rule.MOMENTUM else column(), column() if averaged else []
    bundle = Bundle(params, masters, column(), second, column(grad_dtype), averages, norm_dtype)
    values = [[0.5, 0.1, 0.2, 0.3, 0.4, 0.6, 0.7, 0.8], [0.8, 0.2, 0.1, 0.6, 0.1, 0.3, 0.5, 0.4]]
    if rule is Rule.MOMENTUM:
        values[1][4] = 0.0  # The second group does without Nesterov's step.
    by_group = torch.tensor(values, dtype=torch.float32, device=device)
    groups, steps = torch.tensor([1, 0], device=device), torch.tensor([0, 3], device=device)
    settings = Settings(rule, by_group, groups, clip_norm=18.0, clip_tensor_norm=20.0)
    rows, half = torch.empty_like(by_group), by_group[0, 0]
    outcomes = [backend.squared_norms(bundle, half).float()]
    for skip in (False, True):
        skipped, norm = backend.decide(
            rows, steps, outcomes[0], half, torch.tensor(skip, device=device), settings
        )
        backend.update(bundle, rule, rows, skipped, half)
        outcomes += [skipped.float(), norm]
    return [*outcomes, steps.float(), *params, *masters, *bundle.first, *second, *averages]
