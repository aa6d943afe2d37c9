"""Tells the keys that the user has set from those left open, which pretrained weights may then fill in."""

from collections.abc import Sequence
from typing import Any

from trainer.commands import CONFIG_DIR, Origin
from trainer.config.schema import flattened
from trainer.config.train import TrainConfig, parse_train_config
from trainer.config.trust import Trust
from trainer.config.yaml_files import read_yaml
from trainer.paddleclas.draft import group_option
from trainer.runs import folders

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
    """The config for `values`, with what its pretrained weights bring.

    `stated` is the list that `with_stated_keys` adds. Values without one, as a rank is sent, are complete.
    """
    config = parse_train_config({key: value for key, value in values.items() if key != "stated"})
    if stated is None or not (config.model.pretrained or config.distill.model):
        return config

    from trainer.engine import inheriting
    from trainer.runs.checkpoint import DamagedCheckpointError
    from trainer.runs.opening import open_run

    usual = {"data": group_option(CONFIG_DIR, "data", config.data.name)}
    usual["model"] = group_option(CONFIG_DIR, "model", _DEFAULT_MODEL)
    defaults, given = flattened(usual), flattened(values)

    def is_chosen(key: str) -> bool:
        # A preset or an experiment states no key, but shows in a value that is not the default.
        is_changed = key in given and (key not in defaults or given[key] != defaults[key])
        return is_changed or key in stated or (key == "model.source" and "model" in stated)

    resumed = None
    if source := folders.for_training(config.output_dir, config.resume)[1]:
        try:
            run = open_run(source, "resume", sections=(), preferred="last")
        except DamagedCheckpointError as error:
            if not (previous := error.path.with_stem("previous")).is_file():
                raise
            run = open_run(previous, "resume", sections=())
        resumed = inheriting.card_of_run(run)
    return inheriting.completed(config, is_chosen, Trust.of(values), resumed)
