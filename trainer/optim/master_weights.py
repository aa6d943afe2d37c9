"""Gives any torch optimizer what ours have built in: fp32 masters, unscaling, clipping and skipping."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.compat.torch_private import (
    foreach_copy_,
    foreach_div_,
    foreach_mul_,
    foreach_norm,
    foreach_sub,
    mark_stepped,
    modes_set_aside,
    optimizer_states,
)
from trainer.kernels.optimizers.update_portable import clip_factors
from trainer.optim import masters, rollback, stock_state
from trainer.optim.base import MultiPrecisionOptimizer
from trainer.optim.wide_products import wide_products
from trainer.runtime import device as hardware
from trainer.runtime.user_code import UserCode

_KEY = "master_weights"  # on the optimizer, and in the first group of its saved state


class MasterWeights:
    """Steps `optimizer` on fp32 masters, and has the attributes of a `MultiPrecisionOptimizer`.

    The optimizer keeps the model's parameters. The masters take their places only during its `step`,
    `state_dict` and `load_state_dict`. To decide whether to skip, each step waits for the device.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.clip_norm: float | None = None
        self.clip_tensor_norm: float | None = None
        self.skipped, self.grad_norm = torch.tensor(False), torch.tensor(0.0)
        self.code: UserCode | None = None  # If set, a failure of the optimizer is reported under its key.
        self._masters: dict[Tensor, tuple[Tensor, Tensor]] = {}  # each master as a Parameter, and detached
        self._originals: dict[str, Callable[..., Any]] = {}
        self._as_built = [stock_state.settings_of(group) for group in self.param_groups]
        self._add_up: Callable[[Tensor], object] | None = None
        self._uncounted: set[int] = set()
        self._norm_dtype, self._in_place, self._has_stepped = torch.float32, False, False
        self.adopt_masters()
        if _KEY in self.param_groups[0]:
            self._load_again()

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    def zero_grad(self) -> None:
        self.optimizer.zero_grad()

    def share_norms(
        self, add_up: Callable[[Tensor], object] | None = None, uncounted: Iterable[Tensor] = ()
    ) -> None:
        """See `MultiPrecisionOptimizer.share_norms`."""
        self._norm_dtype, self._add_up, self._uncounted = torch.float64, add_up, set(map(id, uncounted))

    def _parameters(self) -> list[Any]:
        return [param for group in self.param_groups for param in group["params"]]

    def adopt_masters(self) -> None:
        """Give each trainable 16-bit parameter a master, and renew that of one that was overwritten."""
        with modes_set_aside():
            for param in self._parameters():
                if param.dtype not in masters.LOW_DTYPES:
                    self._masters.pop(param, None)
                elif param not in self._masters:
                    if param.requires_grad or param.grad is not None:
                        self._set_master(param, masters.fp32_value(param))
                        for state in optimizer_states(self.optimizer):
                            stock_state.widen(state.get(param, {}), param.dtype)
                elif not self._is_current(param):
                    self._set_master(param, masters.fp32_value(param))
        if self._masters and not self._originals:
            self._take_over("step", self.step)
            self._take_over("state_dict", self.state_dict)
            self._take_over("load_state_dict", self.load_state_dict)

    def _is_current(self, param: Tensor) -> bool:
        master = self._masters[param][1]
        # Before the first step, the user may initialise through `.data`, which no version counter shows.
        return self._has_stepped and masters.is_linked(param, master) and master.device == param.device

    def _set_master(self, param: Tensor, master: Tensor) -> None:
        self._masters[param] = torch.nn.Parameter(master), master
        masters.link(param, master)

    def _take_over(self, name: str, method: Callable[..., Any]) -> None:
        """Replace a method of the optimizer. torch's schedulers need it bound, with the old attributes."""
        self._originals[name] = original = getattr(self.optimizer, name)
        like = functools.wraps(getattr(original, "__func__", original))
        stand_in = like(lambda _self, *args, **kwargs: method(*args, **kwargs))
        setattr(self.optimizer, name, types.MethodType(stand_in, self.optimizer))

    def _own(self, name: str) -> Callable[..., Any]:
        return self._originals.get(name) or getattr(self.optimizer, name)

    @contextlib.contextmanager
    def _masters_in_place(self) -> Iterator[None]:
        places = {} if self._in_place else {param: pair[0] for param, pair in self._masters.items()}
        before, self._in_place = self._in_place, True
        self._replace(places)
        try:
            yield
        finally:
            self._replace({master: param for param, master in places.items()})
            self._in_place = before

    def _replace(self, places: dict[Tensor, Tensor]) -> None:
        for group in self.param_groups if places else ():
            group["params"][:] = [places.get(param, param) for param in group["params"]]
        for state in optimizer_states(self.optimizer):
            state.update({new: state.pop(old) for old, new in places.items() if old in state})

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        loss_scale: Tensor | None = None,
        skip: Tensor | None = None,
    ) -> Any:
        """Take a step with gradients that carry `loss_scale`, unless `skip` is set or they overflowed."""
        self.adopt_masters()
        mark_stepped(self.optimizer)
        params = self._parameters()
        try:
            if closure is not None:  # The optimizer decides when there are gradients, so none is checked.
                self.skipped = torch.tensor(False)
                return self._step_masters(functools.partial(self._evaluate, closure, params))
            with modes_set_aside():
                with torch.no_grad():
                    self._prepare_gradients(params, loss_scale, skip)
                if self.skipped:
                    return None
                with wide_products(params):
                    return self._step_masters()
        finally:
            with modes_set_aside():
                rollback.end_step(params, self.skipped)
            for master, _ in self._masters.values():
                master.grad = None

    @torch.no_grad()
    def _wide_gradients(self, params: list[Any]) -> dict[Tensor, Tensor]:
        """Gives the masters their gradients in fp32. Returns each parameter's values, to change in place."""
        narrow = []
        for param in params:
            if param.grad is not None and param.grad.is_sparse:
                param.grad = param.grad.coalesce()
            if param not in self._masters:
                continue
            if param.grad is not None and not param.grad.is_sparse and param.grad.dtype in masters.LOW_DTYPES:
                narrow.append(param)
            else:
                self._masters[param][0].grad = None if param.grad is None else param.grad.float()
        if narrow:
            leaves = [self._masters[param][0] for param in narrow]
            wide = foreach_sub(leaves, 0)  # There is no foreach op that only allocates, or that casts.
            foreach_copy_(wide, [param.grad for param in narrow])
            for leaf, grad in zip(leaves, wide, strict=True):
                leaf.grad = grad
        grads = {param: self._masters.get(param, (param,))[0].grad for param in params}
        return {param: g.values() if g.is_sparse else g for param, g in grads.items() if g is not None}

    def _prepare_gradients(self, params: list[Any], loss_scale: Tensor | None, skip: Tensor | None) -> None:
        grads = self._wide_gradients(params)
        # With offloaded state, the ranks' norms are added on whichever device comes first.
        device, groups = params[0].device, _alike(grads)
        norms = [torch.zeros(1, dtype=self._norm_dtype, device=device)]
        for group in groups:
            values = list(group.values())
            if loss_scale is not None:
                foreach_div_(values, loss_scale.to(values[0].device))
            dtype = torch.promote_types(values[0].dtype, self._norm_dtype)
            norms.append(torch.stack(foreach_norm(values, 2, dtype)).to(device, self._norm_dtype))
        squares = torch.cat(norms).square_()
        if self._uncounted:
            counted = [id(param) not in self._uncounted for group in groups for param in group]
            squares *= hardware.upload(torch.tensor([True, *counted], device="cpu"), device)
        if self._add_up:
            self._add_up(squares)
        self.grad_norm = squares.sum().sqrt().float()
        self.skipped = ~self.grad_norm.isfinite() | (False if skip is None else skip.to(device))
        if self.clip_norm or self.clip_tensor_norm:
            # Only numbers let one kernel scale each tensor differently. The host waits here anyway.
            factors = iter(clip_factors(squares[1:], self.clip_norm, self.clip_tensor_norm).float().tolist())
            for group in groups:
                foreach_mul_(list(group.values()), [next(factors) for _ in group])

    def _evaluate(self, closure: Callable[[], Any], params: list[Any]) -> Any:
        self._round_masters()
        for param in self._masters:  # The closure's `zero_grad` reaches only the masters.
            param.grad = None
        loss = closure()
        self._wide_gradients(params)
        return loss

    def _step_masters(self, *closure: Callable[[], Any]) -> Any:
        with self.code.running() if self.code else contextlib.nullcontext(), self._masters_in_place():
            result = self._own("step")(*closure)
            if not all(masters.is_linked(param, pair[1]) for param, pair in self._masters.items()):
                raise TypeError(
                    f"{type(self.optimizer).__name__} updates parameters that it keeps outside its "
                    "param_groups, so it cannot have master weights. Use level O1."
                )
        self._round_masters()
        self._has_stepped = True
        return result

    def _round_masters(self) -> None:
        with torch.no_grad(), modes_set_aside():
            if self._masters:
                foreach_copy_(list(self._masters), [leaf for leaf, _ in self._masters.values()])
            for param, (leaf, master) in self._masters.items():
                if leaf.data_ptr() != master.data_ptr():  # The optimizer has rebound `.data`.
                    self._masters[param] = leaf, leaf.detach()
                masters.link(param, self._masters[param][1])

    def state_dict(self) -> dict[str, Any]:
        """The optimizer's state, with the masters in its first group, which torch loads unrounded."""
        if self._in_place:
            return self._own("state_dict")()
        self.adopt_masters()
        with self._masters_in_place():
            saved = self._own("state_dict")()
        if self._masters:
            places = enumerate(self._parameters())
            kept = {place: self._masters[param][1] for place, param in places if param in self._masters}
            saved["param_groups"][0][_KEY] = {"masters": kept, "state": saved["state"]}
        return saved

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load state bit for bit. torch's own method would round it to each parameter's dtype."""
        first, *others = state_dict["param_groups"]
        groups = [{name: value for name, value in first.items() if name != _KEY}, *others]
        self.adopt_masters()
        with self._masters_in_place():
            self._own("load_state_dict")({**state_dict, "param_groups": groups})
            stock_state.restore_dtypes(self._own("state_dict")()["state"], state_dict["state"])
        params = self._parameters()
        for place, master in first.get(_KEY, {}).get("masters", {}).items():
            if params[place] in self._masters:
                self._set_master(
                    params[place], torch.empty_like(params[place], dtype=master.dtype).copy_(master)
                )
                self._has_stepped = True

    def _load_again(self) -> None:
        """Restore the exact state, which torch rounded when it was loaded before there were masters."""
        kept = self.param_groups[0].pop(_KEY)
        saved = self.state_dict()
        if stock_state.is_rounded_from(saved["state"], kept["state"], self._parameters()):
            saved["param_groups"][0][_KEY] = kept
            self.load_state_dict({**saved, "state": kept["state"]})

    def named_state(self, params: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], Any]:
        """See `MultiPrecisionOptimizer.named_state`."""
        with self.code.running("while its state was saved") if self.code else contextlib.nullcontext():
            saved = self.state_dict()
            saved["param_groups"][0].pop(_KEY, None)
            return stock_state.by_name(saved, self._parameters(), params, self._as_built)

    def load_named_state(
        self, params: Mapping[str, Tensor], tensors: Mapping[str, Tensor], rest: Any
    ) -> None:
        with self.code.running("while its state was loaded") if self.code else contextlib.nullcontext():
            fresh = self.state_dict()
            self.load_state_dict(stock_state.by_place(fresh, self._parameters(), params, tensors, rest))


def _alike(grads: dict[Tensor, Tensor]) -> list[dict[Tensor, Tensor]]:
    """The gradients in groups of one device and dtype, for which a foreach op is one kernel."""
    groups: dict[tuple[torch.device, torch.dtype], dict[Tensor, Tensor]] = {}
    for param, grad in grads.items():
        groups.setdefault((grad.device, grad.dtype), {})[param] = grad
    return list(groups.values())


Stepper = MultiPrecisionOptimizer | MasterWeights


def with_masters(optimizer: Optimizer | MasterWeights) -> Stepper:
    """The optimizer itself if it is one of ours, or else its `MasterWeights`, which is made only once."""
    if isinstance(optimizer, Stepper):
        return optimizer
    if _KEY not in vars(optimizer):
        vars(optimizer)[_KEY] = MasterWeights(optimizer)
    return vars(optimizer)[_KEY]
