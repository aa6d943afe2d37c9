"""The `data` section."""

import itertools
from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args, get_type_hints

from trainer.config.schema import BelowOne, Between, Count, Fraction, Natural, NonNegative, Positive
from trainer.config.transforms import CenterCrop, Masking, Resize, Transform
from trainer.runtime.errors import UserError, log_once


@dataclass(frozen=True)
class Mix:
    mixup_alpha: NonNegative = 0.0
    cutmix_alpha: NonNegative = 0.0
    p: Fraction = 1.0
    cutmix_share: Fraction = 0.5


@dataclass(frozen=True, kw_only=True)
class _Data:
    name: str
    image_size: Count | tuple[Count, Count] | None = None
    multi_scale: tuple[Count | tuple[Count, Count], ...] = ()
    mean: tuple[float, ...] | None = None
    std: tuple[Positive, ...] | None = None
    workers: Natural | None = None
    cache: bool | str = False
    train_transforms: tuple[Transform, ...] = ()
    eval_transforms: tuple[Resize | CenterCrop, ...] = ()
    mix: Mix = field(default_factory=Mix)

    def __post_init__(self) -> None:
        for step, following in itertools.pairwise(self.train_transforms):
            if isinstance(step, Masking) and not isinstance(following, Masking):
                raise UserError(
                    f"data.train_transforms: {step.name} acts on the normalised image. Put it last."
                )


@dataclass(frozen=True, kw_only=True)
class Digits(_Data):
    name: Literal["digits"] = "digits"


@dataclass(frozen=True, kw_only=True)
class PublicData(_Data):
    name: Literal["fashion_mnist", "cifar10", "cifar100"]
    root: str | None = None
    download_url: str | None = None


@dataclass(frozen=True, kw_only=True)
class _Files(_Data):
    root: str
    channels: int = 3
    val_fraction: Between = 0.1
    split_seed: Natural = 0
    max_unreadable: BelowOne = 0.01
    fast_decode: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.channels not in (1, 3):
            raise UserError(f"data.channels: expected 1 (grey) or 3 (colour), got {self.channels}.")


@dataclass(frozen=True, kw_only=True)
class FolderData(_Files):
    name: Literal["folder"] = "folder"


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


DataConfig = Digits | PublicData | FolderData | ListData


def without_list_keys(section: Any) -> Any:
    """A config file sets its list's keys whatever `data=` then chooses. Drops those that the choice lacks."""
    name = section.get("name") if isinstance(section, dict) else None
    for kind in get_args(DataConfig):
        if name in get_args(get_type_hints(kind)["name"]):
            foreign = {each.name for each in fields(ListData)} - {each.name for each in fields(kind)}
            if dropped := [f"data.{key}" for key in section if key in foreign]:
                log_once(f"{', '.join(dropped)}: no effect with data={name}.")
            return {key: value for key, value in section.items() if key not in foreign}
    return section


def decodes_fast(data: DataConfig) -> bool:
    return isinstance(data, _Files) and data.fast_decode


def is_multilabel(data: DataConfig) -> bool:
    return isinstance(data, ListData) and data.multilabel
