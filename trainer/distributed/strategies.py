"""Puts a model under its policy and the strategy that the config names."""

import copy

import torch
from torch import Tensor, nn

from trainer import amp
from trainer.config.train import Distributed
from trainer.distributed.replica import DataParallel, Replica
from trainer.distributed.world import World
from trainer.models.factory import logits_of, place
from trainer.runtime import device as hardware
from trainer.runtime.errors import UserError


def require_supported(settings: Distributed, device: torch.device) -> None:
    if settings.sync_batch_norm and not hardware.has_sync_batch_norm(device):
        raise UserError(f"distributed.sync_batch_norm: torch has none for {device.type}. Set it to false.")


def distribute(
    model: nn.Module, policy: amp.Policy, settings: Distributed, world: World, example: Tensor
) -> Replica:
    if world.size == 1:
        replica = Replica(model, policy)  # First, so that it records the undecorated forward methods.
        amp.decorate(model, policy)
        return replica
    if settings.sync_batch_norm:
        require_supported(settings, example.device)
        model = with_synced_norms(model)
    if settings.strategy != "ddp":
        from trainer.distributed.sharding import Sharded

        place(model, example.device, channels_last=False)  # FSDP takes only contiguous weights.
        return Sharded(model, policy, world, settings)
    if (unused := settings.find_unused_parameters) is None:
        unused = _has_unused(model, example)
    return DataParallel(model, policy, world, unused)


def with_synced_norms(module: nn.Module) -> nn.Module:
    """The module, with each batch norm replaced by one that shares its statistics between the ranks.

    Those that are synced already, as after a heal, stay. Converted again, timm's would lose their activation.
    """
    from timm.layers import BatchNormAct2d, convert_sync_batchnorm

    if not isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
        for name, child in module.named_children():
            module.add_module(name, with_synced_norms(child))
        return module
    if type(module).forward not in (nn.BatchNorm2d.forward, BatchNormAct2d.forward):
        raise UserError(
            f"distributed.sync_batch_norm: {type(module).__name__} has a forward of its own, which a synced "
            "norm would drop. Derive it from torch.nn.SyncBatchNorm, or set this key to false."
        )
    return convert_sync_batchnorm(module)


def _has_unused(model: nn.Module, example: Tensor) -> bool:
    trial = copy.deepcopy(model).train()
    trained = [param for param in trial.parameters() if param.requires_grad]
    grads = torch.autograd.grad(logits_of(trial(example)).sum(), trained, allow_unused=True)
    return any(grad is None for grad in grads)
