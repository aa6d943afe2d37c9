"""Remembers what a command's config took from environment variables, so that it is written to no file."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

# The record is a variable itself, so that the command's ranks and a sweep's jobs inherit it.
_RECORD = "AMPCLAS_REFERENCES"
_SHORTEST_SECRET = 6  # characters. A shorter value, such as cpu, is too often part of other text.


class Reference(NamedTuple):
    """The config's `key` has its `value` from the interpolation `text`, which read these `variables`."""

    key: str
    value: Any
    text: str
    variables: dict[str, str]


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """Surrounds a command. Outside of one, nothing is recorded."""
    before, os.environ[_RECORD] = os.environ.get(_RECORD), "[]"
    try:
        yield
    finally:
        os.environ.pop(_RECORD, None)
        if before is not None:
            os.environ[_RECORD] = before


def references() -> list[Reference]:
    return [Reference(*each) for each in json.loads(os.environ.get(_RECORD, "[]"))]


def record(reference: Reference) -> None:
    if _RECORD in os.environ and reference not in references():
        os.environ[_RECORD] = json.dumps([*references(), reference], default=str)


def secrets() -> dict[str, str]:
    """The interpolation for each variable's value that is distinct enough to be found in any text."""
    found = {
        value: "${oc.env:" + name + "}"
        for reference in references()
        if not isinstance(reference.value, int | float)
        for name, value in reference.variables.items()
        if len(value) >= _SHORTEST_SECRET
    }
    return {value: found[value] for value in sorted(found, key=len, reverse=True)}


def scrubbed(text: str) -> str:
    """A message as it may be written to a file: with the interpolation in place of each variable's value."""
    for value, interpolation in secrets().items():
        # A message may show a value as Python does, with its backslashes doubled.
        text = text.replace(value, interpolation).replace(repr(value)[1:-1], interpolation)
    return text
