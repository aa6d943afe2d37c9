"""The tables of PaddleClas's architectures. This module needs no torch, so the importer starts quickly."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal

import yaml

from trainer.runtime.errors import UserError, suggest

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_PUBLISHED = "https://paddle-imagenet-models-name.bj.bcebos.com/dygraph/"


@dataclass(frozen=True)
class Row:
    """One entry of architectures.yaml, which explains the fields."""

    library_name: str
    published_millions: str | None  # Text, because the number of decimals gives the precision.
    parameters: int
    family: str
    args: dict[str, Any]
    source: Literal["timm", "torchvision", "paddleclas"] = "timm"
    size: int = 224
    counted: str = "statistics"
    difference: str | None = None
    legacy_norm: bool = False
    mean_and_std: tuple[float, float] | None = None
    no_l2: Sequence[str] = ()
    lr_multipliers: dict[str, float] = field(default_factory=dict)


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
    """Each architecture under PaddleClas's name for it."""
    found = {}
    for group in _table("architectures.yaml"):
        for name, (library_name, millions, parameters, *rest) in group.pop("models").items():
            own = rest[0] if rest else {}
            settings = group | own | {"args": group.get("args", {}) | own.get("args", {})}
            found[name] = Row(library_name, millions, parameters, **settings)
    return found


def is_exact(name: str) -> bool:
    """Whether `model=paddleclas` builds this architecture."""
    return name in rows() and rows()[name].family in families()


def require_exact(name: str, key: str) -> Row:
    if is_exact(name):
        return rows()[name]
    if near := rows().get(name):
        raise UserError(
            f"{key}: {name} has not been checked against a recording of PaddleClas's results, so its weights "
            f"could fit and still give wrong ones. The nearest model, which takes no Paddle weights, is "
            f"{near.source}'s {near.library_name}."
        )
    way_out = suggest(name, filter(is_exact, rows())) or " docs/pretrained.md lists the families."
    if name.islower() and key.endswith("model.name"):
        way_out += f" For timm's model of that name, add {key.removesuffix('name')}source=timm."
    raise UserError(
        f"{key}: {name!r} is not among the PaddleClas architectures that are built here.{way_out}"
    )


def statistics(name: str) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and std in PaddleClas's config for an architecture. Its weight files do not record them."""
    own = rows()[name].mean_and_std
    return ((own[0],) * 3, (own[1],) * 3) if own else IMAGENET


def address(name: str) -> str | None:
    """Where PaddleClas publishes the ImageNet weights of an exact architecture."""
    family = families()[rows()[name].family]
    file = family.files.get(name, family.file.format(name))
    return file and f"{_PUBLISHED}{file}.pdparams"
