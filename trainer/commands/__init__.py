"""The commands. To add one, put a module here with a `COMMAND` and a `main`, and its YAML file in configs/.

`main(values)` takes the composed config as a dict, and checks it before it imports torch.
"""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel holds the configs inside the package, and a checkout beside it.
CONFIG_DIR = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


class Origin(NamedTuple):
    """What a composed config was made from."""

    overridden: list[str]  # the keys and groups that the overrides name
    config_name: str
    config_folders: list[Path]


@dataclass(frozen=True)
class Command:
    """What the command line must know about a command."""

    purpose: str  # its line in `ampclas --help`
    batch_size_key: str = "train.batch_size"  # what to lower when memory runs out
    run_key: str = "checkpoint"  # If this key names a run, overrides may name any key of that run's config.
    path_lists: tuple[str, ...] = ()  # keys that hold a list of paths, which may be typed without quotes
    added_keys: tuple[str, ...] = ()  # those that it has beside the keys of `train`
    with_origin: Callable[[dict[str, Any], Origin], dict[str, Any]] | None = None  # amends the values
    uses_hydra: bool = True  # Otherwise it has no YAML file, and `main` takes the arguments as typed.


def module_of(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")


def find(name: str) -> Command | None:
    if name not in _module_names():
        return None
    return getattr(module_of(name), "COMMAND", None)


def every() -> dict[str, Command]:
    return {name: command for name in _module_names() if (command := find(name))}


def _module_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]
