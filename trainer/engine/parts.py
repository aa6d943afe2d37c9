"""Builds the loss, the optimizer and the schedule from their config sections."""

import logging

from torch import Tensor, nn

from trainer import losses, optim
from trainer.config import recipe
from trainer.config.schema import to_plain
from trainer.runtime.errors import UserError

log = logging.getLogger(__name__)

_OPTIMIZERS = {"adamw": optim.AdamW, "momentum": optim.Momentum, "rmsprop": optim.RMSProp}


def build_loss(config: recipe.LossConfig, classes: int, labels: Tensor | None = None) -> nn.Module:
    """`labels` are those of a whole split, for a loss that weighs each by its rarity."""
    terms = [(term.weight, _loss_term(term, classes, labels)) for term in recipe.loss_terms(config)]
    return terms[0][1] if [weight for weight, _ in terms] == [1] else losses.WeightedSum(terms)


def _loss_term(config: recipe.LossTerm, classes: int, labels: Tensor | None) -> nn.Module:
    settings = to_plain(config)
    del settings["name"], settings["weight"]
    for key in ("class_weights", "pos_weight"):
        if settings.get(key) is not None and len(settings[key]) != classes:
            raise UserError(f"loss.{key}: got {len(settings[key])} values for {classes} classes.")
    if config.name == "cross_entropy":
        return losses.CrossEntropy(**settings)
    if config.name == "asymmetric":
        return losses.Asymmetric(**settings)
    if settings.pop("weight_by_rarity", False):
        settings["positive_shares"] = _positive_shares(labels, classes)
    return losses.BinaryCrossEntropy(logits=config.name == "bce", **settings)


def _positive_shares(labels: Tensor | None, classes: int) -> list[float]:
    if labels is None:
        return [0.5] * classes
    counts = labels.bincount(minlength=classes) if labels.dim() == 1 else labels.sum(0)
    return (counts / len(labels)).tolist()


def build_optimizer(
    config: recipe.OptimizerConfig, model: nn.Module, owned: dict[str, Tensor] | None = None
) -> optim.MultiPrecisionOptimizer:
    """With `owned`, it is one of several ranks': it steps those tensors, and clipping is done for it."""
    settings = to_plain(config)
    groups = optim.parameter_groups(
        model,
        config.lr,
        decay_norms_and_biases=settings.pop("decay_norms_and_biases"),
        no_decay=settings.pop("no_decay"),
        no_decay_if_present=settings.pop("no_decay_if_present"),
        lr_multipliers=dict(settings.pop("lr_multipliers")),
    )
    if owned is not None:
        del settings["clip_norm"], settings["clip_tensor_norm"]
        stand_ins = {id(param): owned[name] for name, param in model.named_parameters()}
        groups = [
            {**group, "params": [stand_ins[id(param)] for param in group["params"]]} for group in groups
        ]
    return _OPTIMIZERS[settings.pop("name")](groups, **settings)


def build_schedule(
    config: recipe.ScheduleConfig, lr: float, total_steps: int, steps_per_epoch: int
) -> optim.Schedule:
    settings = to_plain(config)
    epochs, steps = settings.pop("warmup_epochs"), settings.pop("warmup_steps")
    warmup = round(epochs * steps_per_epoch) if steps is None else steps
    if warmup >= total_steps:
        log.info(
            f"schedule: a warm-up of {warmup} steps would fill this run, so it lasts {total_steps // 10}."
        )
        warmup = total_steps // 10
    if settings.get("min_lr", 0) > lr:
        raise UserError(f"schedule.min_lr: {settings['min_lr']} is above optimizer.lr, which is {lr}.")
    return optim.Schedule(
        lr=lr, total_steps=total_steps, steps_per_epoch=steps_per_epoch, warmup_steps=warmup, **settings
    )
