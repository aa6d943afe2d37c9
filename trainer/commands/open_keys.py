"""Tells the keys that the user has set from those left open, which pretrained weights may then fill in."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from trainer.commands import CONFIG_DIR, Origin
from trainer.config.after_training import on_top
from trainer.config.schema import flattened
from trainer.config.train import TrainConfig, parse_train_config
from trainer.config.transforms import Letterbox, RandomZoom, Resize
from trainer.config.trust import Trust, teacher_of
from trainer.config.yaml_files import read_yaml
from trainer.paddleclas.draft import group_option
from trainer.runs import folders
from trainer.runtime.errors import UserError

if TYPE_CHECKING:
    from trainer.runs.opening import SavedRun

_DEFAULT_MODEL = "small_cnn"


def with_stated_keys(values: dict[str, Any], origin: Origin) -> dict[str, Any]:
    """`values` with a list of the keys that the overrides or the user's config file name."""
    names = [origin.config_name, *(f"{origin.config_name}{suffix}" for suffix in (".yaml", ".yml"))]
    files = (folder / name for folder in origin.config_folders for name in names)
    file = next((each for each in files if each.is_file()), None)
    written = read_yaml(file) if file and file.parent != CONFIG_DIR else None
    in_the_file = flattened({str(key): value for key, value in (written or {}).items()})
    return values | {"stated": [*origin.overridden, *in_the_file]}


def training_config(values: dict[str, Any], stated: Sequence[str] | None) -> TrainConfig:
    """The config for `values`, with what its pretrained weights bring, and what a resumed run keeps.

    `stated` is the list that `with_stated_keys` adds. Values without one, as a rank is sent, are complete.
    """
    config = parse_train_config({key: value for key, value in values.items() if key != "stated"})
    if stated is None:
        return config
    usual = {"data": group_option(CONFIG_DIR, "data", config.data.name)}
    usual["model"] = group_option(CONFIG_DIR, "model", _DEFAULT_MODEL)
    defaults, given = flattened(usual), flattened(values)

    def is_chosen(key: str) -> bool:
        # A preset or an experiment states no key, but shows in a value that is not the default.
        is_changed = key in given and (key not in defaults or given[key] != defaults[key])
        return is_changed or key in stated or (key == "model.source" and "model" in stated)

    if config.train.minutes and config.train.fill_minutes is None:
        config = config.with_train(fill_minutes=not {"train.epochs", "train.max_steps"} & {*stated})
    resumed = resumed_run(config)
    if config.model.pretrained or config.distill.model:
        from trainer.engine import inheriting

        card = inheriting.card_of_run(resumed) if resumed else None
        config = inheriting.completed(config, is_chosen, Trust.of(values), card)
    open_names: set[str] = set()
    if config.data.stated_channels is not None:  # A built-in data set has transforms of its own.
        open_names = {
            name for name in ("train_transforms", "eval_transforms") if not is_chosen(f"data.{name}")
        }
    config = _with_one_letterbox(config, open_names)
    return _with_former_defaults(config, resumed.config, open_names) if resumed else config


def names_data_or_a_model(keys: Sequence[str]) -> bool:
    return any(key.partition(".")[0] in ("data", "model") for key in keys)


def with_keys_given_again(config: TrainConfig, values: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    """A length that is given again takes the place of the run's own, however that was set."""
    merged = on_top(config, values, keys)
    if "train.epochs" in keys and "train.max_steps" not in keys:
        merged["train"]["max_steps"] = None
    if {"train.epochs", "train.max_steps"} & {*keys} and "train.minutes" not in keys:
        merged["train"] |= {"minutes": None, "fill_minutes": None}
    return merged


def on_top_of(run: SavedRun, values: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    """The config of a run that is resumed, with the `values` of the `keys` that are given again."""
    merged = with_keys_given_again(run.config, values, keys)
    config = parse_train_config(merged)
    run.require_trusted(config, teacher_of(config.distill, values["distill"]))
    run.require_paths(config)
    return merged


def resumed_run(config: TrainConfig) -> SavedRun | None:
    source = folders.for_training(config.output_dir, config.resume)[1] if config.resume else None
    if not source:
        return None

    from trainer.runs.checkpoint import DamagedCheckpointError
    from trainer.runs.opening import open_run

    try:
        return open_run(source, "resume", sections=(), preferred="last")
    except DamagedCheckpointError as error:
        previous = error.path.with_stem("previous")
    with contextlib.suppress(UserError):  # `fit` says what to do about a run that cannot be read.
        return open_run(previous, "resume", sections=())
    return None


def _with_one_letterbox(config: TrainConfig, open_names: set[str]) -> TrainConfig:
    """A letterbox in one list of transforms fills the other, so that both show things in the same shape."""
    data = config.data
    for name, own, other in (
        ("train_transforms", data.train_transforms, data.eval_transforms),
        ("eval_transforms", data.eval_transforms, data.train_transforms),
    ):
        letterboxes = [step for step in other if isinstance(step, Letterbox)]
        # A list that pretrained weights have brought is theirs to keep.
        if letterboxes and name in open_names and own in ((RandomZoom(),), (Resize(),)):
            return _with_transforms(config, name, tuple(letterboxes[-1:]))
    return config


def _with_former_defaults(config: TrainConfig, recorded: TrainConfig, open_names: set[str]) -> TrainConfig:
    """A run of an earlier release goes on with the defaults that it began with."""
    from trainer.runs.migrations import FORMER_TRANSFORMS

    for name in open_names:
        if getattr(recorded.data, name) == FORMER_TRANSFORMS[name]:
            config = _with_transforms(config, name, FORMER_TRANSFORMS[name])
    return config


def _with_transforms(config: TrainConfig, name: str, steps: Any) -> TrainConfig:
    return dataclasses.replace(config, data=dataclasses.replace(config.data, **{name: steps}))
