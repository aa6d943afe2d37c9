"""Builds the optimizer that a config section describes, over a model's and a loss's parameters."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from trainer.config.optimizers import OptimizerConfig
from trainer.optim import abilities
from trainer.optim.groups import parameter_groups
from trainer.optim.master_weights import MasterWeights, Stepper, with_masters


def loss_parameters(loss: nn.Module, model: nn.Module) -> dict[str, Tensor]:
    """A loss's own parameters, under the names that the optimizer's keys and the checkpoint use."""
    taken = dict(model.named_parameters())
    named = {f"loss.{name.removeprefix('inner.')}": param for name, param in loss.named_parameters()}
    return {f"{name}+" if name in taken else name: param for name, param in named.items()}


def build_optimizer(
    config: OptimizerConfig,
    model: nn.Module,
    owned: dict[str, Tensor] | None = None,
    loss: nn.Module | None = None,
    head: Collection[str] = (),
) -> Stepper:
    """With several ranks, `owned` has this rank's part of each parameter, and the ranks clip together.

    `head` names the model's tensors that give the class scores.
    """
    groups = parameter_groups(
        model,
        config.lr,
        decay_norms_and_biases=config.decay_norms_and_biases,
        no_decay=config.no_decay,
        no_decay_if_present=config.no_decay_if_present,
        lr_multipliers=dict(config.lr_multipliers),
        layer_decay=config.layer_decay,
        further=None if loss is None else loss_parameters(loss, model),
        head=head,
        head_lr_multiplier=config.head_factor(steps=1),  # Training has replaced `auto` by now.
    )
    if owned is not None:
        stand_ins = {id(param): owned[name] for name, param in model.named_parameters()}
        groups = [{**group, "params": [stand_ins.get(id(p), p) for p in group["params"]]} for group in groups]
    given = {id(param) for group in groups for param in group["params"]}
    optimizer = config.build(groups)
    require_steppable(config, optimizer, sharded=False)
    _follow_schedule(config, optimizer, given)
    stepper = with_masters(optimizer)
    if isinstance(stepper, MasterWeights):
        stepper.code = config.code
    stepper.clip_norm = config.clip_norm or stepper.clip_norm
    stepper.clip_tensor_norm = config.clip_tensor_norm or stepper.clip_tensor_norm
    return stepper


def _follow_schedule(config: OptimizerConfig, optimizer: torch.optim.Optimizer, given: set[int]) -> None:
    """A factory may regroup the parameters. A group then keeps its rate's ratio to `optimizer.lr`."""
    held = {id(param) for group in optimizer.param_groups for param in group["params"]}
    if held != given:
        raise config.code.error(
            f"must optimize the {len(given)} parameters that it is given, but leaves out "
            f"{len(given - held)} and adds {len(held - given)}. For fewer, use model.freeze."
        )
    for group in optimizer.param_groups:
        rate, multiplier = group.get("lr"), group.get("lr_multiplier", 1.0)
        if config.lr and rate is not None and float(rate) != config.lr * multiplier:
            group["lr_multiplier"] = float(rate) / config.lr


def require_steppable(config: OptimizerConfig, optimizer: torch.optim.Optimizer, sharded: bool) -> None:
    if reason := abilities.why_not_steppable(optimizer):
        raise config.code.error(f"{reason}, which the trainer cannot give it. Choose another optimizer.")
    if sharded and not abilities.works_on_shards(optimizer):
        raise config.code.error(
            "may need whole tensors, and a sharded strategy gives each rank a part of each. "
            "Use distributed.strategy=ddp, or an elementwise optimizer such as adamw or lion."
        )
