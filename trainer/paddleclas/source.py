"""Reads a PaddleClas config and its `-o` overrides. Text that PaddleClas would `eval` is only parsed."""

import ast
import math
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainer.config.yaml_files import read_yaml
from trainer.runtime.errors import UserError

_NUMBER = r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*"
_ARITHMETIC = re.compile(rf"{_NUMBER}(?:([*/]){_NUMBER})?")
_WORDS = {"true": True, "false": False, "null": None}
_LONGEST_LITERAL = 10_000


def read(path: Path, overrides: Sequence[str] = ()) -> dict[Any, Any]:
    values = _copied(read_yaml(path))
    sections = set(values) if isinstance(values, dict) else set()
    if "ARCHITECTURE" in sections:
        raise UserError(f"{path}: this is the format of PaddleClas before 2.2. Use a config with Arch.")
    if "search_dict" in sections:
        raise UserError(f"{path}: this is a hyperparameter search. Import its base_config_file instead.")
    if not sections & {"Arch", "DataLoader", "Optimizer"}:
        raise UserError(f"{path}: this is no PaddleClas training config, which has Arch and DataLoader.")
    for override in overrides:
        _apply(values, override)
    return values


def literal(value: Any) -> Any:
    """What text such as `1e-8`, `1.0/255.0`, `None` or `(3, 4)` stands for. Other text stays as it is."""
    if isinstance(value, list | tuple):
        return [literal(item) for item in value]
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, int) and abs(value) >= 2**63:
        return math.inf  # No key accepts so large a number, and arithmetic on it would overflow.
    if isinstance(value, float):
        return int(value) if value.is_integer() and abs(value) < 2**53 else value
    if not isinstance(value, str) or len(value) > _LONGEST_LITERAL:
        return value
    if found := _ARITHMETIC.fullmatch(value):
        first, operator, second = float(found[1]), found[2], float(found[3] or 1)
        if operator == "/":
            return literal(first / second) if second else value
        return literal(first * second)
    parsed = _python_literal(value)
    return parsed if isinstance(parsed, str) else literal(parsed)


def _python_literal(text: str) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _WORDS[text] if text in _WORDS else _copied(ast.literal_eval(text))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text


def _copied(value: Any) -> Any:
    """Unlike deepcopy, this gives each alias its own copy, so that an override changes one place."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if isinstance(value, list | tuple) else value


def split_override(override: str) -> tuple[list[str], str]:
    key, equals, text = override.partition("=")
    if not equals or not all(key.split(".")):
        raise UserError(f"-o {override}: expected Key.sub=value, such as -o Global.epochs=20.")
    return key.split("."), text


def _apply(values: Any, override: str) -> None:
    names, text = split_override(override)
    for depth, name in enumerate(names):
        place = ".".join(names[:depth])
        key: str | int = name
        if isinstance(values, list):
            if not re.fullmatch(r"-?[0-9]{1,9}", name) or not -len(values) <= int(name) < len(values):
                raise UserError(f"-o {override}: {place} is a list of {len(values)}. Give an index from 0.")
            key = int(name)
        elif not isinstance(values, dict):
            raise UserError(f"-o {override}: {place} is {values!r}, which has no keys.")
        if depth == len(names) - 1:
            values[key] = _python_literal(text)
            return
        if isinstance(values, dict) and values.get(key) is None:
            values[key] = {}
        values = values[key]
