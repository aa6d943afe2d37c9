"""What the optimizers share: masters, unscaling, clipping, skipping and exact state."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from trainer.compat.torch_private import unseen_by_modes, version_of
from trainer.kernels.optimizers.bundle import COEFFICIENTS, Bundle, Rule, Settings
from trainer.kernels.optimizers.update import backend_for
from trainer.optim import masters, rollback
from trainer.runtime import device as hardware


class MovingAverage(Protocol):
    """What an optimizer needs from an `EMA` in order to update the averages during its own step."""

    @property
    def rate(self) -> Tensor: ...

    def average_of(self, param: Tensor) -> Tensor | None: ...


@dataclass
class _Plan:
    """The bundles of the parameters that have gradients. Its tensors follow the bundles' order."""

    launches: list[tuple[ModuleType, Bundle, Tensor]]  # each with its backend and its part of `rows`
    places: list[list[int]]  # for each bundle, the indices of its parameters among all parameters
    relaid: list[int]  # the indices of gradients that must be copied into their parameter's layout
    rows: Tensor  # each parameter's coefficients, as `Rule` lays them out
    groups: Tensor  # the index of each parameter's group
    steps: Tensor  # how many updates each parameter has had
    counted: Tensor  # 0 for a gradient whose norm another rank counts
    one: Tensor  # 1.0 and False, kept on the device so that no step has to upload them
    false: Tensor
    averaged: frozenset[int]  # the ids of the parameters whose moving average the kernels update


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
        self.averaged: frozenset[int] = frozenset()  # `_Plan.averaged` of the last step
        self._ema: MovingAverage | None = None
        self._exact_norms = False
        self._add_up: Callable[[Tensor], object] | None = None
        self._uncounted: set[int] = set()
        self._plan: _Plan | None = None
        self._layout: list[Any] = []
        self._versions: list[int] = []  # the parameters' version counters after the last step
        self._captured_settings: Tensor | None = None

    def _coefficients(self, group: dict[str, Any]) -> list[float]:
        """The group's part of a kernel's coefficient row, which starts after `factor`."""
        raise NotImplementedError

    def update_average(self, ema: MovingAverage) -> None:
        """Make each step update the EMA's averages too, which saves a second pass over the weights."""
        self._ema, self._layout = ema, []

    def share_norms(
        self, add_up: Callable[[Tensor], object] | None = None, uncounted: Iterable[Tensor] = ()
    ) -> None:
        """Make this one of several ranks' optimizers, which clip alike however the gradients are split.

        For shards, `add_up` sums the squared norms over the ranks in place, without those of `uncounted`.
        """
        self._exact_norms = bool(self.clip_norm or self.clip_tensor_norm)
        self._add_up, self._uncounted, self._layout = add_up, set(map(id, uncounted)), []

    def _parameters(self) -> list[Any]:
        return [param for group in self.param_groups for param in group["params"]]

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
        """Give each trainable 16-bit parameter a master, and renew that of one that was overwritten."""
        with unseen_by_modes():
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
        with unseen_by_modes(), torch.no_grad():
            params, self.averaged = self._parameters(), frozenset()
            if plan := self._gather(params):
                self._update(plan, loss_scale, plan.false if skip is None else skip.to(plan.rows.device))
                self._versions = list(map(version_of, params))
            else:
                device = (params[0] if params else self.skipped).device
                self.skipped = torch.zeros((), dtype=torch.bool, device=device) if skip is None else skip
            rollback.end_step(params, self.skipped)
        return loss

    def _update(self, plan: _Plan, loss_scale: Tensor | None, skip: Tensor) -> None:
        device = plan.rows.device
        inverse_scale = plan.one if loss_scale is None else plan.one / loss_scale.to(device, torch.float32)
        parts = [
            backend.squared_norms(bundle, inverse_scale.to(bundle.device)).to(device)
            for backend, bundle, _ in plan.launches
        ]
        squares = torch.cat(parts) if len(parts) > 1 else parts[0]
        if self._add_up:
            self._add_up(squares.mul_(plan.counted))

        by_group = self.settings_on(device) if self._captured_settings is None else self._captured_settings
        settings = Settings(self.rule, by_group, plan.groups, self.clip_norm, self.clip_tensor_norm)
        decide = plan.launches[0][0].decide
        self.skipped, self.grad_norm = decide(plan.rows, plan.steps, squares, inverse_scale, skip, settings)

        rate = self._ema.rate if self._ema else plan.one
        for backend, bundle, coefficients in plan.launches:
            there = bundle.device
            backend.update(bundle, self.rule, coefficients.to(there), self.skipped.to(there), rate.to(there))
            # The kernels write through raw addresses, which autograd does not see.
            torch.autograd.graph.increment_version(bundle.params)
            if bundle.masters[0] is not bundle.params[0]:
                for param, master in zip(bundle.params, bundle.masters, strict=True):
                    masters.link(param, master)
            bundle.grads = []
        self.averaged = plan.averaged

    def settings_on(self, device: torch.device) -> Tensor:
        """Each group's learning rate and other hyperparameters, as a row of coefficients."""
        rows = [[0.0, *map(float, self._coefficients(group))] for group in self.param_groups]
        padded = [row + [0.0] * (COEFFICIENTS - len(row)) for row in rows]
        return hardware.upload(torch.tensor(padded, dtype=torch.float32, device="cpu"), device)

    def host_state(self) -> list[Any]:
        """What a step depends on, apart from the values in tensors and `settings_on`."""
        # A master must be renewed once something else has written to its parameter.
        untouched = list(map(version_of, self._parameters())) == self._versions
        lengths = [len(group["params"]) for group in self.param_groups]
        return [id(self._plan), untouched, lengths, self.clip_norm, self.clip_tensor_norm]

    @contextlib.contextmanager
    def capturing(self, settings: Tensor) -> Iterator[object]:
        """Encloses the capture of a step as a CUDA graph, and yields what must be kept as long as the graph.

        The graph reads its hyperparameters from `settings`. Copy `settings_on` there before each replay.
        """
        with contextlib.ExitStack() as stack:
            bundles = [bundle for _, bundle, _ in self._plan.launches] if self._plan else []
            tables = [stack.enter_context(bundle.reserving_grad_table()) for bundle in bundles]
            self._captured_settings = settings
            try:
                yield self._plan, tables
            finally:
                self._captured_settings = None

    def _gather(self, params: list[Any]) -> _Plan | None:
        """The plan for the parameters that have gradients. It is reused until a tensor moves or changes."""
        grads = [param.grad for param in params]
        changed = self._plan is None or self._describe(params, grads) != self._layout
        if changed or list(map(version_of, params)) != self._versions:
            if self._captured_settings is not None:
                raise RuntimeError("The parameters or their gradients differ from those of the step before.")
            self.adopt_masters()
            if changed or self._describe(params, grads) != self._layout:
                self._plan = self._make_plan(params)
                self._layout = self._describe(params, grads)
        if self._plan:
            for place in self._plan.relaid:
                grads[place] = _laid_out_like(params[place], grads[place], grads[place].dtype)
            for (_, bundle, _), places in zip(self._plan.launches, self._plan.places, strict=True):
                bundle.grads = [grads[place] for place in places]
        return self._plan

    def _describe(self, params: list[Tensor], grads: list[Any]) -> list[Any]:
        """Everything that a plan depends on, to compare with the last step's."""
        return [
            [len(group["params"]) for group in self.param_groups],
            [(param.data_ptr(), param.dtype, param.stride()) for param in params],
            [grad is not None and (grad.dtype, grad.stride()) for grad in grads],
            [id(value) for state in self.state.values() for value in state.values()],
        ]

    def _make_plan(self, params: list[Any]) -> _Plan | None:
        self._release_idle_state()
        group_of = [index for index, group in enumerate(self.param_groups) for _ in group["params"]]
        by_kind = defaultdict(list)
        for place, param in enumerate(params):
            if param.grad is not None:
                self._prepare_state(param)
                averaged = self._ema is not None and self._ema.average_of(param) is not None
                by_kind[param.device, param.dtype, param.grad.dtype, averaged].append(place)
        if not by_kind:
            return None
        # An accelerator comes first, so that the host need not wait for it to decide.
        kinds = sorted(by_kind, key=lambda kind: kind[0].type == "cpu")
        device, places = kinds[0][0], [by_kind[kind] for kind in kinds]
        order = [place for some in places for place in some]
        # Each count becomes a view of one tensor, so that a single op advances them all.
        steps = torch.stack([self.state[params[place]]["step"].to(device) for place in order])
        for place, step in zip(order, steps, strict=True):
            self.state[params[place]]["step"] = step
        rows = torch.empty(len(order), COEFFICIENTS, dtype=torch.float32, device=device)
        bundles = [self._bundle([params[place] for place in by_kind[kind]], kind[-1]) for kind in kinds]
        parts = zip(bundles, rows.split(list(map(len, places))), strict=True)
        counted = [id(params[place]) not in self._uncounted for place in order]
        return _Plan(
            launches=[(backend_for(bundle, self.rule), bundle, part) for bundle, part in parts],
            places=places,
            relaid=[place for place in order if not _fits(params[place], params[place].grad)],
            rows=rows,
            groups=hardware.upload(torch.tensor([group_of[place] for place in order], device="cpu"), device),
            steps=steps,
            counted=hardware.upload(torch.tensor(counted, device="cpu"), device),
            one=rows.new_ones(()),
            false=rows.new_zeros((), dtype=torch.bool),
            averaged=frozenset(id(param) for bundle in bundles if bundle.averages for param in bundle.params),
        )

    def _bundle(self, params: list[Any], averaged: bool) -> Bundle:
        states = [self.state[param] for param in params]
        first, second = ([state[name] for state in states if name] for name in (*self.moments, "")[:2])
        wide = [state.get("master", param) for state, param in zip(states, params, strict=True)]
        averages: list[Any] = (
            [self._ema.average_of(param) for param in params] if self._ema and averaged else []
        )
        norm_dtype = torch.float64 if self._exact_norms else torch.float32
        return Bundle(params, wide, first, second, [param.grad for param in params], averages, norm_dtype)

    def _release_idle_state(self) -> None:
        """Copy the state of parameters without a gradient out of the old blocks, so those can be freed."""
        for _, bundle, _ in self._plan.launches if self._plan else ():
            columns = (bundle.masters, bundle.first, bundle.second, bundle.averages)
            for param, *state in zip(bundle.params, *filter(None, columns), strict=True):
                for tensor in state if param.grad is None else ():
                    if tensor is not param and tensor.untyped_storage().nbytes() > tensor.nbytes:
                        tensor.data = tensor.clone()

    def _prepare_state(self, param: Tensor) -> None:
        """Create missing state, and bring all of it to the parameter's device and memory layout."""
        if param.dtype not in (torch.float32, *masters.LOW_DTYPES):
            raise TypeError(f"Parameters must be float32, float16 or bfloat16, got {param.dtype}.")
        if not _same_layout(param, torch.empty_like(param, device="meta")):
            raise ValueError("A parameter has gaps or overlaps in memory. Make it from a contiguous tensor.")
        state = self.state[param]
        if "step" not in state:
            state["step"] = torch.zeros((), dtype=torch.int64, device=param.device)
            if "master" in state:
                # The user may have initialised it through `.data`, which no version counter shows.
                state["master"] = masters.fp32_value(param)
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

    def named_state(self, params: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], Any]:
        """The state of these parameters, without their masters: tensors as NAME/KEY, and any rest as JSON."""
        stepped = {
            name: state for name, param in params.items() if "step" in (state := self.state.get(param, {}))
        }
        keys = ("step", *self.moments)
        return {f"{name}/{key}": state[key] for name, state in stepped.items() for key in keys}, None

    def load_named_state(
        self, params: Mapping[str, Tensor], tensors: Mapping[str, Tensor], rest: Any
    ) -> None:
        for path, value in tensors.items():
            name, _, key = path.rpartition("/")
            if name in params and params[name].requires_grad:
                self.state[params[name]][key] = value.clone()

    def __getstate__(self) -> dict[str, Any]:
        limits = {"clip_norm": self.clip_norm, "clip_tensor_norm": self.clip_tensor_norm}
        return {**super().__getstate__(), **limits}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if hasattr(self, "_plan"):  # torch's `load_state_dict` also calls this method.
            self._plan = None
        else:
            self._reset()
        for param, entries in list(self.state.items()):
            if "master" in entries:
                self._set_master(param, entries["master"])


def _fits(param: Tensor, grad: Tensor) -> bool:
    return not grad.is_sparse and _same_layout(param, grad)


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
