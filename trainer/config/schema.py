"""Turns plain values into typed dataclasses, or says which key is wrong and why."""

import dataclasses
import functools
import math
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union

from trainer.config.registry import Part, Target, WithArgs, subclasses
from trainer.runtime.errors import UserError, suggest

T = TypeVar("T")


class Bound(NamedTuple):
    """A condition on a value, for use in `Annotated`."""

    wording: str
    holds: Callable[[Any], bool]


Count = Annotated[int, Bound("at least 1", lambda value: value >= 1)]
Natural = Annotated[int, Bound("at least 0", lambda value: value >= 0)]
Positive = Annotated[float, Bound("above 0", lambda value: value > 0)]
NonNegative = Annotated[float, Bound("at least 0", lambda value: value >= 0)]
Fraction = Annotated[float, Bound("from 0 to 1", lambda value: 0 <= value <= 1)]
BelowOne = Annotated[float, Bound("at least 0 and below 1", lambda value: 0 <= value < 1)]
Between = Annotated[float, Bound("above 0 and below 1", lambda value: 0 < value < 1)]

_SCALARS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def parse(kind: type[T], value: Any, key: str = "") -> T:
    """Build a dataclass from a mapping. `key` is the mapping's own place in the config."""
    if isinstance(value, kind):
        return value
    if isinstance(value, str) and issubclass(kind, Target):
        value = {"_target_": value}
    if not isinstance(value, Mapping):
        raise UserError(f"{key}: expected a section with keys, got {value!r}.")
    hints = _field_types(kind)
    if issubclass(kind, WithArgs) and isinstance(args := value.get("args", {}), Mapping):
        beside = {name: item for name, item in value.items() if name not in hints}
        value = {name: item for name, item in value.items() if name in hints} | {"args": {**beside, **args}}
    for name in value:
        if name not in hints:
            way_out = suggest(str(name), hints) or f" The keys here are: {', '.join(hints) or 'none'}."
            raise UserError(f"{_join(key, name)}: unknown key.{way_out}")
    for field in dataclasses.fields(kind):  # type: ignore[arg-type]
        if field.name not in value and field.default is field.default_factory is dataclasses.MISSING:
            raise UserError(f"{_join(key, field.name)}: this key is required.")
    section = kind(**{name: convert(hints[name], item, _join(key, name)) for name, item in value.items()})
    if key and isinstance(section, Target):
        object.__setattr__(section, "section", key)
    return section


def to_plain(value: Any) -> Any:
    """The dicts and lists from which `parse` builds an equal value."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {name: to_plain(item) for name, item in value.items()}
    return [to_plain(item) for item in value] if isinstance(value, tuple | list) else value


def flattened(section: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Each value under its dotted key."""
    flat: dict[str, Any] = {}
    for key, value in section.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def check_fields(instance: Any, key: str) -> None:
    """Convert the fields of a frozen dataclass that was built by calling it."""
    for name, hint in _field_types(type(instance)).items():
        object.__setattr__(instance, name, convert(hint, getattr(instance, name), _join(key, name)))


def convert(hint: Any, value: Any, key: str) -> Any:
    """The value as the type `hint`, or an error that names `key`."""
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return value
    if origin is Annotated:
        value = convert(args[0], value, key)
        if not args[1].holds(value):
            raise UserError(f"{key}: must be {args[1].wording}, got {value!r}.")
        return value
    if origin in (Union, types.UnionType):
        return _convert_union(args, value, key)
    if origin is Literal:
        if value not in args:
            raise UserError(f"{key}: expected one of {', '.join(args)}, got {value!r}.")
        return value
    if origin is tuple:
        return _convert_sequence(args, value, key)
    if origin is dict:
        if not isinstance(value, Mapping):
            raise UserError(f"{key}: expected a section with keys, got {value!r}.")
        return {str(name): convert(args[1], item, _join(key, name)) for name, item in value.items()}
    if isinstance(hint, type) and issubclass(hint, Part) and not names_of(hint):
        return _convert_choice([kind for kind in subclasses(hint) if names_of(kind)], value, key)
    if dataclasses.is_dataclass(hint):
        return parse(typing.cast(type, hint), value, key)
    return _convert_scalar(hint, value, key)


def _convert_scalar(kind: type, value: Any, key: str) -> Any:
    # YAML reads a folder named 2024, or the module named 0, as a number.
    accepted = {float: (int, float), str: (str, int)}.get(kind, kind)
    if not isinstance(value, accepted) or isinstance(value, bool) != (kind is bool):
        raise UserError(f"{key}: expected {_SCALARS[kind]}, got {value!r}.")
    if isinstance(value, float) and not math.isfinite(value):
        raise UserError(f"{key}: expected a finite number, got {value!r}.")
    return kind(value)


def _convert_union(options: tuple[Any, ...], value: Any, key: str) -> Any:
    if value is None and type(None) in options:
        return None
    sections = [option for option in options if dataclasses.is_dataclass(option)]
    if len(sections) > 1:
        return _convert_choice(sections, value, key)
    errors = []
    for option in options:
        if option is not type(None):
            try:
                return convert(option, value, key)
            except UserError as error:
                errors.append(error)
    # A union names its scalar form first and its list form last, with any mapping between them.
    # The error to show is that of the form which the user wrote.
    if isinstance(value, Mapping):
        raise errors[(len(errors) - 1) // 2]
    raise errors[-1 if _is_sequence(value) else 0]


def names_of(kind: type) -> tuple[str, ...]:
    """The names that choose this kind of section. A base of several choices has none."""
    tag = next(iter(_field_types(kind).values()), None) if dataclasses.is_dataclass(kind) else None
    return typing.get_args(tag) if typing.get_origin(tag) is Literal else ()


def _convert_choice(sections: list[Any], value: Any, key: str) -> Any:
    """One of several kinds of section. The first field of each kind says which it is."""
    if isinstance(value, tuple(sections)):
        return value
    tag = dataclasses.fields(sections[0])[0].name
    kinds = {name: kind for kind in sections for name in names_of(kind)}
    if isinstance(value, str):
        value = {tag: value}
    elif isinstance(value, Mapping) and "_target_" in value:
        value = {tag: "custom", **value}
    if not isinstance(value, Mapping) or tag not in value:
        raise UserError(f"{key}: expected a section with the key {tag!r}, one of {', '.join(kinds)}.")
    if str(value[tag]) not in kinds:
        way_out = suggest(str(value[tag]), kinds) or f" Choose from {', '.join(kinds)}."
        raise UserError(f"{key}.{tag}: unknown choice {value[tag]!r}.{way_out}")
    return parse(kinds[value[tag]], value, key)


def _convert_sequence(args: tuple[Any, ...], value: Any, key: str) -> tuple[Any, ...]:
    if not _is_sequence(value):
        raise UserError(f"{key}: expected a list in [brackets], got {value!r}.")
    items = list(value)
    hints = args[:1] * len(items) if args[-1] is Ellipsis else args
    if len(hints) != len(items):
        raise UserError(f"{key}: expected a list of {len(hints)} values, got {items!r}.")
    return tuple(convert(hints[index], item, f"{key}[{index}]") for index, item in enumerate(items))


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | Mapping)


def _join(key: str, name: object) -> str:
    return f"{key}.{name}" if key else str(name)


def _field_types(kind: Any) -> dict[str, Any]:
    return _resolved_field_types(kind)


@functools.cache  # Evaluating the hints would otherwise take most of the time of parsing.
def _resolved_field_types(kind: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(kind, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind) if field.init}
