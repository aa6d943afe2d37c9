"""The sharded strategies, on torch's FSDP2. The fp32 shards are the masters."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from trainer import amp
from trainer.amp.decoration import attach_policy, low_parameters
from trainer.compat.torch_private import forward_hook_tables, local_shard, unseen_by_modes
from trainer.config.train import Distributed
from trainer.distributed.replica import Ranked
from trainer.distributed.world import World
from trainer.models.recompute import repeated_blocks
from trainer.optim import rollback
from trainer.optim.groups import is_norm_layer
from trainer.optim.master_weights import Stepper
from trainer.runtime import device as hardware
from trainer.runtime.errors import UserError


class _Owned(nn.Module):
    """The model's state, with this rank's shard in place of each parameter."""

    def __init__(self, model: nn.Module, shards: dict[int, nn.Parameter]) -> None:
        super().__init__()
        self.model = model
        self._state = lambda: {k: shards.get(id(v), v) for k, v in model.state_dict(keep_vars=True).items()}

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:  # type: ignore[override]
        return self._state()


class Sharded(Ranked):
    """Stage 1 gathers and reduces the model as a whole. Stage 2 reduces, and so frees, gradients block by
    block. Stage 3 also frees each block's parameters between its forward and backward pass."""

    holds_shards = True

    def __init__(self, model: nn.Module, policy: amp.Policy, world: World, config: Distributed) -> None:
        super().__init__(model, policy, world)
        for name, param in model.named_parameters():
            if param.dim() == 0:
                raise UserError(
                    f"distributed.strategy: the scalar {name} cannot be sharded. Use shape [1], or ddp."
                )
        self._device = next(model.parameters()).device
        self._frees_parameters = config.strategy == "stage3"
        mesh = init_device_mesh(self._device.type, (world.size,))
        pinned = hardware.can_pin_memory(self._device)
        offload = CPUOffloadPolicy(pinned) if config.offload else OffloadPolicy()
        # Every rank keeps the norm layers whole. They are tiny, and at O2 each would need its own messages.
        norms = filter(is_norm_layer, model.modules())
        self._whole = list({id(p): p for norm in norms for p in norm.parameters(recurse=False)}.values())
        low = {id(param) for param in low_parameters(model, policy)}
        is_low_by_id = {id(param): id(param) in low for param in model.parameters()}
        for param in self._whole:
            del is_low_by_id[id(param)]
        units = [] if config.strategy == "stage1" else _units(model)
        self._units = [unit for unit in units if any(id(p) in is_low_by_id for p in unit.parameters())]
        for module, is_low in list(_groups("", model, None, is_low_by_id, set(self._units))):
            dtype = policy.low if is_low else torch.float32
            reduced = torch.float32 if policy.master_grad else dtype
            precision = MixedPrecisionPolicy(dtype, reduced, cast_forward_inputs=False)
            with _new_hooks_outside_the_policy(module):
                fully_shard(
                    module,
                    mesh=mesh,
                    reshard_after_forward=self._frees_parameters,
                    mp_policy=precision,
                    offload_policy=offload,
                    ignored_params=set(self._whole),
                )
        attach_policy(model, policy)
        self._mark_arrivals()
        self._params: dict[str, Any] = dict(model.named_parameters(remove_duplicate=False))
        self._sharded = {name: param for name, param in self._params.items() if isinstance(param, DTensor)}
        # The optimizer's kernels take plain tensors, so it gets aliases of the local shards.
        self._shards = {
            id(p): nn.Parameter(local_shard(p).detach(), p.requires_grad) for p in self._sharded.values()
        }
        self.owned = _Owned(model, self._shards)

    def owned_parameters(self) -> dict[str, Tensor]:
        return {name: self._shards.get(id(param), param) for name, param in self.model.named_parameters()}

    def plain_copy(self, weights: dict[str, Tensor]) -> nn.Module:
        return self._filled(weights)

    def dissolve(self, weights: Callable[[], dict[str, Tensor]]) -> nn.Module:
        """FSDP cannot be taken off a module, so a copy takes the model's place."""
        self._optimizer = None
        return self._filled(weights())

    def parts_to_compile(self) -> list[nn.Module]:
        return self._units or [self.model]

    @contextlib.contextmanager
    def batch(self, ends_step: bool) -> Iterator[None]:
        root: Any = self.model
        root.set_requires_gradient_sync(ends_step)
        root.set_reshard_after_backward(ends_step or self._frees_parameters)
        yield

    def update(self, optimizer: Stepper, scaler: amp.LossScaler, loss: Tensor) -> Tensor:
        for param in self._sharded.values():
            shard = self._shards[id(param)]
            with unseen_by_modes():
                if shard.data_ptr() != local_shard(param).data_ptr():  # FSDP may move it when it first runs.
                    shard.data = local_shard(param).detach()
                shard.grad, param.grad = None if param.grad is None else local_shard(param.grad), None
        loss = super().update(optimizer, scaler, loss)
        if not any(param.requires_grad for param in self._whole):
            # The optimizer holds only aliases, so it cannot restore the model's buffers after a skipped step.
            with unseen_by_modes():
                rollback.end_step(self._params.values(), optimizer.skipped)
        return loss

    def _share_norms(self, optimizer: Stepper) -> None:
        optimizer.share_norms(dist.all_reduce, () if self.world.leads else self._whole + self._beside)

    def _local_gradients(self) -> list[Tensor]:
        return super()._local_gradients() + [param.grad for param in self._whole if param.grad is not None]

    def whole(self, name: str, owned: Tensor) -> Tensor:
        if (like := self._sharded.get(name)) is None or owned.dim() == 0:
            return owned
        spread = DTensor.from_local(
            owned.to(self._device), like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
        )
        return spread.full_tensor().cpu()

    def part(self, name: str, whole: Tensor) -> Tensor:
        if (like := self._sharded.get(name)) is None or whole.dim() == 0:
            return whole
        return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None).to_local()


def _can_be_called(module: nn.Module) -> bool:
    return not isinstance(module, nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict)


def _units(model: nn.Module) -> list[nn.Module]:
    """The repeated blocks, and each layer of a flat sequence."""
    units: list[nn.Module] = []
    for block in repeated_blocks(model):
        units += block.children() if isinstance(block, nn.Sequential) else [block]
    return list(filter(_can_be_called, dict.fromkeys(units)))


def _groups(
    name: str, module: nn.Module, outer: bool | None, low: dict[int, bool], blocks: set[nn.Module]
) -> Iterator[tuple[nn.Module, bool]]:
    """The modules to shard as groups, innermost first, and whether each group's one dtype has 16 bits.

    `low` tells that for the id of each parameter to shard, and `outer` for the enclosing group.
    """
    own = {low[id(param)] for param in module.parameters(recurse=False) if id(param) in low}
    below = {low[id(param)] for param in module.parameters() if id(param) in low}
    starts_group = outer is None or module in blocks or bool(own - {outer})
    if len(own) > 1 or (starts_group and not _can_be_called(module)):
        raise UserError(
            f"distributed.strategy: {name or 'the model'} mixes dtypes, which FSDP refuses. Use ddp or O1."
        )
    is_low = (any(own) if own else any(below)) if starts_group else bool(outer)
    for child_name, child in module.named_children():
        yield from _groups(f"{name}.{child_name}".lstrip("."), child, is_low, low, blocks)
    if starts_group:
        yield module, is_low


@contextlib.contextmanager
def _new_hooks_outside_the_policy(module: nn.Module) -> Iterator[None]:
    """Keep FSDP's hooks from being cast. They run inside the model's forward, but are no part of it."""
    tables = forward_hook_tables(module)
    before = {key for table in tables for key in table}
    yield
    for table in tables:
        for key in set(table) - before:
            table[key] = functools.partial(_outside_the_policy, table[key])


def _outside_the_policy(hook: Callable[..., Any], *args: Any) -> Any:
    with unseen_by_modes():
        return hook(*args)
