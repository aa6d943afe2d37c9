"""The commands as Python functions, which raise instead of exiting."""

import contextlib
import json
import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig, OmegaConf

from trainer import commands
from trainer.commands import CONFIG_DIR, Origin, arguments, cli, config_files, hydra_errors, open_keys
from trainer.commands.arguments import PathLike, Setting, overrides_for
from trainer.config.train import TrainConfig
from trainer.config.yaml_files import read_yaml
from trainer.runs import folders
from trainer.runtime import clock, environment
from trainer.runtime.errors import UserError, log_once
from trainer.runtime.files import to_json
from trainer.runtime.literals import for_override

SavedRun = PathLike | dict[str, Any]  # a folder, a checkpoint file, or the summary that `train` returned


@clock.running()
@environment.recording()
def train(*settings: Setting, config: PathLike | None = None, table: Any = None) -> dict[str, Any]:
    """Train as `ampclas train` does, and return what summary.json holds.

    A setting is an override such as "train.epochs=3", a mapping of dotted or nested keys, or the path of a
    folder of images. `config` is a YAML file of your own. `table` is a pandas DataFrame with the columns
    `path` and `label`, or those of `data.columns`, and is stored in the run's folder.

    A mistake raises `UserError`, and Ctrl-C saves the run and then raises `KeyboardInterrupt`.
    """
    return _on_data("train", settings, config, table)


@environment.recording()
def check_data(*settings: Setting, config: PathLike | None = None, table: Any = None) -> dict[str, Any]:
    """Check the data that `train` would read with these arguments, and return what check_data.json holds."""
    return _on_data("check_data", settings, config, table)


@environment.recording()
def evaluate(run: SavedRun, *settings: Setting) -> dict[str, Any]:
    """Score a run as `ampclas eval` does, and return what its summary.json holds."""
    return _run("eval", _overrides({"checkpoint": _path_of(run)}, *settings))


@environment.recording()
def export(run: SavedRun, *settings: Setting) -> dict[str, Any]:
    """Export a run as `ampclas export` does, and return what model.json holds, with the `output_dir`."""
    return _run("export", _overrides({"checkpoint": _path_of(run)}, *settings))


@clock.running()
@environment.recording()
def shrink(run: SavedRun, *settings: Setting) -> dict[str, Any]:
    """Distil a run into a small model as `ampclas shrink` does, and return what its summary.json holds."""
    return _run("shrink", _overrides({"checkpoint": _path_of(run)}, *settings))


@environment.recording()
def compare(*runs_and_settings: SavedRun | Sequence[SavedRun] | Setting) -> dict[str, Any]:
    """Compare runs, given one by one or as a list, and return what compare.json holds."""
    runs: list[Any] = []
    settings: list[Any] = []
    for each in runs_and_settings:
        if isinstance(each, list | tuple):
            runs += each
        else:
            is_a_run = arguments.is_a_path(each) or (isinstance(each, dict) and "status" in each)
            (runs if is_a_run else settings).append(each)
    return _run("compare", _overrides({"runs": list(map(_path_of, runs))}, *settings))


def training_config(*overrides: str) -> TrainConfig:
    """The config that `train` would start a new run with."""
    values = _values("train", overrides, None)
    del values["overridden"]
    return open_keys.training_config(values, values.get("stated"))


def _path_of(run: SavedRun) -> PathLike:
    path = run.get("output_dir") if isinstance(run, dict) else run
    if not isinstance(path, str | os.PathLike):
        raise UserError(f"Give a run as its path, or as the summary that train returned, not {run!r:.80}.")
    return path


def _overrides(*settings: Setting) -> list[str]:
    """For the commands that take no config file."""
    overrides, file, root = arguments.read(settings, None)
    if file:
        raise UserError(f"{file}: only train and check_data take a config file.")
    return overrides + overrides_for({"data.root": root} if root else {})


def _on_data(
    command: str, settings: Sequence[Setting], config: PathLike | None, table: Any
) -> dict[str, Any]:
    overrides, file, root = arguments.read(settings, config)
    keys = set(cli.overridden_keys(overrides))
    is_open = not file and keys.isdisjoint({"data", "experiment"})
    keeps_its_data = is_open and cli.names_a_run("train", overrides)  # as a resumed run does
    if root:
        kind = ["data=folder"] if is_open and table is None and not keeps_its_data else []
        overrides = [*kind, *overrides_for({"data.root": root}), *overrides]
    if table is None:
        return _run(command, overrides, file)
    if "data.train_list" in keys:
        raise UserError("data.train_list: table= takes its place. Keep one.")

    from trainer.commands.frames import Frame

    frame = Frame(table)
    if not keeps_its_data:
        overrides = _for_a_list(command, overrides, file)
    draft = _values(command, overrides, file)
    if not keeps_its_data:
        overrides = [*overrides_for(frame.settings(draft["data"])), *overrides]
    if command == "check_data":
        with tempfile.TemporaryDirectory() as scratch, frame.stored(scratch) as stored:
            return _run(command, overrides + overrides_for({"data.train_list": stored.resolve()}), file)
    folder = folders.for_training(draft["output_dir"], draft["resume"])[0]
    with frame.stored(folder) as stored:
        place = {"data.train_list": stored.resolve()} | ({} if folder else {"output_dir": stored.parent})
        return _run(command, overrides + overrides_for(place), file)


def _for_a_list(command: str, overrides: list[str], file: Path | None) -> list[str]:
    """With `data=list`, whose paths start from the working folder unless a root is given."""
    # A file without Hydra's list of defaults, such as a run's config.yaml, has no groups to choose from.
    if not (file and file.is_file()) or "defaults" in (read_yaml(file) or {}):
        overrides = ["data=list", *overrides]
    with _composed(command, overrides, file) as composed:
        if (name := OmegaConf.select(composed, "data.name")) != "list":
            raise UserError(f"data: table= needs data=list, but this is data={name}. Keep one.")
        lacks_a_root = OmegaConf.select(composed, "data.root") is None
    return overrides + overrides_for({"data.root": Path.cwd()} if lacks_a_root else {})


def _run(command: str, overrides: list[str], file: Path | None = None) -> dict[str, Any]:
    # Without ipywidgets, importing timm warns of a kind of bar that we do not use.
    warnings.filterwarnings("ignore", "IProgress not found")
    log_once.cache_clear()  # Each call says what a command of its own would say.
    values = _values(command, overrides, file)
    if command in ("train", "shrink"):  # for the run's record
        os.environ["AMPCLAS_COMMAND"] = command
        flags = [f"--config-dir={file.parent}", f"--config-name={file.name}"] if file else []
        os.environ["AMPCLAS_OVERRIDES"] = json.dumps([*flags, *overrides])
    try:
        # As in the command's file, a tuple becomes a list and NaN becomes None.
        return json.loads(to_json(commands.module_of(command).main(values)))
    except (MemoryError, RuntimeError, OSError) as error:
        if explained := cli.as_user_error(error, command):
            raise explained from error
        raise
    finally:
        os.environ.pop("AMPCLAS_OVERRIDES", None)
        os.environ.pop("AMPCLAS_COMMAND", None)


def _values(command: str, overrides: Sequence[str], file: Path | None) -> dict[str, Any]:
    """What the command's `main` takes."""
    with _composed(command, overrides, file) as composed:
        values = cli.plain_values(composed)
    path = _config_path(command, file)
    origin = Origin(cli.overridden_keys(cli.all_for_hydra(command, overrides)), path.name, [path.parent])
    if not (with_origin := commands.module_of(command).COMMAND.with_origin):
        return values
    if file and path.stem == "train":  # The user's own file of that name is complete, as any other is.
        return open_keys.with_stated_keys(values, origin)
    return with_origin(values, origin)


def _config_path(command: str, file: Path | None) -> Path:
    path = CONFIG_DIR / f"{command}.yaml" if file is None else file.resolve()
    if not path.is_file():
        raise UserError(f"config: there is no file {path}.")
    return path


@contextlib.contextmanager
def _composed(command: str, typed: Sequence[str], file: Path | None) -> Iterator[DictConfig]:
    """Yields the config. An error in reading it is explained too."""
    path, overrides = _config_path(command, file), cli.all_for_hydra(command, typed)
    config_files.install()
    ours = f"hydra.searchpath=[{for_override(f'file://{CONFIG_DIR}')}]"
    with (
        _callers_hydra_set_aside(),
        initialize_config_dir(str(path.parent), version_base="1.3"),
        hydra_errors.explained(command, overrides),
    ):
        yield compose(path.name, overrides if file is None else [*overrides, ours])


@contextlib.contextmanager
def _callers_hydra_set_aside() -> Iterator[None]:
    """Hydra is a singleton, and the caller may be a Hydra program too."""
    theirs, GlobalHydra.instance().hydra = GlobalHydra.instance().hydra, None
    try:
        yield
    finally:
        GlobalHydra.instance().hydra = theirs
