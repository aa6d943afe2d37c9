"""The timm or torchvision model that stands in for each PaddleClas architecture."""

import csv
import json
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True)
class Counterpart:
    source: Literal["timm", "torchvision"]
    name: str
    args: dict[str, Any]
    published_millions: float | None
    parameters: int
    difference: str | None


@dataclass(frozen=True)
class Option:
    fate: Literal["converted", "approximated", "no_effect", "refused"]
    note: str = ""
    args: dict[str, Any] = field(default_factory=dict)
    lr_multipliers: tuple[tuple[str, float], ...] = ()


@cache
def _rows() -> dict[str, dict[str, Any]]:
    lines = Path(__file__).with_suffix(".tsv").read_text(encoding="utf-8").splitlines()
    return {row["paddleclas"]: row for row in csv.DictReader(lines, delimiter="\t")}


def names() -> list[str]:
    return list(_rows())


def find(name: str) -> Counterpart | None:
    if (row := _rows().get(name)) is None:
        return None
    return Counterpart(
        row["source"], row["name"], json.loads(row["args"]), None, int(row["parameters"]), None
    )


def translate_option(architecture: str, key: str, value: Any) -> Option:
    if key in ("drop_path_rate", "drop_rate"):
        return Option("converted", args={key: float(value)})
    if key in ("use_fused_attn", "use_fused_linear", "head_init_scale", "layer_scale_init_value"):
        return Option("no_effect", "timm's default applies")
    return Option("refused", f"{architecture} has no counterpart for it")


def parameter_name_parts(architecture: str, part: str) -> tuple[str, ...]:
    return (part,)
