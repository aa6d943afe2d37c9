"""The timm or torchvision model that stands in for each PaddleClas architecture."""

from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

import yaml

from trainer.paddleclas.architecture_options import RENAMED_PARAMETERS, Option, translate

__all__ = ["Counterpart", "Option", "find", "names", "parameter_name_parts", "translate_option"]


@dataclass(frozen=True)
class Counterpart:
    source: Literal["timm", "torchvision"]
    name: str
    args: dict[str, Any]
    published_millions: float | None
    parameters: int  # at 1000 classes
    difference: str | None  # None for the same architecture
    # PaddleClas models set these two on their own parameters, so no key of a config shows them.
    no_l2: tuple[str, ...] = ()  # globs that Optimizer.regularizer skips; AdamW's decay does not skip them
    lr_multipliers: tuple[tuple[str, float], ...] = ()  # an Option's multipliers go after these


@dataclass(frozen=True)
class Row:
    """One entry of architectures.yaml, which explains the fields."""

    counterpart: Counterpart
    family: str
    size: int
    counted: str
    published_decimals: int


@cache
def rows() -> dict[str, Row]:
    groups = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text(encoding="utf-8"))
    return {name: _row(group, *entry) for group in groups for name, entry in group["models"].items()}


def _row(
    group: dict[str, Any],
    name: str,
    published: str | None,
    parameters: int,
    own: dict[str, Any] | None = None,
) -> Row:
    settings = group | (own or {})
    counterpart = Counterpart(
        source=settings.get("source", "timm"),
        name=name,
        args=group.get("args", {}) | settings.get("args", {}),
        published_millions=float(published) if published else None,
        parameters=parameters,
        difference=settings.get("difference"),
        no_l2=tuple(settings.get("no_l2", ())),
        lr_multipliers=tuple(settings.get("lr_multipliers", {}).items()),
    )
    return Row(
        counterpart,
        family=settings["family"],
        size=settings.get("size", 224),
        counted=settings.get("counted", "statistics"),
        published_decimals=len((published or "").partition(".")[2]),
    )


def names() -> list[str]:
    return list(rows())


def find(name: str) -> Counterpart | None:
    row = rows().get(name)
    return deepcopy(row.counterpart) if row else None  # A copy, as callers add to its args.


def translate_option(architecture: str, key: str, value: Any) -> Option:
    """What becomes of one further key of the Arch section. Its args replace the counterpart's."""
    return translate(architecture, _family(architecture), key, value)


def parameter_name_parts(architecture: str, part: str) -> tuple[str, ...]:
    """The substrings of the counterpart's parameter names that one word of no_weight_decay_name means."""
    return RENAMED_PARAMETERS.get(_family(architecture), {}).get(part, (part,))


def _family(architecture: str) -> str:
    row = rows().get(architecture)
    return row.family if row else ""
