"""What is taken from timm: its optimizers by name, and its grouping of a model into layers."""

import types
from typing import Any

import timm.optim
from torch import nn
from torch.optim import Optimizer

from trainer.runtime.errors import UserError, suggest
from trainer.runtime.user_code import UserCode


def timm_optimizer(
    code: UserCode, groups: Any, lr: float, weight_decay: float, args: dict[str, Any]
) -> Optimizer:
    """Build the optimizer `code.target`, a name that `timm.optim.create_optimizer_v2` knows."""
    known = [str(name) for name in timm.optim.list_optimizers()]
    if (name := code.target.lower().removeprefix("lookahead_")) not in known:
        way_out = suggest(name, known) or " timm.optim.list_optimizers() has the names."
        raise UserError(f"{code.key}: timm has no {code.target!r}.{way_out}")
    with code.running():
        optimizer = timm.optim.create_optimizer_v2(groups, code.target, lr, weight_decay, **args)
    # timm silently drops these arguments where it thinks that an optimizer has no use for them.
    info = timm.optim.get_optimizer_info(name)
    for key, taken in (("eps", info.has_eps), ("betas", info.has_betas), ("momentum", info.has_momentum)):
        if key in args and not taken:
            raise UserError(f"optimizer.args.{key}: timm does not pass it to {code.target}. Leave it out.")
    return optimizer


def layer_factors(model: nn.Module, decay: float) -> dict[int, float]:
    """Maps each trainable parameter's id to `decay` ** (the number of layers after its own)."""
    grouped: Any = model
    if not hasattr(model, "group_matcher") and not getattr(model, "pretrained_cfg", {}).get("classifier"):
        # timm then counts twelve parameters to a layer, once it is told which are the head's.
        last = [name for name, _ in model.named_parameters()][-1]
        head = {"classifier": last[: last.rfind(".") + 1] or last}
        grouped = types.SimpleNamespace(named_parameters=model.named_parameters, pretrained_cfg=head)
    groups = timm.optim.param_groups_layer_decay(grouped, layer_decay=decay)
    return {id(param): group["lr_scale"] for group in groups for param in group["params"]}
