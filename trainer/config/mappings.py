"""Reads and writes the mappings of `data.where` and `data.label_map`, whose keys may be any text.

Hydra's grammar has no way to write a key such as `猫` or a blank, and it turns `1.50` into `1.5`. So the
command line hands these mappings on as text.
"""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

from trainer.runtime import shell
from trainer.runtime.errors import UserError

KEYS = ("where", "label_map")

_WORD = re.compile(
    r"""
    "(?P<double> (?:[^"\\]|\\.)* )"
    | '(?P<single> (?:[^'\\]|\\.)* )'
    | (?P<bare> (?:\\.|[^\s{}\[\],:"'\\]) (?:\\.|[^{}\[\],:\\])* )
    """,
    re.VERBOSE,
)


def parsed(given: Any, key: str, lists: bool) -> dict[str, Any] | None:
    """The mapping with text as its keys. A value is text or None, or with `lists` a list of texts."""
    if isinstance(given, str):
        with contextlib.suppress(ValueError):
            given = json.loads(_WORD.sub(_as_json, given))
    if given is None:
        return None
    if not isinstance(given, Mapping):
        example = "{view:[AP,PA]}" if lists else "{Crack:crack,unsure:null}"
        raise UserError(
            f"{key}: expected a mapping such as {example}, with odd text in quotes, got {given!r}."
        )

    def value_of(value: Any) -> Any:
        if lists:
            return [_text(each, key) for each in (value if isinstance(value, list | tuple) else [value])]
        return None if value is None else _text(value, key)

    return {_text(name, key): value_of(value) for name, value in given.items()} or None


def _as_json(word: re.Match[str]) -> str:
    text = re.sub(r"\\(\W)", r"\1", word[word.lastgroup or 0])
    is_a_key = word.string.startswith(":", word.end())
    return "null" if word["bare"] and text.strip() == "null" and not is_a_key else json.dumps(text)


def _text(value: Any, key: str) -> str:
    if isinstance(value, Mapping | list | tuple):
        raise UserError(f"{key}: expected a word or a number, got {value!r}.")
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else str(value).strip()


def as_override(key: str, mapping: Mapping[str, str | None]) -> str:
    """The argument to paste into a shell, so that `key` gets this mapping."""
    pairs = ",".join(f"{_written(name)}:{_written(value)}" for name, value in mapping.items())
    return shell.quote(f"{key}={{{pairs}}}")


def _written(text: str | None) -> str:
    if text is None:
        return "null"
    if re.fullmatch(r"[\w./+-]+", text) and text != "null":
        return text
    quote = "'" if shell.ON_WINDOWS else '"'
    return quote + re.sub(r"""[\\"'{]""", r"\\\g<0>", text) + quote
