"""Sorts a model's parameters into groups by weight decay and learning rate."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from trainer.config.patterns import matching, select

log = logging.getLogger(__name__)

_NORM_CLASS = re.compile(r"Norm(?![a-z])|Normali[sz]ation")


def is_norm_layer(module: nn.Module) -> bool:
    """Whether the module's class is named as a norm layer, and has only per-channel parameters."""
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        return True
    named_as_one = any(_NORM_CLASS.search(kind.__name__) for kind in type(module).__mro__)
    return named_as_one and all(_is_per_channel(param) for param in module.parameters(recurse=False))


def _is_per_channel(param: Tensor) -> bool:
    return sum(size > 1 for size in param.shape) <= 1


def parameter_groups(
    model: nn.Module,
    lr: float,
    *,
    decay_norms_and_biases: bool = True,
    no_decay: Sequence[str] = (),
    lr_multipliers: Mapping[str, float] | None = None,
    no_decay_if_present: Sequence[str] = (),
    layer_decay: float | None = None,
    further: Mapping[str, Tensor] | None = None,
    head: Collection[str] = (),
    head_lr_multiplier: float = 1.0,
) -> list[dict[str, Any]]:
    """Groups of the trainable parameters. Names may be globs; the last multiplier that matches wins.

    `layer_decay` multiplies the rate once for each later layer. `further` parameters count as the last's.
    The parameters that `head` names have `head_lr_multiplier`, unless one of `lr_multipliers` matches them.
    """
    params = {**dict(model.named_parameters()), **(further or {})}
    exempt = {id(params[name]) for name in select(params, no_decay, "optimizer.no_decay")}
    for pattern in no_decay_if_present:
        if matching(list(params), [pattern, f"{pattern}.*"]):
            exempt |= {
                id(params[name]) for name in select(params, [pattern], "optimizer.no_decay_if_present")
            }
        else:
            log.info(f"optimizer.no_decay_if_present: {pattern!r} matches nothing in this model.")
    if not decay_norms_and_biases:
        norms = filter(is_norm_layer, model.modules())
        exempt |= {id(param) for norm in norms for param in norm.parameters(recurse=False)}
        exempt |= {id(param) for name, param in params.items() if param.dim() <= 1 or name.endswith(".bias")}
    multipliers = {name: head_lr_multiplier if name in head else 1.0 for name in params}
    for pattern, multiplier in (lr_multipliers or {}).items():
        multipliers |= dict.fromkeys(select(params, [pattern], "optimizer.lr_multipliers"), multiplier)
    if layer_decay is not None:
        from trainer.optim.from_timm import layer_factors

        factors = layer_factors(model, layer_decay)
        if layer_decay < 1 and set(factors.values()) <= {1.0}:
            log.info("optimizer.layer_decay has no effect: timm finds only one layer to train in this model.")
        multipliers = {
            name: multipliers[name] * factors.get(id(param), 1.0) for name, param in params.items()
        }

    groups: dict[tuple[float, bool], dict[str, Any]] = {}
    for name, param in params.items():
        if param.requires_grad:
            multiplier, undecayed = multipliers[name], id(param) in exempt
            empty = {"params": [], "lr": lr * multiplier, "lr_multiplier": multiplier}
            group = groups.setdefault((multiplier, undecayed), empty)
            group["params"].append(param)
            if undecayed:
                group["weight_decay"] = 0.0
    return list(groups.values())
