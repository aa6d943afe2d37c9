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
        from timm.layers import convert_sync_batchnorm

        model = convert_sync_batchnorm(model).to(example.device)
    if settings.strategy != "ddp":
        from trainer.distributed.sharding import Sharded

        place(model, example.device, channels_last=False)  # FSDP takes only contiguous weights.
        return Sharded(model, policy, world, settings)
    if (unused := settings.find_unused_parameters) is None:
        unused = _has_unused(model, example)
    return DataParallel(model, policy, world, unused)


def _has_unused(model: nn.Module, example: Tensor) -> bool:
    trial = copy.deepcopy(model).train()
    trained = [param for param in trial.parameters() if param.requires_grad]
    grads = torch.autograd.grad(logits_of(trial(example)).sum(), trained, allow_unused=True)
    return any(grad is None for grad in grads)
