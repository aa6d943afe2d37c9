"""Finds the keys that are set by `${oc.env:NAME}`, and puts that interpolation back where a file is written.

Paths and the arguments of users' own code are private. A setting such as the learning rate or the model's
name says what the run is, so its value is kept.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.resolvers import oc

from trainer.config.registry import Target, within
from trainer.config.train import TrainConfig
from trainer.runtime import environment
from trainer.runtime.environment import Reference
from trainer.runtime.errors import UserError
from trainer.runtime.literals import without_references

DATA_PATH_KEY = re.compile(r"data\.(root|(val|test)_root|cache|class_names|(train|val|test)_list)")
PATH_KEY = re.compile(
    rf"{DATA_PATH_KEY.pattern}|data\.download_url|output_dir|distill\.(checkpoint|unlabelled)"
    r"|(distill\.)?model\.pretrained"
)
_REFERS_TO_THE_CONFIG = re.compile(r"\$\{(?!\s*oc\.(env|decode)\s*:)")


def rewritten(value: Any, change: Callable[[str, Any], Any], key: str = "") -> Any:
    """A copy of plain values. `change` gets each key with its value, and returns that value or another."""
    if (changed := change(key, value)) is not value:
        return changed
    if isinstance(value, dict):
        return {name: rewritten(item, change, _below(key, name)) for name, item in value.items()}
    if isinstance(value, list):
        return [rewritten(item, change, f"{key}[{index}]") for index, item in enumerate(value)]
    return value


def _below(key: str, name: object) -> str:
    return f"{key}.{name}" if key else str(name)


def place_of(key: str) -> str:
    """The same for an argument that is written beside its target as for one in `args`."""
    return key.replace(".args.", ".", 1)


def record(config: DictConfig | ListConfig, key: str = "") -> None:
    """Notes each key of a composed config whose value comes from the environment."""
    names: Any = range(len(config)) if isinstance(config, ListConfig) else config.keys()
    for name in names:
        inner = f"{key}[{name}]" if isinstance(config, ListConfig) else _below(key, name)
        with _watching() as variables:
            value = config[name]
        if variables:
            raw: Any = OmegaConf.to_container(config)
            value = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
            if not isinstance(value, str) and (name == "args" or "'_target_'" in repr(value)):
                raise UserError(f"{inner}: give each argument its own ${{oc.env:NAME}}, not all of them one.")
            text = _on_its_own(raw[name], value, variables)
            environment.record(Reference(place_of(inner), value, text, variables))
        elif OmegaConf.is_config(value):
            record(value, inner)


def resolve(key: str, text: str) -> Any:
    """What the interpolation `text` gives now. It raises OmegaConf's error if a variable is not set."""
    with _watching() as variables:
        resolved: Any = OmegaConf.to_container(OmegaConf.create([text]), resolve=True)
    environment.record(Reference(place_of(key), resolved[0], text, variables))
    return resolved[0]


@contextlib.contextmanager
def _watching() -> Iterator[dict[str, str]]:
    """Yields the variables that interpolations read during the block, with their values."""
    variables: dict[str, str] = {}

    def read(name: str, *default: Any) -> str | None:
        if os.environ.get(name):
            variables[name] = os.environ[name]
        return oc.env(name, *default)

    OmegaConf.register_new_resolver("oc.env", read, replace=True)
    try:
        yield variables
    finally:
        OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)


def _on_its_own(raw: str, value: Any, variables: dict[str, str]) -> str:
    """An interpolation that gives `value` without the rest of the config."""
    if not _REFERS_TO_THE_CONFIG.search(raw):
        return raw
    interpolations = {text: "${oc.env:" + name + "}" for name, text in variables.items()}
    if not isinstance(value, str):
        return "${oc.decode:" + next(iter(interpolations.values())) + "}"
    longest_first = "|".join(map(re.escape, sorted(interpolations, key=len, reverse=True)))
    parts = re.split(f"({longest_first})", value)
    return "".join(interpolations.get(part) or without_references(part) for part in parts)


def as_written(values: dict[str, Any], config: TrainConfig, form: str = "{}") -> dict[str, Any]:
    """The plain `values` of a `config`, with each private one as its interpolation, put in `form`."""
    recorded = environment.references()
    arguments = tuple(f"{target.section}.args." for target in within(config, Target))

    def change(key: str, value: Any) -> Any:
        # A number for a model or a transform is part of what the weights mean.
        is_setting = isinstance(value, int | float) and not key.startswith(("callbacks", "data.args."))
        for each in recorded:
            if key.startswith(arguments) and not is_setting:
                if (each.key, each.value) == (place_of(key), value):
                    return form.format(each.text)
            elif (rest := _path_below(each, key, value)) is not None:
                return form.format(each.text) + rest
        return value

    return rewritten(values, change)


def may_fill(reference: Reference, key: str) -> bool:
    """Whether the value of `key` may come from this reference. Lists of images lie below the data's root."""
    is_below_the_root = reference.key == "data.root" and DATA_PATH_KEY.fullmatch(key) is not None
    return reference.key == place_of(key) or is_below_the_root


def _path_below(reference: Reference, key: str, value: Any) -> str | None:
    """What follows the reference's value in the path `value`, or None if that does not start with it."""
    are_text = isinstance(value, str) and isinstance(reference.value, str)
    if not (are_text and PATH_KEY.fullmatch(key) and may_fill(reference, key)):
        return None
    if value == reference.value:
        return ""
    path, start = (Path(each).expanduser().resolve() for each in (value, reference.value))
    if not path.is_relative_to(start):
        return None
    return "".join(f"/{part}" for part in path.relative_to(start).parts)
