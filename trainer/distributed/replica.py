"""What one process holds of the model, and how it updates that: alone, or as one of several ranks."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainer import amp
from trainer.amp.decoration import attach_policy, low_parameters
from trainer.compat.torch_private import (
    buffer_table,
    foreach_copy_,
    hasten_backward,
    load_weights,
    parameter_table,
    saved_buffer_names,
    stop_reducing,
    unseen_by_modes,
)
from trainer.distributed.world import World
from trainer.optim import masters
from trainer.optim.master_weights import Stepper
from trainer.optim.masters import copy_with


class Replica:
    """The model in a run of one process. The distributed strategies extend this class.

    `forward` runs the model. `owned` is a module whose `state_dict` is what this process updates.
    """

    holds_shards = False

    def __init__(self, model: nn.Module, policy: amp.Policy) -> None:
        self.model, self.policy = model, policy
        self.forward: Callable[[Tensor], object] = model
        self.owned = model
        self.grad_norm = torch.zeros(())
        self._own_forwards = _forwards_of(model)

    def owned_parameters(self) -> dict[str, Tensor]:
        return dict(self.model.named_parameters())

    def train_beside(self, module: nn.Module) -> None:
        """Keep a small module, such as a loss with parameters, alike on every rank."""

    def batch(self, ends_step: bool) -> contextlib.AbstractContextManager[None]:
        """Encloses the forward and backward pass of one batch."""
        return contextlib.nullcontext()

    def update(self, optimizer: Stepper, scaler: amp.LossScaler, loss: Tensor) -> Tensor:
        """Step the optimizer, and return the step's loss over all ranks."""
        scaler.step(optimizer)
        self.grad_norm = optimizer.grad_norm
        optimizer.zero_grad()
        return loss

    def whole(self, name: str, owned: Tensor) -> Tensor:
        """Gather a tensor that is sharded like the parameter `name`. Every rank must make this call."""
        return owned

    def part(self, name: str, whole: Tensor) -> Tensor:
        """This rank's shard of a tensor, cut like the parameter `name`."""
        return whole

    def for_evaluation(self, weights: Callable[[], dict[str, Tensor]], current: bool) -> nn.Module:
        """A model that holds `weights`. If they are the `current` ones, it may be the model in training."""
        if current:
            return self.model
        model = copy.deepcopy(self.model)
        model.train()  # LeViT then forgets what it has computed from the current weights.
        load_weights(model, weights())
        return model

    def release(self, model: nn.Module) -> None:
        """Free a model from `for_evaluation`."""
        if model is not self.model:
            masters.release(model)

    def parts_to_compile(self) -> list[nn.Module]:
        """The modules to compile one by one. An empty list lets the model and its loss be one graph."""
        return []

    def plain_copy(self, weights: dict[str, Tensor]) -> nn.Module:
        """The model in fp32 with these weights, under no policy and tied to no other rank."""
        wrapped = _forwards_of(self.model)
        _set_forwards(self._own_forwards)
        try:
            return copy_with(self.model, weights)
        finally:
            _set_forwards(wrapped)

    def dissolve(self, weights: Callable[[], dict[str, Tensor]]) -> nn.Module:
        """End this replica, and return its model in plain fp32, ready for another policy."""
        _set_forwards(self._own_forwards)
        for param in self.model.parameters():
            if param.dtype in masters.LOW_DTYPES:
                masters.store_as(param, torch.float32)
                masters.accumulate_grads_in(param, torch.float32)
        return self.model


def _forwards_of(model: nn.Module) -> dict[nn.Module, Any]:
    return {module: vars(module).get("forward") for module in model.modules()}


def _set_forwards(forwards: dict[nn.Module, Any]) -> None:
    for module, forward in forwards.items():
        vars(module).pop("forward", None)
        if forward is not None:
            module.forward = forward


class Ranked(Replica):
    """One of several ranks. It averages the loss and the norm statistics over the ranks in each update."""

    def __init__(self, model: nn.Module, policy: amp.Policy, world: World) -> None:
        super().__init__(model, policy)
        self.world = world
        self._optimizer: Stepper | None = None
        self._shapes: list[torch.Size] = []
        self._buffer_slots: list[tuple[dict[str, Any], str]] = []
        self._beside: list[Tensor] = []
        self._hooks: list[Any] = []
        self._copy_from_rank_0(model)
        # Evaluation runs on a plain copy, so that ranks need not take the same number of batches.
        empty = {id(p): nn.Parameter(p.new_empty(0), p.requires_grad) for p in model.parameters()}
        self._without_weights = copy.deepcopy(model, empty)

    def _copy_from_rank_0(self, whole: nn.Module) -> None:
        self._buffer_slots += [
            (buffer_table(module), name) for module in whole.modules() for name in saved_buffer_names(module)
        ]
        for tensor in whole.state_dict().values():
            # The ranks' initial weights can differ, if the model draws from a generator that we do not seed.
            if isinstance(tensor, Tensor):
                shared = tensor.contiguous()
                dist.broadcast(shared, 0)
                tensor.copy_(shared)

    def train_beside(self, module: nn.Module) -> None:
        self._copy_from_rank_0(module)
        self._beside += [param for param in module.parameters() if param.requires_grad]

    def for_evaluation(self, weights: Callable[[], dict[str, Tensor]], current: bool) -> nn.Module:
        return amp.decorate(self._filled(weights()).requires_grad_(False), self.policy)

    def _filled(self, weights: dict[str, Tensor]) -> nn.Module:
        model = copy_with(self._without_weights, weights)
        for filled, trained in zip(model.modules(), self.model.modules(), strict=True):
            # A model may count its steps, or a callback may have changed a rate in it.
            for name in vars(filled):
                if isinstance(value := vars(trained).get(name), int | float | str):
                    vars(filled)[name] = value
        return model

    def parts_to_compile(self) -> list[nn.Module]:
        return [self.model]

    def _mark_arrivals(self) -> None:
        """Report each layer to the watchdog. Any layer, such as a synced norm, may wait for other ranks."""

        def arrive(*_: object) -> None:
            if not torch.compiler.is_compiling():
                self.world.arrive()

        self._hooks = [part.register_forward_pre_hook(arrive, prepend=True) for part in self.model.modules()]
        self._hooks.append(self.model.register_forward_hook(arrive))

    def update(self, optimizer: Stepper, scaler: amp.LossScaler, loss: Tensor) -> Tensor:
        if optimizer is not self._optimizer:
            self._optimizer = optimizer
            self._share_norms(optimizer)
        with unseen_by_modes(), torch.no_grad():
            buffers = [table[name] for table, name in self._buffer_slots]
            statistics = [each for each in buffers if each is not None and each.is_floating_point()]
            self._average([loss, *statistics, *self._local_gradients()])
        scaler.note_loss(loss, total=True)
        return super().update(optimizer, scaler, loss)

    def _share_norms(self, optimizer: Stepper) -> None:
        optimizer.share_norms()

    def _local_gradients(self) -> list[Tensor]:
        """The gradients that the backward pass has not averaged over the ranks."""
        for param in self._beside:
            if param.grad is None:  # Another rank may have a gradient for this parameter.
                param.grad = torch.zeros_like(param)
        return [param.grad for param in self._beside if param.grad is not None]

    def _average(self, tensors: list[Tensor]) -> None:
        """Average in place, with one all-reduce. float64 keeps a value exact if all ranks have the same."""
        if (shapes := [tensor.shape for tensor in tensors]) != self._shapes:
            sizes = [shape.numel() for shape in shapes]
            self._shapes, self._flat = shapes, tensors[0].new_empty(sum(sizes), dtype=torch.float64)
            parts = self._flat.split(sizes)
            self._views = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        foreach_copy_(self._views, tensors)
        self.world.arrive(meeting=True)
        dist.all_reduce(self._flat)
        self._flat /= self.world.size
        foreach_copy_(tensors, self._views)


class DataParallel(Ranked):
    """torch's DDP. It reduces in each parameter's dtype, so with `master_grad` it is given the masters."""

    def __init__(self, model: nn.Module, policy: amp.Policy, world: World, find_unused: bool) -> None:
        super().__init__(model, policy, world)
        self.finds_unused = find_unused
        low = {id(param) for param in low_parameters(model, policy)} if policy.master_grad else set()
        self._cast_slots: list[tuple[Any, str, Any]] = [
            (module, name, param)
            for module in model.modules()
            for name, param in parameter_table(module).items()
            if id(param) in low
        ]
        if policy.master_grad:
            attach_policy(model, policy)
        else:
            amp.decorate(model, policy)
        # Older versions of torch lack the new name for this argument.
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
        # The strides differ only in dimensions of size 1, which is harmless.
        warnings.filterwarnings("ignore", "Grad strides do not match bucket")
        self.forward = self._engine = DistributedDataParallel(
            model, broadcast_buffers=False, find_unused_parameters=find_unused
        )
        self._mark_arrivals()

    def dissolve(self, weights: Callable[[], dict[str, Tensor]]) -> nn.Module:
        self._optimizer = None
        stop_reducing(self._engine)
        for hook in self._hooks:
            hook.remove()
        return super().dissolve(weights)

    @contextlib.contextmanager
    def batch(self, ends_step: bool) -> Iterator[None]:
        # The 16-bit copies stay in place through the backward pass, for blocks that are recomputed.
        with unseen_by_modes():
            copies = {id(param): param.to(self.policy.low) for _, _, param in self._cast_slots}
            for low in copies.values():
                # The casts come first, so their gradients would come last, and DDP could send none before.
                hasten_backward(low)
        for module, name, param in self._cast_slots:
            parameter_table(module)[name] = copies[id(param)]
        try:
            with contextlib.nullcontext() if ends_step else self._engine.no_sync():
                yield
        finally:
            for module, name, param in self._cast_slots:
                parameter_table(module)[name] = param
