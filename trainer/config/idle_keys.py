"""Says which settings have no effect in a run, and why."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from trainer.config.amp import AmpConfig
from trainer.config.train import TrainConfig


class IdleKey(NamedTuple):
    key: str
    reason: str

    def __str__(self) -> str:
        return f"{self.key} has no effect: {self.reason}."


def _changed(section: Any, key: str, names: str, reason: str) -> Iterator[IdleKey]:
    """Each of the named fields that the user has moved from its default."""
    for field in dataclasses.fields(section):
        if field.name in names.split() and getattr(section, field.name) != field.default:
            yield IdleKey(f"{key}.{field.name}", reason)


def _idle_amp_keys(amp: AmpConfig, low: str) -> Iterator[IdleKey]:
    """`low` is what `amp.dtype` resolved to."""
    if amp.level == "O0":
        keys = "dtype custom_white_list custom_black_list fp32_modules teacher_fp32_modules"
        yield from _changed(amp, "amp", f"{keys} on_overflow max_heals", "O0 casts nothing")
    elif amp.on_overflow == "stop":
        yield from _changed(amp, "amp", "max_heals", "amp.on_overflow is stop")
    if amp.level != "O2":
        yield from _changed(amp, "amp", "use_promote", "it matters only at O2")
        yield from _changed(amp, "amp", "master_grad", "gradients are fp32 below O2")
    adaptive = "growth_factor growth_interval backoff_factor backoff_after"
    if not dataclasses.replace(amp, dtype=low).scales_loss:  # type: ignore[arg-type]
        reason = "loss scaling is off; amp.loss_scale.enabled=true turns it on"
        yield from _changed(amp.loss_scale, "amp.loss_scale", f"init dynamic {adaptive}", reason)
    elif not amp.loss_scale.dynamic:
        yield from _changed(amp.loss_scale, "amp.loss_scale", adaptive, "the scale is static")


def idle_without_validation(config: TrainConfig) -> Iterator[IdleKey]:
    yield from _changed(config.train, "train", "early_stopping", "there are no validation images")
    keys = "metrics monitor positive_class normal_class unit by thumbnails"
    yield from _changed(config.eval, "eval", keys, "there are no validation images; eval will use it")


def idle_keys(config: TrainConfig, low: str, ranks: int, on_cpu: bool) -> Iterator[IdleKey]:
    spread = config.distributed
    if ranks == 1:
        keys = "strategy offload sync_batch_norm find_unused_parameters timeout"
        yield from _changed(spread, "distributed", keys, "there is one process")
    elif spread.strategy != "ddp":
        yield from _changed(spread, "distributed", "find_unused_parameters", "it is for ddp")
    if ranks > 1 and on_cpu:
        yield from _changed(spread, "distributed", "offload", "the device is the host already")
    if ranks != spread.nproc:
        yield from _changed(spread, "distributed", "nproc", f"the launcher started {ranks}")
    yield from _idle_amp_keys(config.amp, low)
    train, mix = config.train, config.data.mix
    if on_cpu:
        yield from _changed(train, "train", "autotune tf32", "it is for a GPU")
    else:
        yield from _changed(train, "train", "keep_freed_memory", "it is for training on a CPU")
    for key in ("data", "model", "loss", "optimizer", "schedule"):
        for names, reason in getattr(config, key).idle_keys():
            yield from _changed(getattr(config, key), key, names, reason)
    if train.images_per_pass == train.batch_size:
        yield from _changed(train, "train", "micro_batch", "it holds a whole batch")
    if train.minutes is None:
        yield from _changed(train, "train", "fill_minutes", "train.minutes is not set")
    elif train.stretch:
        yield IdleKey("train.stretch", "train.minutes fits the schedule anew")
    if train.max_steps is not None:
        yield IdleKey("train.epochs", "train.max_steps sets the length of the run")
    if config.data.folds:
        yield from _changed(train, "train", "early_stopping", "a fold is scored at its last epoch")
        yield from _changed(config.eval, "eval", "calibrate", "a fold may not fit its own; use data.fold=all")
    if train.ema_decay is None:
        yield from _changed(train, "train", "ema_warmup", "train.ema_decay is not set")
    if not config.distill.enabled:
        yield from _changed(
            config.distill, "distill", "weight temperature once features", "there is no teacher"
        )
        yield from _changed(config.amp, "amp", "teacher_fp32_modules", "there is no teacher")
    elif config.distill.scores_once:
        reason = "the teacher's scores are stored, and serve as labels"
        yield from _changed(config.distill, "distill", "temperature", reason)
        yield from _changed(config.amp, "amp", "teacher_fp32_modules", reason)
        if not config.matches_features:
            yield from _changed(config.distill, "distill", "features", "a mixed image has no stored features")
    if not config.distill.checkpoint:
        yield from _changed(config.distill, "distill", "target", "distill.checkpoint is not set")
    if not (mix.mixup_alpha or mix.cutmix_alpha):
        yield from _changed(mix, "data.mix", "p", "both alphas are 0")
    if not (mix.mixup_alpha and mix.cutmix_alpha):
        yield from _changed(mix, "data.mix", "cutmix_share", "it needs both alphas")
