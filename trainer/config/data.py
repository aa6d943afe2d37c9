"""The `data` section."""

from __future__ import annotations

import itertools
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from trainer.config import mappings
from trainer.config.registry import Part, Target, subclasses
from trainer.config.schema import (
    BelowOne,
    Bound,
    Count,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    names_of,
)
from trainer.config.transforms import DECODING_FAST, EvalSteps, Masking, Transform
from trainer.runtime.errors import UserError, log_once

if TYPE_CHECKING:
    from trainer.data.sources import Dataset, Images, Pool


@dataclass(frozen=True)
class Mix:
    mixup_alpha: NonNegative = 0.0
    cutmix_alpha: NonNegative = 0.0
    p: Fraction = 1.0
    cutmix_share: Fraction = 0.5


LIST_FILE_KEYS = ("train_list", "val_list", "test_list", "class_names")

_LEAST_STD_IN_LEVELS = 8  # Pixels from 0 to 1 have a std of at most 0.5, but 1 and 2 are used to scale them.

Column = Natural | str  # a number from 0, or a name in the header


class HoldOut(NamedTuple):
    """How validation images are drawn from the training images."""

    fraction: float = 0.0
    seed: int = 0
    by_group: bool = False


@dataclass(frozen=True)
class Columns:
    path: Column | None = None
    label: Column | tuple[Column, ...] | None = None
    group: Column | None = None
    split: Column | bool | None = None  # None: a new run follows a column that names splits

    def __post_init__(self) -> None:
        if self.split is True:
            raise UserError("data.columns.split: give the column's name or number, or false for none.")
        if len(set(self.given)) < len(self.given):
            raise UserError(f"data.columns: a column can have only one use, but these are {self.given}.")

    @property
    def labels(self) -> tuple[Column, ...]:
        if self.label is None:
            return ()
        return self.label if isinstance(self.label, tuple) else (self.label,)

    @property
    def split_column(self) -> Column | None:
        return None if self.split is False else self.split

    @property
    def given(self) -> list[Column]:
        return [each for each in (self.path, *self.labels, self.group, self.split_column) if each is not None]

    @property
    def by_name(self) -> bool:
        return any(isinstance(column, str) for column in self.given)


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
    eval_transforms: EvalSteps = ()
    mix: Mix = field(default_factory=Mix)
    intensity_range: (
        Annotated[tuple[float, float], Bound("[black, white]", lambda pair: pair[0] != pair[1])] | None
    ) = None
    page: Natural | None = None
    bands: Annotated[tuple[Natural, ...], Bound("1 or 3 bands", lambda some: len(some) in (1, 3))] | None = (
        None
    )
    background: Annotated[int, Bound("from 0 to 255", lambda level: 0 <= level <= 255)] | None = None
    decoding: Literal["declared", "pillow"] | None = None
    folds: Annotated[int, Bound("at least 2", lambda value: value >= 2)] | None = None
    fold: Natural | Literal["all"] = 0
    leaks: Literal["exclude", "keep"] = "exclude"
    sampler: Literal["uniform", "balanced"] = "uniform"

    def __post_init__(self) -> None:
        for step, following in itertools.pairwise(self.train_transforms):
            if isinstance(step, Masking) and not isinstance(following, Masking):
                raise UserError(
                    f"data.train_transforms: {step.name} acts on the normalised image. Put it last."
                )
        if not self.folds if self.fold == "all" else self.fold >= (self.folds or 1):
            limit = f"there are {self.folds} folds, counted from 0" if self.folds else "data.folds is not set"
            raise UserError(f"data.fold is {self.fold}, but {limit}.")
        if self.stated_channels not in (None, 1, 3):
            raise UserError(f"data.channels: expected 1 (grey) or 3 (colour), got {self.stated_channels}.")

    @property
    def stated_channels(self) -> int | None:
        """`data.channels`, or None for a built-in data set, whose images decide."""
        return None

    @property
    def is_multilabel(self) -> bool:
        return False

    @property
    def decodes_fast(self) -> bool:
        return False

    @property
    def unreadable_share(self) -> float:
        """The share of the training images that may be unreadable before the run stops."""
        return 0.0

    @property
    def hold_out(self) -> HoldOut:
        return HoldOut()

    @property
    def holds_nothing_out(self) -> bool:
        """Whether a run has no validation images, unless the data has a split of them."""
        return False

    @property
    def origin(self) -> str:
        """The folder or the name of the data, for a report."""
        return self.name

    def with_absolute_paths(self) -> DataConfig:
        """A config that means the same from any working folder."""
        return self

    def settled(self, resumed: DataConfig | None) -> DataConfig:
        """With what the data itself decides. A `resumed` run keeps what was decided for it."""
        return self

    def is_same_source(self, other: DataConfig) -> bool:
        """For data that is not in files: whether both configs give the same images."""
        return self.name == other.name

    @property
    def training_sizes(self) -> tuple[tuple[int, int], ...]:
        """Each of `multi_scale` as (height, width)."""
        return tuple((size, size) if isinstance(size, int) else size for size in self.multi_scale)

    def build(self) -> Dataset:
        raise NotImplementedError

    def build_split(self, classes: list[str], split: str) -> Images | Pool | None:
        """`val` or `test` alone, labelled by a trained model's classes, or the pool to draw `val` from.

        For image files, `train` gives the pool of training images.
        """
        if split == "test":
            return None
        dataset = self.build()
        if dataset.classes != classes:
            raise UserError(f"data: {self.name} has other classes than the checkpoint.")
        return dataset.val

    def idle_keys(self) -> Iterator[tuple[str, str]]:
        yield "cache", "it is for the image files of data=folder and data=list"
        if not isinstance(self, CustomData):
            yield "intensity_range", "these images have 8 bits"
            # Every run records `declared`, so only another decoding can be the user's.
            keys = "page bands background" + ("" if self.decoding == "declared" else " decoding")
            yield keys, "these images are not read from files"


@dataclass(frozen=True, kw_only=True)
class Digits(DataConfig):
    name: Literal["digits"] = "digits"

    def build(self) -> Dataset:
        from trainer.data.readers import public
        from trainer.data.splits import with_folds

        return with_folds(public.digits(), self)


@dataclass(frozen=True, kw_only=True)
class PublicData(DataConfig):
    name: Literal["fashion_mnist", "cifar10", "cifar100"]
    root: str | None = None
    download_url: str | None = None

    def with_absolute_paths(self) -> PublicData:
        return self if self.root is None else replace(self, root=_absolute(self.root))

    def build(self) -> Dataset:
        from trainer.data.readers import public
        from trainer.data.splits import with_folds

        load = public.fashion_mnist if self.name == "fashion_mnist" else public.cifar
        return with_folds(load(self), self)


@dataclass(frozen=True, kw_only=True)
class FileData(DataConfig):
    """Image files below a root, from which a validation set can be held out."""

    root: str
    channels: int = 3
    val_fraction: BelowOne = 0.1
    split_seed: Natural = 0
    max_unreadable: BelowOne = 0.01
    fast_decode: bool = True
    exclude: str | tuple[str, ...] | None = ()
    label_map: Any = None  # a mapping from text to text or None, once it is parsed
    # Runs of earlier releases have 1: their files and labels are taken as then, and no doubt stops them.
    reader_version: Annotated[int, Bound("1 or 2", lambda value: value in (1, 2))] = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "exclude", self.globs)
        object.__setattr__(self, "label_map", mappings.parsed(self.label_map, "data.label_map", lists=False))

    @property
    def globs(self) -> tuple[str, ...]:
        """`data.exclude`, which may be given as a single glob."""
        return (self.exclude,) if isinstance(self.exclude, str) else self.exclude or ()

    @property
    def stated_channels(self) -> int:
        return self.channels

    @property
    def decodes_fast(self) -> bool:
        return self.fast_decode

    @property
    def unreadable_share(self) -> float:
        return self.max_unreadable

    @property
    def hold_out(self) -> HoldOut:
        return HoldOut(self.val_fraction, self.split_seed)

    @property
    def holds_nothing_out(self) -> bool:
        return not (self.val_fraction or self.folds)

    @property
    def origin(self) -> str:
        return self.root

    def with_absolute_paths(self) -> FileData:
        cache = _absolute(self.cache) if self.cache and isinstance(self.cache, str) else self.cache
        return replace(self, root=_absolute(self.root), cache=cache)

    def settled(self, resumed: DataConfig | None) -> FileData:
        return replace(self, reader_version=resumed.reader_version) if isinstance(resumed, FileData) else self

    def idle_keys(self) -> Iterator[tuple[str, str]]:
        first = self.train_transforms[:1]
        if not (self.cache or (first and isinstance(first[0], DECODING_FAST))):
            yield "fast_decode", "the first step is no random zoom, shrink or resized crop, and no letterbox"
        if self.folds:
            yield "val_fraction", "data.folds is set"


def _is_a_depth(value: int | str) -> bool:
    return value == "leaf" if isinstance(value, str) else value >= 1


@dataclass(frozen=True, kw_only=True)
class FolderData(FileData):
    name: Literal["folder"] = "folder"
    # None is 1 too, but then a layout that suggests other classes is refused.
    class_depth: Annotated[int | str, Bound("a depth from 1, or leaf", _is_a_depth)] | None = None
    class_pattern: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.class_pattern is None:
            return
        if self.class_depth not in (None, 1):
            raise UserError("data.class_depth and data.class_pattern both say what the class is. Keep one.")
        try:
            groups = re.compile(self.class_pattern).groups
        except re.error as error:
            raise UserError(f"data.class_pattern: this is no regular expression ({error}).") from None
        if not groups:
            raise UserError("data.class_pattern: put the class in parentheses, as in ([a-z]+)_[0-9]+.")

    def build(self) -> Dataset:
        from trainer.data.readers import folder

        return folder.load(self)

    def build_split(self, classes: list[str], split: str) -> Images | Pool | None:
        from trainer.data.readers import folder

        return folder.load_split(self, classes, split)


@dataclass(frozen=True, kw_only=True)
class ListData(FileData):
    name: Literal["list"] = "list"
    train_list: str = "train_list.txt"
    val_list: str | None = None
    val_root: str | None = None
    multilabel: bool = False
    delimiter: str | None = None
    class_names: str | None = None
    num_classes: Count | None = None
    test_list: str | None = None
    columns: Columns = field(default_factory=Columns)
    header: bool | None = None
    suffix: str = ""
    encoding: str | None = None
    tag_separator: str | None = None
    first_label: Natural = 0
    test_root: str | None = None
    class_names_skip: Natural | None = None
    where: Any = None  # a mapping from columns to lists of text, once it is parsed
    conflicts: Literal["refuse", "drop", "keep"] = "refuse"
    blank_groups: Literal["refuse", "above", "alone"] = "refuse"
    group_spellings: Literal["refuse", "join", "keep"] = "refuse"

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "where", mappings.parsed(self.where, "data.where", lists=True))
        if len(self.columns.labels) > 1:
            object.__setattr__(self, "multilabel", True)
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise UserError(f"data.encoding: Python knows no text encoding {self.encoding!r}.") from None
        if self.is_table and len(self.between or ",") != 1:
            raise UserError("data.delimiter: with data.columns, it must be one character.")
        if self.header is False and self.names_a_column:
            raise UserError("data.header is false, so give data.columns and data.where by number.")
        if self.columns.split_column is not None and (self.val_list or self.test_list):
            raise UserError(
                "data.columns.split takes the place of data.val_list and data.test_list. Keep one."
            )

    @property
    def is_multilabel(self) -> bool:
        return self.multilabel

    @property
    def hold_out(self) -> HoldOut:
        return HoldOut(self.val_fraction, self.split_seed, by_group=self.columns.group is not None)

    @property
    def is_table(self) -> bool:
        is_json = self.reader_version > 1 and self.train_list.lower().endswith((".json", ".jsonl"))
        return bool(self.columns.given or self.where or is_json)

    @property
    def wanted(self) -> dict[Column, list[str]]:
        """`data.where`. A key of digits is a column's number, unless other columns go by name."""
        where = self.where or {}
        are_names = self.columns.by_name or not all(key.isdecimal() for key in where)
        return {key if are_names else int(key): values for key, values in where.items()}

    @property
    def names_a_column(self) -> bool:
        return self.columns.by_name or any(isinstance(column, str) for column in self.wanted)

    @property
    def lists(self) -> dict[str, str]:
        """The list file of each split that has one."""
        further = {"val": self.val_list, "test": self.test_list}
        return {"train": self.train_list} | {split: name for split, name in further.items() if name}

    def with_absolute_paths(self) -> ListData:
        """A list file is sought under the root first, and then in the working folder."""
        config: Any = super().with_absolute_paths()
        roots = {"val_root": self.val_root, "test_root": self.test_root}
        paths = {key: _absolute(root) for key, root in roots.items() if root}
        for key in LIST_FILE_KEYS:
            if name := getattr(self, key):
                given = Path(name).expanduser()
                under_root = Path(config.root, given)
                is_elsewhere = given.exists() and not under_root.exists()
                paths[key] = _absolute(name) if is_elsewhere else str(under_root)
        return replace(config, **paths)

    def settled(self, resumed: DataConfig | None) -> ListData:
        from trainer.data.readers import lists

        config: Any = super().settled(resumed)
        had_a_hold_out = isinstance(resumed, ListData) and not resumed.val_list
        if self.val_list is None and not had_a_hold_out and (found := lists.namesake(self, "val")):
            log_once(f"The validation list is {found}. An empty data.val_list= ignores it.", logging.INFO)
            config = replace(config, val_list=found)
        if self.columns.split is not None or config.val_list or config.test_list:
            return config
        if isinstance(resumed, ListData):
            split = resumed.columns.split
        elif (split := lists.split_column(self)) is not None:
            log_once(f"The column {split!r} gives each image's split. data.columns.split=false ignores it.")
        return replace(config, columns=replace(self.columns, split=split))

    @property
    def between(self) -> str | None:
        """`data.delimiter`, with `tab` and `\\t` turned into a tab."""
        return {"\\t": "\t", "tab": "\t"}.get(self.delimiter or "", self.delimiter)

    def build(self) -> Dataset:
        from trainer.data.readers import lists

        return lists.load(self)

    def build_split(self, classes: list[str], split: str) -> Images | Pool | None:
        from trainer.data.readers import lists

        return lists.load_split(self, classes, split)

    def idle_keys(self) -> Iterator[tuple[str, str]]:
        yield from super().idle_keys()
        if self.val_list and not self.folds:
            yield "val_fraction split_seed", "data.val_list is set"
        if not self.val_list:
            yield "val_root", "data.val_list is not set"
        if not self.test_list:
            yield "test_root", "data.test_list is not set"
        if not self.class_names:
            yield "class_names_skip", "data.class_names is not set"
        if self.columns.group is None:
            yield "blank_groups group_spellings", "data.columns.group is not set"
        if not self.is_table:
            yield "header", "data.columns is not set"
        if not (self.multilabel and self.is_table) or len(self.columns.labels) > 1:
            yield "tag_separator", "it is for multi-label data with one column in data.columns.label"


@dataclass(frozen=True, kw_only=True)
class CustomData(Target, DataConfig):
    name: Literal["custom"] = "custom"
    channels: int = 3
    multilabel: bool = False
    section = "data"

    @property
    def stated_channels(self) -> int:
        return self.channels

    @property
    def is_multilabel(self) -> bool:
        return self.multilabel

    def is_same_source(self, other: DataConfig) -> bool:
        return isinstance(other, CustomData) and (self._target_, self.args) == (other._target_, other.args)

    def check_target(self) -> None:
        if "split" in self.args:
            raise UserError("data.args.split: leave it out. The target is called with train and with val.")
        self.code.require_arguments(0, {"split": "train", **self.args})

    def build(self) -> Dataset:
        from trainer.data.readers import custom

        return custom.load(self)

    def build_split(self, classes: list[str], split: str) -> Images | Pool | None:
        from trainer.data.readers import custom

        return custom.load_split(self, classes, split)


Statistic = tuple[float, ...] | None


def on_the_unit_scale(mean: Statistic, std: Statistic, section: str) -> tuple[Statistic, Statistic]:
    """Pixels are normalised from 0 to 1, but other tools give their mean and std from 0 to 255."""
    highest_mean, lowest_std = max(mean or [0]), min(std or [0])
    if highest_mean <= 1 and lowest_std < _LEAST_STD_IN_LEVELS:
        return mean, std
    # A std of 1 beside a mean in levels is Caffe's way, which leaves the inputs in levels.
    if highest_mean > 255 or 0 < highest_mean <= 1 or 0 < lowest_std < 1:
        raise UserError(
            f"{section}.mean, {section}.std: these fit neither the scale from 0 to 1 nor that from 0 to 255. "
            "Give both from 0 to 1, as in mean=[0.485,0.456,0.406] and std=[0.229,0.224,0.225]."
        )
    log_once(f"{section}.mean and {section}.std are taken to be from 0 to 255, and are divided by 255.")
    return mean and tuple(each / 255 for each in mean), std and tuple(each / 255 for each in std)


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().resolve())


def without_list_keys(section: Any) -> Any:
    """The section without the keys of `data=list` that a config file set, if `data=` chose another source."""
    name = section.get("name") if isinstance(section, dict) else None
    for kind in subclasses(DataConfig):
        if name in names_of(kind):
            foreign = {each.name for each in fields(ListData)} - {each.name for each in fields(kind)}
            if kind is CustomData:
                foreign.discard("root")  # It was likely meant for `args`, so it stays and is refused.
            if dropped := [f"data.{key}" for key in section if key in foreign]:
                log_once(f"{', '.join(dropped)}: no effect with data={name}.")
            return {key: value for key, value in section.items() if key not in foreign}
    return section
