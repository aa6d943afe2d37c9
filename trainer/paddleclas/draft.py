"""The ampclas config that a conversion builds up, as changes to the default config."""

import functools
from pathlib import Path
from typing import Any

from trainer.config.schema import to_plain
from trainer.config.yaml_files import read_yaml

_DEFAULT_CHOICES = {
    "amp": "default",
    "data": "digits",
    "model": "small_cnn",
    "loss": "auto",
    "optimizer": "adamw",
    "schedule": "cosine",
}
_ORDER = "seed device model distill amp train eval distributed loss optimizer schedule data".split()


class Draft:
    def __init__(self, config_dir: Path) -> None:
        self.config_dir = config_dir
        self.choices = dict(_DEFAULT_CHOICES)
        self._values: dict[str, Any] = {}

    def choose(self, group: str, option: str) -> None:
        self.choices[group] = option

    def set(self, section: str, /, **values: Any) -> None:
        """Set keys in a section, or at the top level if `section` is empty."""
        plain = to_plain(values)
        self._values = _merged(self._values, {section: plain} if section else plain)

    def get(self, section: str, key: str) -> Any:
        return self.composed()[section].get(key)

    def changed_choices(self) -> dict[str, str]:
        return {group: option for group, option in self.choices.items() if option != _DEFAULT_CHOICES[group]}

    def differences(self) -> dict[str, Any]:
        defaults = self._defaults()
        # The transforms are always written, so that no pretrained weights or later defaults replace them.
        defaults["data"] = {key: value for key, value in defaults["data"].items() if "transforms" not in key}
        changed = _without(self._values, defaults)
        return {section: changed[section] for section in sorted(changed, key=_ORDER.index)}

    def composed(self) -> dict[str, Any]:
        """What Hydra will make of the output. Hydra itself would take a minute for a folder of configs."""
        return _merged(self._defaults(), self._values)

    def _defaults(self) -> dict[str, Any]:
        chosen = {group: group_option(self.config_dir, group, name) for group, name in self.choices.items()}
        return _own_keys(self.config_dir / "train.yaml") | chosen


@functools.cache
def group_option(config_dir: Path, group: str, option: str) -> dict[str, Any]:
    path = config_dir / group / f"{option}.yaml"
    values: dict[str, Any] = {}
    for base in read_yaml(path).get("defaults", ["_self_"]):
        keys = _own_keys(path) if base == "_self_" else group_option(config_dir, group, base)
        values = _merged(values, keys)
    return values


@functools.cache
def _own_keys(path: Path) -> dict[str, Any]:
    return {key: value for key, value in read_yaml(path).items() if key != "defaults"}


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both_sections = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if both_sections else value
    return merged


def _without(values: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    changed = {}
    for key, value in values.items():
        if isinstance(value, dict) and isinstance(defaults.get(key), dict):
            if inner := _without(value, defaults[key]):
                changed[key] = inner
        elif key not in defaults or value != defaults[key]:
            changed[key] = value
    return changed
