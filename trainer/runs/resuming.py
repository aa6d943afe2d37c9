"""Compares a run's config with that of the checkpoint which it continues."""

import dataclasses
import logging
from typing import Any

from trainer.config.amp import AmpConfig
from trainer.config.schema import flattened, to_plain
from trainer.config.train import TrainConfig
from trainer.runs import migrations
from trainer.runs.checkpoint import Checkpoint
from trainer.runtime.errors import UserError, first_few

log = logging.getLogger(__name__)

# These change where and how fast a run goes, or how it began, but not what it learns from here on.
_HARMLESS = """
    output_dir resume profile device model.pretrained distributed.timeout distributed.find_unused_parameters
    eval.thumbnails eval.target_recall eval.positive_class data.workers data.max_unreadable
    train.log_every train.checkpoint_every train.tensorboard train.keep_freed_memory
""".split()
_MODEL_KEYS_THAT_MAY_DIFFER = ("pretrained", "freeze", "definition")


def require_same_run(checkpoint: Checkpoint, config: TrainConfig, classes: list[str]) -> None:
    if "scaler" not in checkpoint.state:
        raise UserError(f"resume: {checkpoint.path} holds only weights. Give the run folder instead.")
    were_numbered = migrations.were_only_numbered(checkpoint.classes, classes, config.multilabel)
    if classes != checkpoint.classes and not were_numbered:
        raise UserError(
            f"resume: the classes differ from those of {checkpoint.path}: "
            f"{_class_difference(checkpoint.classes, classes)}. "
            "To start from its weights, use model.pretrained."
        )

    def fixed(run: TrainConfig) -> dict[str, Any]:
        model = {k: v for k, v in to_plain(run.model).items() if k not in _MODEL_KEYS_THAT_MAY_DIFFER}
        return {
            **flattened(model, "model."),
            "optimizer": run.optimizer.code.target,
            "eval.monitor": run.monitor,
        }

    before, now = fixed(checkpoint.config), fixed(config)
    for key in ("image_size", "mean", "std"):
        if (given := getattr(config.data, key)) is not None:
            saved = getattr(checkpoint.config.data, key)
            given = (given,) if isinstance(given, int) else given
            before[f"data.{key}"], now[f"data.{key}"] = saved, given * (len(saved) // len(given))
    for values, run in ((before, checkpoint.config), (now, config)):
        values["data.intensity_range"] = run.data.intensity_range
    before["data.channels"] = checkpoint.preprocessing.channels
    now["data.channels"] = config.data.stated_channels or before["data.channels"]
    if changes := _changes(before, now):
        raise UserError(f"resume: {changes}. Repeat the overrides that {checkpoint.path} was trained with.")


def with_heals(checkpoint: Checkpoint, given: AmpConfig, dtype: str) -> AmpConfig:
    """The `given` section with the run's heals, which a repeat of the first command would otherwise undo."""
    saved, plain = checkpoint.config.amp, to_plain(given)
    if (given.level, dtype) != (saved.level, saved.dtype):
        return given
    unhealed = checkpoint.state["unhealed"]
    healed = {key: getattr(saved, key) for key, value in unhealed.items() if plain[key] == value}
    if healed:
        log.info(f"{', '.join(f'amp.{key}' for key in healed)}: the run keeps what it was healed with.")
    return dataclasses.replace(given, **healed)


def warn_of_changes(checkpoint: Checkpoint, config: TrainConfig) -> None:
    """An override that was forgotten would otherwise change the run unnoticed."""
    before, now = (
        {
            key: value
            for key, value in flattened(to_plain(run.spelled_out(len(checkpoint.classes)))).items()
            if key not in _HARMLESS
        }
        for run in (checkpoint.config, config)
    )
    if changes := _changes(before, now):
        log.warning(f"Settings differ from the checkpoint's: {changes}.")


def _changes(before: dict[str, Any], now: dict[str, Any]) -> str:
    changed = [key for key in before | now if before.get(key) != now.get(key)]
    return "; ".join(f"{key} was {before.get(key)} and is {now.get(key)}" for key in changed)


def _class_difference(before: list[str], now: list[str]) -> str:
    differences = []
    for what, names in (("added", set(now) - set(before)), ("removed", set(before) - set(now))):
        if names:
            differences.append(f"{what} {first_few(list(map(repr, sorted(names))))}")
    if differences:
        return "; ".join(differences)
    for index, (old, new) in enumerate(zip(before, now, strict=False)):
        if old != new:
            return f"class {index} was {old!r} and is {new!r}"
    return f"there were {len(before)} and are {len(now)}"
