"""The `auto` section, which `experiment=auto` fills."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Auto:
    models: tuple[tuple[str, ...], ...] = ()  # timm's names, in families from small to large
    fallbacks: tuple[str, ...] = ()
    fine_tune: bool | None = None
