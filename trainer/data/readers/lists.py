"""Images named in list files: PaddleClas's formats, and what spreadsheets and scripts make of them."""

import collections
import logging
import re
import unicodedata
from pathlib import Path

import numpy as np
import torch

from trainer.config.data import ListData
from trainer.data import splits
from trainer.data.readers import list_warnings
from trainer.data.readers.class_names import read_class_names as read_class_names
from trainer.data.readers.labels import MAX_CLASSES, as_name, as_number, as_value, is_one_name
from trainer.data.readers.list_index import ListIndex
from trainer.data.sources import Dataset, FileImages, Images, Pool
from trainer.runtime.errors import UserError, listing

log = logging.getLogger(__name__)


def load(config: ListData) -> Dataset:
    keys = ("train_list", "val_list", "test_list")
    lists = {key.removesuffix("_list"): ListIndex(config, key) for key in keys if getattr(config, key)}
    names, named = _classes(config, list(lists.values()))
    # Classes that a list of names implies have no numbers that a label could refer to.
    numbers = bool(config.class_names) or not named
    labelled = dict(zip(lists, _labelled(list(lists.values()), names, named, numbers), strict=True))
    if len(names) < 2 and not config.multilabel:
        raise UserError(
            f"{config.train_list}: every label is {names[0]}. A classifier needs two classes or more."
        )
    index = lists["train"]
    rows = index.sides
    if "train" not in rows:
        raise UserError(f"{config.train_list}: no line has train as its split.")
    parts = labelled | {side: _part(labelled["train"], some) for side, some in rows.items()}
    files = {side: each.identities for side, each in lists.items()}
    list_warnings.warn_of_repeats(
        parts, files | {side: index.identities[some] for side, some in rows.items()}
    )
    if not config.multilabel:
        list_warnings.warn_of_doubtful_classes(parts["train"], names, config.train_list)
    if "val" in parts and not config.folds:
        list_warnings.warn_of_divided_groups(index, rows)
        return Dataset(parts["train"], parts["val"], names, config.channels)
    if "val" in parts:
        log.info("The validation list or rows are not used: data.folds divides the training images.")
    pool = Pool(parts["train"], index.groups[rows["train"]])
    return splits.from_pool(pool, config, names, "data.val_list is not set")


def load_split(config: ListData, classes: list[str], split: str) -> Images | Pool | None:
    own_list = getattr(config, f"{split}_list") and not (config.folds and split == "val")
    if split == "test" and not own_list and config.columns.split is None:
        return None
    index = ListIndex(config, f"{split}_list" if own_list else "train_list")
    images, rows = _by_trained_classes(index, classes), index.sides
    if own_list:
        return images
    if split == "test" or (split in rows and not config.folds):
        return _part(images, rows[split]) if split in rows else None
    return Pool(_part(images, rows["train"]), index.groups[rows["train"]]) if "train" in rows else None


def _part(images: FileImages, rows: np.ndarray) -> FileImages:
    return images if len(rows) == len(images) else images.subset(torch.from_numpy(rows))


def _by_trained_classes(index: ListIndex, classes: list[str]) -> FileImages:
    """Labels are matched by name. A number is an index only into names, the run's or a file's."""
    config, named = index.config, classes != _numbered(len(classes))
    if not (config.class_names and named and Path(config.class_names).exists()):
        are_names = all(map(as_value, classes)) or all(as_name(text) in classes for text in index.texts)
        numbers = bool(config.class_names) or not (named and are_names)
        return _labelled([index], classes, named, numbers)[0]
    expected = config.num_classes or index.width or len(classes)
    names = read_class_names(Path(config.class_names), expected, config.encoding, config.first_label, classes)
    (images,) = _labelled([index], names, True, True)
    if names == classes:
        return images
    places = {as_name(name): place for place, name in enumerate(classes)}
    strangers = [name for name in names if as_name(name) not in places]
    if strangers or len(places) < len(classes):
        reason = f"{strangers[0]!r} is not one" if strangers else "it cannot be matched to those"
        raise UserError(f"data.class_names: {reason} of the checkpoint's classes, {', '.join(classes[:10])}.")
    order = torch.tensor([places[as_name(name)] for name in names])
    if config.multilabel:
        if sorted(order.tolist()) != list(range(len(classes))):
            raise UserError(
                f"data.class_names: it needs each of the checkpoint's {len(classes)} classes once."
            )
        images.labels = images.labels[:, order.argsort()]
    else:
        images.labels = order[images.labels]
    return images


def _numbered(count: int) -> list[str]:
    return [str(label) for label in range(count)]


def _classes(config: ListData, lists: list[ListIndex]) -> tuple[list[str], bool]:
    """The names of the classes, and whether they are more than their numbers."""
    train = lists[0]
    counts = train.counts()
    written_as_names = sum(count for text, count in counts.items() if as_number(text) is None)
    # A stray word among numbers is a mistake, as is a stray number among names.
    by_name = written_as_names > sum(counts.values()) / 2
    own = sorted({as_name(text) for text in counts if as_number(text) is None and is_one_name(text)})
    if train.declared and not all(re.fullmatch(r"(0|[1-9]\d*)(\.0*)?", as_name(text)) for text in counts):
        by_name, own = True, sorted(set(map(as_name, counts)))
        own = sorted(own, key=float) if all(map(as_value, own)) else own
    highest = (
        max(
            (
                number
                for index in lists[: 2 if config.class_names else 1]
                for number in map(as_number, index.texts)
                if number is not None and 0 <= number < MAX_CLASSES
            ),
            default=0,
        )
        - config.first_label
    )
    used = config.num_classes or train.width or (len(own) if by_name else highest + 1)
    if config.class_names:
        names = read_class_names(Path(config.class_names), used, config.encoding, config.first_label, own)
        origin = config.class_names
    elif by_name and own:
        names, origin = own, config.train_list
    elif len(train.column_names) == used:
        names, origin = train.column_names, config.train_list
    elif train.names_every_column and train.width:
        raise UserError(
            f"{config.train_list}: its header names {len(train.column_names)} classes, but its lines have "
            f"{train.width} numbers. Write 0 in each blank cell. {train.advice()}"
        )
    else:
        return [str(label + config.first_label) for label in range(max(1, used))], False
    if config.num_classes not in (None, len(names)):
        raise UserError(f"data.num_classes is {config.num_classes}, but {origin} has {len(names)}.")
    return names, True


def _labelled(lists: list[ListIndex], names: list[str], named: bool, numbers: bool) -> list[FileImages]:
    """Reports what is wrong with all the lists at once."""
    by_name = collections.defaultdict(list)
    for label, name in enumerate(names if named else ()):
        by_name[unicodedata.normalize("NFC", name)].append(label)
        if value := as_value(name):
            by_name[f"={value}"].append(label)
    labelled, problems = [], []
    for index in lists:
        # Beside labels that can only be names, one such as `007` is a name too, if a class has it.
        words = [text for text in index.texts if as_number(text) is None]
        all_names = bool(words) and all(as_name(text) in by_name for text in index.texts)
        labelled.append(index.label(len(names), by_name or None, numbers and not all_names))
        if mismatch := _match_columns(index, labelled[-1], names, lists[0].column_names):
            problems.append(f"{index.source}: {mismatch}")
        lines = [
            f"{index.source}, line {number}: {reason}{'.' * (not reason.endswith('?'))}"
            for number, reason in sorted(index.problems)
        ]
        if lines:
            problems += filter(
                None, [listing(lines, index.problem_count), _counting_from_1(index, names), index.advice()]
            )
    if problems:
        raise UserError("\n".join(dict.fromkeys(problems)))
    return labelled


def _match_columns(index: ListIndex, images: FileImages, names: list[str], in_training: list[str]) -> str:
    """Put a multi-label list's columns into the order of the classes. Returns why that cannot be done."""
    own = list(map(as_name, index.column_names))
    if len(own) != len(names) or index.width != len(own):
        return ""
    for order in (list(map(as_name, names)), list(map(as_name, in_training))):
        if own == order:
            return ""
        if sorted(own) == sorted(order) and len(set(own)) == len(own):
            images.labels = images.labels[:, [own.index(name) for name in order]]
            return ""
    if len(in_training) == len(own) and index.column_names is not in_training:
        return f"its header has the classes {own}, but the training list's has {in_training}."
    return ""


def _counting_from_1(index: ListIndex, names: list[str]) -> str:
    numbers = set(map(as_number, index.texts))
    looks_so = (
        not index.config.first_label and len(names) in numbers and not numbers & {0, len(names) + 1, None}
    )
    return "No label is 0. If they count from 1, add: data.first_label=1" if looks_so else ""
