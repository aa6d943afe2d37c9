"""The commands as Python functions, which raise instead of exiting."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra

from trainer.commands import CONFIG_DIR, Origin, cli, config_files, hydra_errors, open_keys
from trainer.commands import train as train_command
from trainer.config.train import TrainConfig
from trainer.runtime import environment
from trainer.runtime.errors import UserError, exhausted
from trainer.runtime.literals import for_override


@environment.recording()
def train(*overrides: str, config: str | os.PathLike[str] | None = None) -> dict[str, Any]:
    """Train as `ampclas train` does with these overrides, and return what summary.json holds.

    `config` is a YAML file of your own. A mistake raises `UserError`, and Ctrl-C saves the run and then
    raises `KeyboardInterrupt`.
    """
    for override in overrides:
        if not isinstance(override, str) or override.startswith("-"):
            raise UserError(f"Give each override as text, such as 'train.epochs=3', not {override!r}.")
    values = _composed(cli.all_for_hydra("train", overrides), config)
    file = []
    if config is not None:
        file = [f"--config-dir={Path(config).parent}", f"--config-name={Path(config).name}"]
    os.environ["AMPCLAS_OVERRIDES"] = json.dumps([*file, *overrides])  # for the run's record
    try:
        return train_command.main(values)
    except (MemoryError, RuntimeError, OSError) as error:
        if explained := exhausted(error, "Lower train.batch_size or data.image_size."):
            raise explained from error
        raise
    finally:
        os.environ.pop("AMPCLAS_OVERRIDES", None)


def training_config(*overrides: str) -> TrainConfig:
    """The config that `train` would start a new run with."""
    values = _composed(cli.all_for_hydra("train", overrides), None)
    del values["overridden"]
    return open_keys.training_config(values, values.get("stated"))


def _composed(overrides: list[str], file: str | os.PathLike[str] | None) -> dict[str, Any]:
    path = CONFIG_DIR / "train.yaml" if file is None else Path(file).expanduser().resolve()
    if not path.is_file():
        raise UserError(f"config: there is no file {path}.")
    config_files.install()
    ours = f"hydra.searchpath=[{for_override(f'file://{CONFIG_DIR}')}]"
    with (
        _callers_hydra_set_aside(),
        initialize_config_dir(str(path.parent), version_base="1.3"),
        hydra_errors.explained("train", overrides),
    ):
        values = cli.plain_values(compose(path.name, overrides if file is None else [*overrides, ours]))
    origin = Origin(cli.overridden_keys(overrides), path.name, [path.parent])
    if file and path.stem == "train":  # The user's own file of that name is complete, as any other is.
        return open_keys.with_stated_keys(values, origin)
    return train_command.with_origin(values, origin)


@contextlib.contextmanager
def _callers_hydra_set_aside() -> Iterator[None]:
    """Hydra is a singleton, and the caller may be a Hydra program too."""
    theirs, GlobalHydra.instance().hydra = GlobalHydra.instance().hydra, None
    try:
        yield
    finally:
        GlobalHydra.instance().hydra = theirs
