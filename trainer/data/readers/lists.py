"""Images named in list files: PaddleClas's formats, and what spreadsheets and scripts make of them."""

import collections
import dataclasses
import logging
import re
from pathlib import Path

import numpy as np
import torch

from trainer.config.data import Column, ListData
from trainer.data import splits
from trainer.data.images import visible_entries
from trainer.data.readers import groups
from trainer.data.readers.class_names import read_class_names
from trainer.data.readers.exclusion import Exclusion
from trainer.data.readers.label_map import LabelMap
from trainer.data.readers.labels import MAX_CLASSES, Classes, as_name, as_number, is_number, is_one_name
from trainer.data.readers.list_index import ListIndex
from trainer.data.readers.list_paths import ListRoot
from trainer.data.readers.list_text import ListFile
from trainer.data.readers.table import Table
from trainer.data.sources import Dataset, FileImages, Images, Pool
from trainer.data.splits import SIDES
from trainer.runtime import shell
from trainer.runtime.errors import UserError, first_few

log = logging.getLogger(__name__)

_INDEX = re.compile(r"(0|[1-9]\d*)(\.0*)?")  # In a table, any other number is a name, such as 007 or 0.33.


def load(config: ListData) -> Dataset:
    label_map, exclusion = LabelMap(config.label_map), Exclusion(config.globs)
    lists = {"train": ListIndex(config, "train", label_map, exclusion)}
    known = list(map(as_name, lists["train"].labels.texts))
    lists |= {
        split: ListIndex(config, split, label_map, exclusion, known) for split in list(config.lists)[1:]
    }
    in_order, is_checked = list(lists.values()), config.reader_version > 1
    classes = _classes(config, in_order)
    if not any(index.problems() for index in in_order):
        label_map.require_no_typo(classes.names if config.class_names else ())
    # Classes that come from the labels' own names have no numbers that a label could refer to.
    numbers_are_indices = bool(config.class_names) or not classes.named
    doubts = _doubtful_labels(in_order, classes, label_map) if is_checked else ""
    parts = dict(zip(lists, _labelled(in_order, classes, numbers_are_indices, doubts), strict=True))
    exclusion.announce()
    if len(classes.names) < 2 and not config.multilabel:
        raise UserError(
            f"{config.train_list}: every label is {classes.names[0]}. A classifier needs two classes or more."
        )
    rows = lists["train"].sides
    if "train" not in rows:
        raise UserError(f"{config.train_list}: no line has train as its split.")
    parts |= {side: _part(parts["train"], some) for side, some in rows.items()}
    _require_labels_to_learn(parts["train"], classes, config, label_map)
    if "val" in parts and not config.folds:
        return splits.of_files(parts["train"], parts["val"], config, classes.names)
    if "val" in parts:
        log.info("The validation list or rows are not used: data.folds divides the training images.")
    return splits.of_files(parts["train"], None, config, classes.names)


def load_split(config: ListData, classes: list[str], split: str) -> Images | Pool | None:
    if split == "test" and config.test_list is None:
        config = dataclasses.replace(config, test_list=namesake(config, "test"))
    wants_the_pool = split == "train" or (split == "val" and bool(config.folds))
    if split in config.lists and not wants_the_pool:
        return _by_trained_classes(ListIndex(config, split, classes=classes), classes)
    if split == "test" and config.columns.split_column is None:
        return None
    index = ListIndex(config, "train", classes=classes)
    images, rows = _by_trained_classes(index, classes), index.sides
    if split in rows and not wants_the_pool:
        return _part(images, rows[split])
    if split == "test" or "train" not in rows:
        return None
    return Pool(_part(images, rows["train"]))


def namesake(config: ListData, split: str) -> str | None:
    """For a training list such as train/metadata.csv: the file of that name in another split's folder."""
    own = Path(config.train_list)
    if (
        SIDES.get(own.parent.name.lower()) != "train"
        or not own.is_file()
        or config.columns.split_column is not None
    ):
        return None
    folders = (each for each in visible_entries(own.parent.parent) if SIDES.get(each.name.lower()) == split)
    return next((str(path) for each in folders if (path := Path(each, own.name)).is_file()), None)


def split_column(config: ListData) -> Column | None:
    """The column of the training list that names each row's split, if there is one."""
    file = ListFile(Path(config.train_list), "train_list", config.encoding)
    exists = ListRoot(config, "train").exists
    if config.is_table:
        return Table(file, config, exists).split_column()
    try:  # A list is a table too, if its header has the usual names for the path and the label.
        by_its_header = dataclasses.replace(config, header=True)
        table = Table(file, by_its_header, exists)
    except UserError:
        return None
    return found if isinstance(found := table.split_column(), str) else None


def _part(images: FileImages, rows: np.ndarray) -> FileImages:
    return images if len(rows) == len(images) else images.subset(torch.from_numpy(rows))


def _by_trained_classes(index: ListIndex, trained: list[str]) -> FileImages:
    """Labels are matched by name. A number is an index into the file of names, or else the run's classes."""
    config = index.config
    named = trained != [str(label) for label in range(len(trained))]
    if not (config.class_names and named and Path(config.class_names).exists()):
        are_names = all(map(is_number, trained)) or all(
            as_name(text) in trained for text in index.labels.texts
        )
        numbers_are_indices = bool(config.class_names) or not (named and are_names)
        return _labelled([index], Classes(trained, named), numbers_are_indices)[0]
    names = read_class_names(config, config.num_classes or index.labels.width or len(trained), trained)
    (images,) = _labelled([index], Classes(names), numbers_are_indices=True)
    if names == trained:
        return images
    places = {as_name(name): place for place, name in enumerate(trained)}
    strangers = [name for name in names if as_name(name) not in places]
    if strangers or len(places) < len(trained):
        reason = f"{strangers[0]!r} is not one" if strangers else "it cannot be matched to those"
        raise UserError(f"data.class_names: {reason} of the checkpoint's classes, {', '.join(trained[:10])}.")
    order = torch.tensor([places[as_name(name)] for name in names])
    if config.multilabel and sorted(order.tolist()) != list(range(len(trained))):
        raise UserError(f"data.class_names: it needs each of the checkpoint's {len(trained)} classes once.")
    images.labels = images.labels[:, order.argsort()] if config.multilabel else order[images.labels]
    return images


def _classes(config: ListData, lists: list[ListIndex]) -> Classes:
    """From the file of names, the training labels' own names, a header, or else the highest number."""
    train, counts = lists[0], lists[0].labels.counts()
    words = [text for text in counts if as_number(text) is None]
    # A stray word among numbers is a mistake, as is a stray number among names.
    by_name = sum(counts[word] for word in words) > sum(counts.values()) / 2
    own = sorted({as_name(word) for word in words if is_one_name(word)})
    # Choosing rows or labels can leave gaps among the numbers, which are then no classes.
    is_chosen = (config.label_map or config.where) and not (config.class_names or config.num_classes)
    distinct = set(map(as_number, counts))
    has_gaps = (
        is_chosen and not words and distinct != {config.first_label + at for at in range(len(distinct))}
    )
    if has_gaps or (train.declared and not all(_INDEX.fullmatch(as_name(text)) for text in counts)):
        by_name, own = True, sorted(set(map(as_name, counts)))
        own = sorted(own, key=float) if all(map(is_number, own)) else own
    counted = lists[:2] if config.class_names else [train]
    numbers = (as_number(text) or 0 for index in counted for text in index.labels.texts)
    highest = max((number for number in numbers if 0 <= number < MAX_CLASSES), default=0)
    used = (
        config.num_classes
        or train.labels.width
        or (len(own) if by_name else highest - config.first_label + 1)
    )
    if config.class_names:
        names = read_class_names(config, used, own, lacks_0=not words and 1 in distinct and 0 not in distinct)
    elif by_name and own:
        names = own
    elif len(train.labels.column_names) == used:
        names = train.labels.column_names
    elif train.names_every_column and train.labels.width:
        raise UserError(
            f"{config.train_list}: its header names {len(train.labels.column_names)} classes, but its "
            f"lines have {train.labels.width} numbers. Write 0 in each blank cell. {train.advice()}"
        )
    else:
        return Classes([str(label + config.first_label) for label in range(max(1, used))], named=False)
    if config.num_classes not in (None, len(names)):
        origin = config.class_names or config.train_list
        raise UserError(f"data.num_classes is {config.num_classes}, but {origin} has {len(names)}.")
    return Classes(names)


def _doubtful_labels(lists: list[ListIndex], classes: Classes, label_map: LabelMap) -> str:
    """Labels that may be no classes of their own. Those in a file of class names are beyond doubt."""
    config, counts = lists[0].config, collections.Counter[str]()
    for index in lists:
        counts.update(index.labels.column_names)
        for text, count in index.labels.counts().items():
            number = as_number(text) if config.class_names or not classes.named else None
            counts[as_name(text) if number is None else str(number)] += count
    known = classes.names if config.class_names or (config.num_classes and not classes.named) else ()
    may_be_tags = config.is_table and not (config.multilabel or known)
    for label in sorted(counts.keys() - label_map.given.values()) if may_be_tags else ():
        mark = re.search("[,;|]", label)
        if mark and all(part.strip() in counts for part in label.split(mark[0])) and not label[0].isdigit():
            return (
                f"{config.train_list}: the label {label!r} lists other labels. If it is a class of its own, "
                f"say so with {label_map.override_with({label: label})}\nTo take the labels as tags, add: "
                f"data.multilabel=true {shell.quote(f'data.tag_separator={mark[0]}')}"
            )
    return label_map.doubts(counts, config.train_list, known)


def _require_labels_to_learn(
    train: FileImages, classes: Classes, config: ListData, label_map: LabelMap
) -> None:
    is_checked = config.reader_version > 1
    if config.multilabel:
        if is_checked and not train.labels.max() > 0:
            raise UserError(
                f"{config.train_list}: no training image has any tag, so there is nothing to learn. "
                "Give the columns that hold the tags as data.columns.label."
            )
        return
    counts = train.labels.bincount(minlength=len(classes.names)).tolist()
    absent = [name for name, count in zip(classes.names, counts, strict=True) if not count]
    if absent and is_checked and classes.named and not config.class_names:
        raise UserError(
            f"{config.train_list}: no training row has the label {first_few(list(map(repr, absent)))}. "
            "To keep such a class all the same, list the classes in data.class_names.\n"
            f"To drop its other rows, add: {label_map.override_with(dict.fromkeys(absent))}"
        )
    if absent:  # A subset of a data set keeps the whole set's numbering.
        hint = " If labels count from 1, add data.first_label=1." if absent == classes.names[:1] else ""
        log.warning(
            f"{config.train_list} has no image for {len(absent)} of the {len(counts)} classes: "
            f"{first_few(absent, 5)}.{hint}"
        )


def _labelled(
    lists: list[ListIndex], classes: Classes, numbers_are_indices: bool, doubts: str = ""
) -> list[FileImages]:
    """The images of each list. What is wrong with any of the lists is one error, which ends in the keys.

    `doubts` are those about the labels of all the lists.
    """
    labelled, problems, advice = [], [], []
    for index in lists:
        # Beside labels that can only be names, one such as `007` is a name too, if a class has that name.
        has_words = any(as_number(text) is None for text in index.labels.texts)
        all_names = has_words and all(as_name(text) in classes.by_name for text in index.labels.texts)
        labelled.append(index.labelled(classes, numbers_are_indices and not all_names))
        problems.append(_match_columns(index, labelled[-1], classes.names, lists[0].labels.column_names))
        if lines := index.problems():
            problems.append(lines)
            advice += [_counting_from_1(index, len(classes.names)), index.advice()]
    if not any(advice):
        advice = [doubts]
    if not any(problems + advice):  # Each of these may be gone once the keys above are added.
        cells = (cell for index in lists for cell in index.used_groups())
        advice = [
            next(filter(None, (index.doubts() for index in lists)), "")
            or groups.twins(cells, lists[0].config)
        ]
    if any(problems + advice):
        raise UserError("\n".join(dict.fromkeys(filter(None, problems + advice))))
    return labelled


def _match_columns(index: ListIndex, images: FileImages, names: list[str], in_training: list[str]) -> str:
    """Puts a multi-label list's columns into the order of the classes, or returns why it cannot."""
    own = list(map(as_name, index.labels.column_names))
    if len(own) != len(names) or index.labels.width != len(own):
        return ""
    for order in (list(map(as_name, names)), list(map(as_name, in_training))):
        if own == order:
            return ""
        if sorted(own) == sorted(order) and len(set(own)) == len(own):
            images.labels = images.labels[:, [own.index(name) for name in order]]
            return ""
    if len(in_training) != len(own):
        return ""
    return f"{index.file.path}: its header has the classes {own}, but the training list's has {in_training}."


def _counting_from_1(index: ListIndex, classes: int) -> str:
    numbers = set(map(as_number, index.labels.texts))
    if index.config.first_label or classes not in numbers or numbers & {0, classes + 1, None}:
        return ""
    return "No label is 0. If they count from 1, add: data.first_label=1"
