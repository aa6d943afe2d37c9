"""The PaddleClas architectures that are known here. It loads without torch, for the importer."""

from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal

import yaml

from trainer.runtime.errors import UserError, suggest

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_PUBLISHED = "https://paddle-imagenet-models-name.bj.bcebos.com/dygraph/"


@dataclass(frozen=True)
class Counterpart:
    source: Literal["timm", "torchvision", "paddleclas"]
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
    library_name: str = ""
    legacy_norm: bool = False
    mean_and_std: tuple[float, float] | None = None


@dataclass(frozen=True)
class Family:
    """One entry of families.yaml, which explains the fields."""

    outer: str
    inner: str = ""
    apart: dict[str, str] = field(default_factory=dict)
    file: str = "{}_pretrained"
    files: dict[str, str | None] = field(default_factory=dict)
    one_size: bool = False


def _table(name: str) -> Any:
    return yaml.safe_load(Path(__file__).with_name(name).read_text(encoding="utf-8"))


@cache
def families() -> dict[str, Family]:
    return {name: Family(**entry) for name, entry in _table("families.yaml").items()}


@cache
def rows() -> dict[str, Row]:
    groups = _table("architectures.yaml")
    return {name: _row(group, name, *entry) for group in groups for name, entry in group["models"].items()}


def _row(
    group: dict[str, Any],
    architecture: str,
    name: str,
    published: str | None,
    parameters: int,
    own: dict[str, Any] | None = None,
) -> Row:
    settings = group | (own or {})
    counterpart = Counterpart(
        source=settings.get("source", "timm"),
        name=architecture if settings.get("source") == "paddleclas" else name,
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
        library_name=name,
        legacy_norm=settings.get("legacy_norm", False),
        mean_and_std=settings.get("mean_and_std"),
    )


def names() -> list[str]:
    return list(rows())


def find(name: str) -> Counterpart | None:
    row = rows().get(name)
    return deepcopy(row.counterpart) if row else None  # A copy, as callers add to its args.


def is_exact(name: str) -> bool:
    """Whether `model=paddleclas` builds it."""
    return name in rows() and rows()[name].family in families()


def require_exact(name: str, key: str) -> Row:
    if is_exact(name):
        return rows()[name]
    if near := find(name):
        raise UserError(
            f"{key}: {name} has not been checked against a recording of PaddleClas's results, so its weights "
            f"could fit and still give wrong ones. The nearest model, which takes no Paddle weights, is "
            f"{near.source}'s {near.name}."
        )
    way_out = suggest(name, filter(is_exact, names())) or " docs/pretrained.md lists the families."
    if name.islower() and key.endswith("model.name"):
        way_out += f" For timm's model of that name, add {key.removesuffix('name')}source=timm."
    raise UserError(
        f"{key}: {name!r} is not among the PaddleClas architectures that are built here.{way_out}"
    )


def statistics(name: str) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and std in PaddleClas's own config for it. A file of weights does not say them."""
    own = rows()[name].mean_and_std
    return ((own[0],) * 3, (own[1],) * 3) if own else IMAGENET


def address(name: str) -> str | None:
    """Where PaddleClas publishes the ImageNet weights of an exact architecture."""
    family = families()[rows()[name].family]
    file = family.files.get(name, family.file.format(name))
    return file and f"{_PUBLISHED}{file}.pdparams"
