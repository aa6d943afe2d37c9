"""Turns the mappings and paths that Python callers give into the overrides of a command line."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import OmegaConf

from trainer.commands import cli
from trainer.runs import folders
from trainer.runtime import literals
from trainer.runtime.errors import UserError

PathLike = str | os.PathLike[str]
Setting = PathLike | Mapping[str, Any]

_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
# The mapping under such a key is one value. Any other mapping is a section, whose keys are set one by one.
_WHOLE = re.compile(r"\+*(data\.(where|label_map)|distill\.model|.*\.args\.[^.]+)")


def read(settings: Sequence[Setting], config: PathLike | None) -> tuple[list[str], Path | None, Path | None]:
    """The overrides, the config file and the folder of images that the `settings` give."""
    overrides: list[str] = []
    roots: list[Path] = []
    files = [] if config is None else [Path(config).expanduser()]
    for each in settings:
        if isinstance(each, Mapping):
            overrides += overrides_for(each)
        elif is_a_path(each):
            path = Path(each).expanduser()
            (files if _is_a_config(path) else roots).append(path)
        elif isinstance(each, str) and not each.startswith("-"):
            overrides.append(each)
        else:
            given = repr(each) if isinstance(each, str) else type(each).__name__
            raise UserError(
                f"Give each setting as text, such as 'seed=3', as a mapping or as a path, not {given}."
                + (" A DataFrame goes in table=." if given == "DataFrame" else "")
            )
    if len(files) > 1:
        raise UserError(f"config: both {files[0]} and {files[1]} are given. Keep one.")
    if roots and (len(roots) > 1 or "data.root" in cli.overridden_keys(overrides)):
        raise UserError(f"data.root: the folder {roots[-1]} stands for this key, which is given twice.")
    return overrides, next(iter(files), None), next(iter(roots), None)


def is_a_path(setting: object) -> bool:
    """Text is a path unless it reads as an override, such as `seed=1` or `~loss`, or as a flag."""
    if not isinstance(setting, str):
        return isinstance(setting, os.PathLike)
    if re.match(r"-|[^/\\]*=|~[\w.]+$", setting):
        return False
    return "=" not in setting or os.path.exists(setting)  # noqa: PTH110 (pathlib raises if the text is long.)


def _is_a_config(path: Path) -> bool:
    """Otherwise the path is a folder of images."""
    if path.is_dir() and folders.holds_a_run(path):
        raise UserError(f"{path} holds a run. Give it as the value of resume, or of model.pretrained.")
    if not path.is_dir() and path.suffix.lower() not in (".yaml", ".yml"):
        problem = "is no YAML file and no folder" if path.exists() else "does not exist"
        raise UserError(f"{path} {problem}. Write key=value, or {{'data.train_list': path}} for a list.")
    return not path.is_dir()


def overrides_for(settings: Mapping[str, Any]) -> list[str]:
    """Overrides that give each dotted or nested key exactly its value."""
    return [f"{key}={_written(_plain(value, key), key)}" for key, value in _flattened(settings, "")]


def _flattened(settings: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if not re.fullmatch(r"[+~]*[A-Za-z_][\w./@-]*", key, re.ASCII):
            raise UserError(f"{key!r} is no key of the config.")
        if isinstance(value, Mapping) and value and not _WHOLE.fullmatch(key):
            yield from _flattened(value, f"{key}.")
        elif key != "experiment" or value is not None:  # Hydra takes no null for a group.
            yield key, value


def _plain(value: Any, key: str) -> Any:
    """The value in the types that a config holds. A function or a class becomes its dotted name."""
    if isinstance(value, type) or (callable(value) and hasattr(value, "__qualname__")):
        return f"{value.__module__}.{value.__qualname__}"
    if hasattr(value, "tolist"):  # numpy's numbers and arrays, tensors, and a column of pandas
        value = value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        # In data.label_map, None and NaN stand for a blank label. Only NaN differs from itself.
        names = ("" if name is None or name != name else _plain(name, key) for name in value)
        return {name: _plain(item, key) for name, item in zip(names, value.values(), strict=True)}
    if isinstance(value, Sequence | Set):
        return [_plain(item, key) for item in value]
    raise UserError(
        f"{key}: a config holds text, numbers, paths, lists and mappings, not {type(value).__name__}."
    )


def _written(value: Any, key: str = "") -> str:
    if isinstance(value, str):
        return literals.for_override(value)
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    if not isinstance(value, dict):
        return "null" if value is None else str(value).lower()
    has_plain_keys = all(_NAME.fullmatch(str(name)) and _written(name) == name for name in value)
    if has_plain_keys and key.rpartition(".")[2] not in literals.MAPPING_KEYS:
        return "{" + ",".join(f"{name}:{_written(item)}" for name, item in value.items()) + "}"
    # Hydra's grammar cannot write every key, but OmegaConf can make a mapping from YAML.
    # Hydra also parses the override before it removes the outer quotes, so the inner ones must differ.
    text = QuotedString(literals.without_references(OmegaConf.to_yaml(literals.escaped(value))), Quote.single)
    return QuotedString(f"${{oc.create:{text.with_quotes()}}}", Quote.double).with_quotes()
