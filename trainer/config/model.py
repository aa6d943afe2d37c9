"""The `model` and `distill` sections."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import PureWindowsPath
from typing import TYPE_CHECKING, Any, Literal, cast

from trainer.config.registry import Part, Target
from trainer.config.schema import BelowOne, Count, Fraction, NonNegative, Positive
from trainer.runtime.errors import UserError
from trainer.runtime.user_code import UserCode

if TYPE_CHECKING:
    from torch import nn


def without_folders(name: str) -> str:
    """A model's name, which may be a path."""
    return name if name.startswith("hf-hub:") else PureWindowsPath(name).name


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Part):
    source: str
    pretrained: bool | str = False
    freeze: tuple[str, ...] = ()
    trial: bool = True

    @property
    def own_code(self) -> UserCode | None:
        """The user's own function that builds the model, if there is one."""
        return None

    @property
    def factory(self) -> str | None:
        """The import path of that function."""
        return self.own_code.target if self.own_code else None

    @property
    def title(self) -> str:
        """What the log calls the model."""
        return self.source

    @property
    def shown_name(self) -> str:
        """For files that users hand on, so without the folders of a path."""
        return self.factory or without_folders(self.title)

    def build(self, classes: int, channels: int, size: tuple[int, int]) -> nn.Module:
        """A model with fresh weights."""
        raise NotImplementedError

    def for_published_weights(self) -> ModelConfig:
        """With what the library adds when it loads `pretrained`. A saved run keeps what it had."""
        return self

    def settled(self, model: nn.Module) -> ModelConfig:
        """With whatever a checkpoint needs to build `model` again."""
        return self

    def without_args(self, *names: str) -> ModelConfig:
        """With these arguments left out, if this is a library's model."""
        return self


@dataclass(frozen=True, kw_only=True)
class SmallCnn(ModelConfig):
    source: Literal["small_cnn"] = "small_cnn"
    width: Count = 32
    dropout: BelowOne = 0.1

    def build(self, classes: int, channels: int, size: tuple[int, int]) -> nn.Module:
        from trainer.models.small_cnn import small_cnn

        return small_cnn(classes, channels, self.width, self.dropout)


@dataclass(frozen=True, kw_only=True)
class LibraryModel(ModelConfig):
    source: Literal["timm", "torchvision", "paddleclas"]
    name: str
    args: dict[str, Any] = field(default_factory=dict)
    args_for: dict[str, dict[str, Any]] = field(default_factory=dict)
    # Under the name of a timm model: what timm takes from its folder, the hub or `pretrained`, to build it.
    definition: dict[str, dict[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Folded into `args`, so that nothing else, and no saved config, has two places to look in.
        object.__setattr__(self, "args", self.args_for.get(self.name.partition(".")[0], {}) | self.args)
        object.__setattr__(self, "args_for", {})

    @property
    def title(self) -> str:
        return self.name

    @property
    def untagged(self) -> str:
        """The name without timm's tag, which only chooses among weights."""
        return self.name if ":" in self.name else self.name.partition(".")[0]

    def build(self, classes: int, channels: int, size: tuple[int, int]) -> nn.Module:
        from trainer.models.factory import library_model

        return library_model(self, classes, channels, size)

    def for_published_weights(self) -> ModelConfig:
        from trainer.models.factory import library_config

        return library_config(self)

    def settled(self, model: nn.Module) -> ModelConfig:
        definition = cast(dict[str, Any], model.definition) if self.source == "timm" else {}
        return replace(self, definition={self.untagged: definition} if definition else {})

    def without_args(self, *names: str) -> ModelConfig:
        return replace(self, args={name: value for name, value in self.args.items() if name not in names})


@dataclass(frozen=True, kw_only=True)
class TransformersModel(ModelConfig):
    source: Literal["transformers"] = "transformers"
    pretrained: bool | str = True
    name: str
    args: dict[str, Any] = field(default_factory=dict)
    # The model's config.json under its name, as a run saves it. A checkpoint then needs no hub or folder.
    definition: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return self.name

    def build(self, classes: int, channels: int, size: tuple[int, int]) -> nn.Module:
        from trainer.models.hugging_face import transformers_model

        return transformers_model(self, classes)

    def settled(self, model: nn.Module) -> ModelConfig:
        return replace(self, definition={self.name: cast(dict[str, Any], model.definition)})


@dataclass(frozen=True, kw_only=True)
class CustomModel(Target, ModelConfig):
    source: Literal["custom"] = "custom"
    section = "model"

    @property
    def own_code(self) -> UserCode:
        return self.code

    def check_target(self) -> None:
        self.code.require_arguments(0, {"num_classes": 2, "in_chans": 3, **self.args})

    def build(self, classes: int, channels: int, size: tuple[int, int]) -> nn.Module:
        from torch import nn

        model = self.code(**{"num_classes": classes, "in_chans": channels, **self.arguments()})
        if not isinstance(model, nn.Module):
            raise self.code.wrong_result(model, "an nn.Module")
        return model


@dataclass(frozen=True)
class Distill:
    checkpoint: str | None = None
    model: ModelConfig | None = None
    target: str | None = None
    weight: Fraction = 0.5
    temperature: Positive = 1.0
    features: NonNegative = 0.0
    once: bool | Count = False
    unlabelled: str | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[Positive, ...] | None = None

    def __post_init__(self) -> None:
        if self.checkpoint and self.model:
            raise UserError("distill.checkpoint and distill.model both name a teacher. Keep one.")
        if (self.mean or self.std) and not self.model:
            raise UserError("distill.mean and distill.std are for a teacher that distill.model names.")
        if self.model and not self.model.pretrained:
            raise UserError("distill.model.pretrained: a teacher needs weights. Give true or a file.")
        if self.unlabelled is not None and not self.enabled:
            raise UserError("distill.unlabelled: only a teacher can label those. Set distill.checkpoint.")

    @property
    def enabled(self) -> bool:
        return bool(self.checkpoint or self.model)

    @property
    def scores_once(self) -> bool:
        """Whether there is a teacher that scores the images before training, and not in each step."""
        return self.enabled and bool(self.once or self.features or self.unlabelled is not None)
