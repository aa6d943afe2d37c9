"""The `data` section."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal

from trainer.config.registry import Part, Target, subclasses
from trainer.config.schema import BelowOne, Between, Count, Fraction, Natural, NonNegative, Positive, names_of
from trainer.config.transforms import (
    CenterCrop,
    CustomTransform,
    Masking,
    RandomResizedCrop,
    Resize,
    Transform,
)
from trainer.runtime.errors import UserError, log_once

if TYPE_CHECKING:
    from trainer.data.sources import Dataset, Images


@dataclass(frozen=True)
class Mix:
    mixup_alpha: NonNegative = 0.0
    cutmix_alpha: NonNegative = 0.0
    p: Fraction = 1.0
    cutmix_share: Fraction = 0.5


@dataclass(frozen=True, kw_only=True)
class DataConfig(Part):
    name: str
    image_size: Count | tuple[Count, Count] | None = None
    multi_scale: tuple[Count | tuple[Count, Count], ...] = ()
    mean: tuple[float, ...] | None = None
    std: tuple[Positive, ...] | None = None
    workers: Natural | None = None
    cache: bool | str = False
    train_transforms: tuple[Transform, ...] = ()
    eval_transforms: tuple[Resize | CenterCrop | CustomTransform, ...] = ()
    mix: Mix = field(default_factory=Mix)

    def __post_init__(self) -> None:
        for step, following in itertools.pairwise(self.train_transforms):
            if isinstance(step, Masking) and not isinstance(following, Masking):
                raise UserError(
                    f"data.train_transforms: {step.name} acts on the normalised image. Put it last."
                )
        if (channels := getattr(self, "channels", 3)) not in (1, 3):
            raise UserError(f"data.channels: expected 1 (grey) or 3 (colour), got {channels}.")

    def build(self) -> Dataset:
        raise NotImplementedError

    def build_validation(self, classes: list[str], trained_on: bool) -> Images:
        """The validation images alone, labelled by a trained model's classes."""
        dataset = self.build()
        if dataset.classes != classes:
            raise UserError(f"data: {self.name} has other classes than the checkpoint.")
        return dataset.val

    def idle_keys(self) -> Iterator[tuple[str, str]]:
        yield "cache", "it is for the image files of data=folder and data=list"


@dataclass(frozen=True, kw_only=True)
class Digits(DataConfig):
    name: Literal["digits"] = "digits"

    def build(self) -> Dataset:
        from trainer.data.readers import public

        return public.digits()


@dataclass(frozen=True, kw_only=True)
class PublicData(DataConfig):
    name: Literal["fashion_mnist", "cifar10", "cifar100"]
    root: str | None = None
    download_url: str | None = None

    def build(self) -> Dataset:
        from trainer.data.readers import public

        return public.fashion_mnist(self) if self.name == "fashion_mnist" else public.cifar(self)


@dataclass(frozen=True, kw_only=True)
class _Files(DataConfig):
    root: str
    channels: int = 3
    val_fraction: Between = 0.1
    split_seed: Natural = 0
    max_unreadable: BelowOne = 0.01
    fast_decode: bool = True

    def idle_keys(self) -> Iterator[tuple[str, str]]:
        first = self.train_transforms[:1]
        if not (self.cache or (first and isinstance(first[0], RandomResizedCrop))):
            yield "fast_decode", "the first step is no random_resized_crop"


@dataclass(frozen=True, kw_only=True)
class FolderData(_Files):
    name: Literal["folder"] = "folder"

    def build(self) -> Dataset:
        from trainer.data.readers import folder

        return folder.load(self)

    def build_validation(self, classes: list[str], trained_on: bool) -> Images:
        from trainer.data.readers import folder

        return folder.load_validation(self, classes, trained_on)


@dataclass(frozen=True, kw_only=True)
class ListData(_Files):
    name: Literal["list"] = "list"
    train_list: str = "train_list.txt"
    val_list: str | None = None
    val_root: str | None = None
    multilabel: bool = False
    delimiter: str | None = None
    class_names: str | None = None
    num_classes: Count | None = None

    def build(self) -> Dataset:
        from trainer.data.readers import lists

        return lists.load(self)

    def build_validation(self, classes: list[str], trained_on: bool) -> Images:
        from trainer.data.readers import lists

        return lists.load_validation(self, classes)

    def idle_keys(self) -> Iterator[tuple[str, str]]:
        yield from super().idle_keys()
        if self.val_list:
            yield "val_fraction split_seed", "data.val_list is set"
        else:
            yield "val_root", "data.val_list is not set"


@dataclass(frozen=True, kw_only=True)
class CustomData(Target, DataConfig):
    name: Literal["custom"] = "custom"
    channels: int = 3
    multilabel: bool = False
    section = "data"

    def check_target(self) -> None:
        if "split" in self.args:
            raise UserError("data.args.split: leave it out. The target is called with train and with val.")
        self.code.require_arguments(0, {"split": "train", **self.args})

    def build(self) -> Dataset:
        from trainer.data.readers import custom

        return custom.load(self)

    def build_validation(self, classes: list[str], trained_on: bool) -> Images:
        from trainer.data.readers import custom

        return custom.load_validation(self, classes)


def without_list_keys(section: Any) -> Any:
    """A config file sets its list's keys whatever `data=` then chooses. Drops those that the choice lacks."""
    name = section.get("name") if isinstance(section, dict) else None
    for kind in subclasses(DataConfig):
        if name in names_of(kind):
            foreign = {each.name for each in fields(ListData)} - {each.name for each in fields(kind)}
            foreign -= {"root"} if kind is CustomData else set()  # A likely name for an argument.
            if dropped := [f"data.{key}" for key in section if key in foreign]:
                log_once(f"{', '.join(dropped)}: no effect with data={name}.")
            return {key: value for key, value in section.items() if key not in foreign}
    return section


def decodes_fast(data: DataConfig) -> bool:
    return getattr(data, "fast_decode", False)


def is_multilabel(data: DataConfig) -> bool:
    return getattr(data, "multilabel", False)
