"""What the optimizers share: masters, unscaling, clipping, skipping and exact state."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from trainer import device as hardware
from trainer.kernels.bundle import COEFFICIENTS, Bundle, Rule
from trainer.kernels.update import backend_for
from trainer.optim import masters, rollback


@dataclass
class _Launch:
    """A bundle, with each tensor's parameter group and count of applied steps."""

    bundle: Bundle
    groups: Tensor
    steps: Tensor


class MultiPrecisionOptimizer(torch.optim.Optimizer):
    """Updates an fp32 master of each 16-bit parameter, and skips a step with non-finite gradients.

    `clip_norm` limits the norm of all gradients together, and `clip_tensor_norm` that of each one.
    After a step, `skipped` and `grad_norm` (unscaled, before clipping) are tensors on the device.
    """

    rule: ClassVar[Rule]
    moments: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        clip_norm: float | None,
        clip_tensor_norm: float | None,
    ) -> None:
        for name, limit in (("clip_norm", clip_norm), ("clip_tensor_norm", clip_tensor_norm)):
            if limit is not None and not limit > 0:
                raise ValueError(f"{name} must be above 0 or None, got {limit}.")
        self.clip_norm, self.clip_tensor_norm = clip_norm, clip_tensor_norm
        self._reset()
        super().__init__(params, defaults)

    def _reset(self) -> None:
        self.skipped = torch.tensor(False)
        self.grad_norm = torch.tensor(0.0)
        self._launches: list[_Launch] = []
        self._layout: list[tuple[Any, ...]] = []

    def _coefficients(self, group: dict[str, Any]) -> list[float]:
        """The group's part of a kernel's coefficient row, which starts after `factor`."""
        raise NotImplementedError

    def _correct_bias(self, coefficients: Tensor, steps: Tensor) -> None:
        """Fill in the coefficients that depend on the step count."""

    def _parameters(self) -> Iterator[Tensor]:
        return (param for group in self.param_groups for param in group["params"])

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        settings = {**self.defaults, **param_group}
        for name in self.defaults:
            values = settings[name] if name == "betas" else [settings[name]]
            limit = 1 if name in ("betas", "rho") else math.inf
            if not all(0 <= value < limit for value in values):
                raise ValueError(f"{name} must be at least 0 and below {limit}, got {settings[name]}.")
        super().add_param_group(param_group)
        self.adopt_masters()

    def adopt_masters(self) -> None:
        """Give each trainable low parameter a master, and follow changes made to it from outside."""
        with torch._C.DisableTorchFunction():
            for param in self._parameters():
                if param.dtype not in masters.LOW_DTYPES:
                    self.state.get(param, {}).pop("master", None)
                    continue
                trained = param.requires_grad or param.grad is not None
                if trained and not masters.is_linked(param, self.state[param].get("master")):
                    self._set_master(param, masters.fp32_value(param))

    def _set_master(self, param: Tensor, master: Tensor) -> None:
        self.state[param]["master"] = master
        masters.link(param, master)

    def step(  # type: ignore[override]
        self,
        closure: Callable[[], Any] | None = None,
        *,
        loss_scale: Tensor | None = None,
        skip: Tensor | None = None,
    ) -> Any:
        """Take a step with gradients that carry `loss_scale`, unless `skip` is set or they overflowed."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch._C.DisableTorchFunction(), torch.no_grad():
            self.adopt_masters()
            launches = self._gather()
            device = next(self._parameters(), self.skipped).device
            self.skipped = torch.zeros((), dtype=torch.bool, device=device) if skip is None else skip
            if launches:
                self._update(launches, loss_scale)
            rollback.end_step(self._parameters(), self.skipped)
        return loss

    def _update(self, launches: list[_Launch], loss_scale: Tensor | None) -> None:
        device = launches[0].bundle.device
        one = torch.ones((), dtype=torch.float32, device=device)
        inverse_scale = one if loss_scale is None else one / loss_scale.to(device, torch.float32)
        backends = [backend_for(launch.bundle, self.rule) for launch in launches]
        squares = [
            backend.squared_norms(launch.bundle, inverse_scale.to(launch.bundle.device)).to(device)
            for backend, launch in zip(backends, launches, strict=True)
        ]
        self.grad_norm = torch.cat(squares).sum().sqrt()
        clipping = clip_factors(torch.cat(squares), self.clip_norm, self.clip_tensor_norm)
        factors = (inverse_scale * clipping).split([len(part) for part in squares])
        self.skipped = self.skipped.to(device) | ~self.grad_norm.isfinite()

        rows = [[0.0, *map(float, self._coefficients(group))] for group in self.param_groups]
        padded = [row + [0.0] * (COEFFICIENTS - len(row)) for row in rows]
        by_group = torch.tensor(padded, dtype=torch.float32, device="cpu")
        for backend, launch, factor in zip(backends, launches, factors, strict=True):
            bundle = launch.bundle
            skipped = self.skipped.to(bundle.device)
            launch.steps += ~skipped
            coefficients = hardware.upload(by_group[launch.groups], bundle.device)
            coefficients[:, 0] = factor
            self._correct_bias(coefficients, launch.steps)
            backend.update(bundle, self.rule, coefficients, skipped)
            # The kernels write through raw addresses, which autograd does not see.
            torch.autograd.graph.increment_version(bundle.params)
            for param, master in zip(bundle.params, bundle.masters, strict=True):
                if master is not param:
                    masters.link(param, master)
            bundle.grads = []

    def _gather(self) -> list[_Launch]:
        """The launches for the parameters that have gradients. Their tables last while nothing moves."""
        active: list[tuple[int, Any]] = [
            (index, param)
            for index, group in enumerate(self.param_groups)
            for param in group["params"]
            if param.grad is not None and param.numel()
        ]
        if self._describe(active) != self._layout:
            by_kind = defaultdict(list)
            for index, param in active:
                by_kind[param.device, param.dtype, param.grad.dtype].append((index, param))
            self._launches = [self._plan(members) for members in by_kind.values()]
            self._layout = self._describe(active)
        for launch in self._launches:
            params: list[Any] = launch.bundle.params
            launch.bundle.grads = [_laid_out_like(p, p.grad, p.grad.dtype) for p in params]
        return self._launches

    def _describe(self, active: list[tuple[int, Any]]) -> list[tuple[Any, ...]]:
        return [
            (index, p.data_ptr(), p.dtype, p.stride(), p.grad.dtype, *map(id, self.state[p].values()))
            for index, p in active
        ]

    def _plan(self, members: list[tuple[int, Tensor]]) -> _Launch:
        params = [param for _, param in members]
        for param in params:
            self._prepare_state(param)
        states = [self.state[param] for param in params]
        # Each count becomes a view of one tensor, so that a single op advances them all.
        steps = torch.stack([state["step"] for state in states])
        for state, step in zip(states, steps, strict=True):
            state["step"] = step
        first, second = ([state[name] for state in states if name] for name in (*self.moments, "")[:2])
        wide = [state.get("master", param) for state, param in zip(states, params, strict=True)]
        groups = torch.tensor([index for index, _ in members], device="cpu")
        return _Launch(Bundle(params, wide, first, second), groups, steps)

    def _prepare_state(self, param: Tensor) -> None:
        """Create missing state, and bring all of it to the parameter's device and memory layout."""
        if param.dtype not in (torch.float32, *masters.LOW_DTYPES):
            raise TypeError(f"Parameters must be float32, float16 or bfloat16, got {param.dtype}.")
        if not _same_layout(param, torch.empty_like(param, device="meta")):
            raise ValueError("A parameter has gaps or overlaps in memory. Make it from a contiguous tensor.")
        state = self.state[param]
        if "step" not in state:
            state["step"] = torch.tensor(0)
            if "master" in state:
                # Initialising through `.data` leaves the version as it was.
                state["master"] = masters.fp32_value(param)
        state["step"] = state["step"].to(param.device)
        for name in self.moments:
            if name not in state:
                state[name] = torch.zeros_like(param, dtype=torch.float32)
            state[name] = _laid_out_like(param, state[name], torch.float32)
        if "master" in state:
            self._set_master(param, _laid_out_like(param, state["master"], torch.float32))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load state bit for bit. torch's own method would round it to each parameter's dtype."""
        saved_ids = [index for group in state_dict["param_groups"] for index in group["params"]]
        saved = {
            param: state_dict["state"][index]
            for index, param in zip(saved_ids, self._parameters(), strict=False)
            if index in state_dict["state"]
        }
        for param, state in saved.items():
            for name, value in state.items():
                if name not in ("step", "master", *self.moments):
                    raise ValueError(f"The state holds {name!r}, so it is not from {type(self).__name__}.")
                if name != "step" and value.shape != param.shape:
                    raise ValueError(
                        f"Saved {name} has shape {tuple(value.shape)}, not {tuple(param.shape)}."
                    )
        super().load_state_dict({**state_dict, "state": {}})
        for param, state in saved.items():
            self.state[param] = {
                name: torch.as_tensor(value).to(
                    param.device, torch.int64 if name == "step" else torch.float32, copy=True
                )
                for name, value in state.items()
            }
            if "master" in state:
                self._set_master(param, self.state[param]["master"])
        self.adopt_masters()

    def __getstate__(self) -> dict[str, Any]:
        limits = {"clip_norm": self.clip_norm, "clip_tensor_norm": self.clip_tensor_norm}
        return {**super().__getstate__(), **limits}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._reset()
        for param, entries in list(self.state.items()):
            if "master" in entries:
                self._set_master(param, entries["master"])


def clip_factors(squares: Tensor, clip_norm: float | None, clip_tensor_norm: float | None) -> Tensor:
    """What each gradient is to be multiplied by, given all of their squared norms."""
    factors = torch.ones_like(squares)
    if clip_tensor_norm is not None:
        factors = (clip_tensor_norm / squares.sqrt()).clamp(max=1)
    if clip_norm is not None:
        factors = factors * (clip_norm / (squares * factors.square()).sum().sqrt()).clamp(max=1)
    return factors


def _same_layout(a: Tensor, b: Tensor) -> bool:
    if a.stride() == b.stride():
        return True
    return all(x == y or size == 1 for size, x, y in zip(a.shape, a.stride(), b.stride(), strict=True))


def _laid_out_like(param: Tensor, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.is_sparse:
        tensor = tensor.to_dense()
    kind = (tensor.shape, tensor.device, tensor.dtype)
    if kind == (param.shape, param.device, dtype) and _same_layout(tensor, param):
        return tensor
    return torch.empty_like(param, dtype=dtype).copy_(tensor)
