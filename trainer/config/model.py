"""The `model` and `distill` sections."""

from dataclasses import dataclass, field
from typing import Any, Literal

from trainer.config.schema import BelowOne, Count, Fraction, Positive
from trainer.runtime.errors import UserError


@dataclass(frozen=True, kw_only=True)
class _Model:
    source: str
    pretrained: bool | str = False
    freeze: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class SmallCnn(_Model):
    source: Literal["small_cnn"] = "small_cnn"
    width: Count = 32
    dropout: BelowOne = 0.1


@dataclass(frozen=True, kw_only=True)
class LibraryModel(_Model):
    source: Literal["timm", "torchvision"]
    name: str
    args: dict[str, Any] = field(default_factory=dict)
    args_for: dict[str, dict[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Folded into `args`, so that nothing else, and no saved config, has two places to look in.
        object.__setattr__(self, "args", self.args_for.get(self.name.partition(".")[0], {}) | self.args)
        object.__setattr__(self, "args_for", {})


@dataclass(frozen=True, kw_only=True)
class CustomModel(_Model):
    source: Literal["custom"] = "custom"
    _target_: str
    args: dict[str, Any] = field(default_factory=dict)


ModelConfig = SmallCnn | LibraryModel | CustomModel


@dataclass(frozen=True)
class Distill:
    checkpoint: str | None = None
    model: ModelConfig | None = None
    target: str | None = None
    weight: Fraction = 0.5
    temperature: Positive = 1.0

    def __post_init__(self) -> None:
        if self.checkpoint and self.model:
            raise UserError("distill.checkpoint and distill.model both name a teacher. Keep one.")
        if self.model and not self.model.pretrained:
            raise UserError("distill.model.pretrained: a teacher needs weights. Give true or a file.")

    @property
    def enabled(self) -> bool:
        return bool(self.checkpoint or self.model)
