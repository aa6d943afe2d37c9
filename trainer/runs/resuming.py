"""Compares a run's config with that of the checkpoint which it continues."""

import dataclasses
import logging
from typing import Any

from trainer.config.amp import AmpConfig
from trainer.config.schema import flattened, to_plain
from trainer.config.train import TrainConfig
from trainer.data.images import reading_of
from trainer.evaluation import two_classes
from trainer.runs import migrations
from trainer.runs.checkpoint import Checkpoint
from trainer.runtime.errors import UserError, first_few

log = logging.getLogger(__name__)

# The lists below hold keys, or the starts of keys.
# These change where and how fast a run goes, or how it began.
_HARMLESS = """
    output_dir resume profile device model.pretrained distributed.timeout distributed.find_unused_parameters
    eval.thumbnails eval.target_recall eval.target_specificity eval.positive_class data.workers
    data.max_unreadable train.log_every train.checkpoint_every train.tensorboard train.keep_freed_memory
    train.on_out_of_memory train.cuda_graphs model.trial model.definition
""".split()
# These say what is learnt, so weights from before a change of theirs are the result of another experiment.
_RECIPE = """
    seed optimizer. schedule. loss. distill.weight distill.temperature model.freeze train.ema_
    distill.once distill.features data.train_transforms data.mix. data.sampler data.multi_scale
""".split()
# These adapt a run to its machine or its data. Its best weights stay, but a finished run has no use for them.
_CIRCUMSTANCES = """
    amp. distributed. distill. loss.class_weights data.args data._target_ data.fast_decode
    train.batch_size train.accumulate train.drop_last train.compile train.activation_checkpointing
    train.micro_batch
""".split()
_SCORING = """
    amp. loss. eval.metrics eval.normal_class eval.unit eval.by eval.calibrate data.eval_transforms data.cache
    train.tf32
""".split()
_MODEL_KEYS_THAT_MAY_DIFFER = ("pretrained", "freeze", "definition", "trial")


def require_same_run(checkpoint: Checkpoint, config: TrainConfig, classes: list[str]) -> None:
    if "scaler" not in checkpoint.state:
        raise UserError(f"resume: {checkpoint.path} holds only weights. Give the run folder instead.")
    if not migrations.have_the_same_classes(checkpoint.classes, classes, config.multilabel):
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
        values |= {f"data.{key}": value for key, value in reading_of(run.data)._asdict().items()}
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


def with_choices(checkpoint: Checkpoint, config: TrainConfig) -> TrainConfig:
    """With what the run chose for its head's rate, its memory and compiling, where the config is open."""
    saved, given = checkpoint.config.train, config.train
    if config.optimizer.head_lr_multiplier == "auto":
        factor = checkpoint.config.optimizer.head_lr_multiplier
        config = dataclasses.replace(
            config, optimizer=dataclasses.replace(config.optimizer, head_lr_multiplier=factor)
        )
    if given.micro_batch is None and saved.micro_batch:
        config = config.with_train(micro_batch=saved.micro_batch)
    # Whether compiling pays depends on the run's length.
    same_length = all(
        getattr(given, key) == getattr(saved, key) for key in ("epochs", "max_steps", "minutes")
    )
    if given.compile == "auto" and checkpoint.state["chose_compile"] and same_length:
        config = config.with_train(compile=saved.compile)
    return config


def require_a_step_left(
    checkpoint: Checkpoint, config: TrainConfig, images: str | None, auto_dtype: bool
) -> None:
    """For a run that has no step left. Its score would be credited to settings that never trained it.

    `images` is the fingerprint of today's training images.
    """
    # A last evaluation that failed may need less memory, or another precision.
    keys = _RECIPE if checkpoint.state["evaluation_due"] else [*_RECIPE, *_CIRCUMSTANCES]
    before, now = _settings(checkpoint, config, keys)
    if auto_dtype and "amp.dtype" in before:  # The command is the same, and only the machine is another.
        now["amp.dtype"] = before["amp.dtype"]
    changes = _changes(before, now)
    if checkpoint.state["training_images"] not in (None, images):
        changes = changes or "the training images or their labels have changed"
    if changes:
        raise UserError(
            f"resume: this run is finished, so nothing would be trained, but {changes}. "
            "To train on, raise what ended it: train.epochs, train.max_steps, train.minutes or "
            "train.early_stopping. "
            "To start again, choose a new output_dir."
        )


def has_another_recipe(checkpoint: Checkpoint, config: TrainConfig) -> bool:
    before, now = _settings(checkpoint, config, _RECIPE)
    # Balanced class weights follow the count of images.
    return any(before.get(key) != now.get(key) for key in before | now if key != "loss.class_weights")


def scores_otherwise(checkpoint: Checkpoint, config: TrainConfig) -> bool:
    """Whether the same weights could get another score on the same images."""
    is_sided = not {config.monitor, *config.eval.metrics}.isdisjoint(two_classes.METRICS)
    has_other_sides = is_sided and config.eval.positive_class != checkpoint.config.eval.positive_class
    return has_other_sides or bool(_changes(*_settings(checkpoint, config, _SCORING)))


def warn_of_changes(checkpoint: Checkpoint, config: TrainConfig) -> None:
    """An override that was forgotten would otherwise change the run unnoticed."""
    if changes := _changes(*_settings(checkpoint, config, [""])):
        log.warning(f"Settings differ from the checkpoint's: {changes}.")


def _settings(checkpoint: Checkpoint, config: TrainConfig, keys: list[str]) -> list[dict[str, Any]]:
    """The checkpoint's values of these keys, and then the config's."""
    return [
        {
            key: value
            for key, value in flattened(to_plain(run.spelled_out(len(checkpoint.classes)))).items()
            if key.startswith(tuple(keys)) and not key.startswith(tuple(_HARMLESS))
        }
        for run in (checkpoint.config, config)
    ]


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
