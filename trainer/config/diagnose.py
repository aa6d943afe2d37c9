"""The config of `diagnose`: that of `train`, or a checkpoint's under the given overrides."""

from dataclasses import dataclass, field, fields
from typing import Any

from trainer.config.after_training import on_top
from trainer.config.schema import Count, Natural, parse
from trainer.config.train import TrainConfig, parse_train_config


@dataclass(frozen=True)
class Effort:
    batches: Count = 2
    trials: Count = 60
    timed_steps: Natural = 5
    autocast: bool | None = None


@dataclass(frozen=True)
class DiagnoseConfig:
    checkpoint: str | None = None
    diagnose: Effort = field(default_factory=Effort)
    overridden: tuple[str, ...] = ()  # the keys and groups that the command line names
    stated: tuple[str, ...] | None = None  # those, and the keys in the user's config file
    targets: str | tuple[str, ...] = ()


def split(values: dict[str, Any]) -> tuple[DiagnoseConfig, dict[str, Any]]:
    """The command's own keys, and the values of the training config."""
    own = {each.name: values[each.name] for each in fields(DiagnoseConfig) if each.name in values}
    return parse(DiagnoseConfig, own), {key: value for key, value in values.items() if key not in own}


def on_top_of(trained: TrainConfig, composed: dict[str, Any], overridden: tuple[str, ...]) -> TrainConfig:
    if "experiment" in overridden:
        return parse_train_config(composed)
    return parse_train_config(
        on_top(trained, composed, [key for key in overridden if key.split(".")[0] != "model"])
    )
