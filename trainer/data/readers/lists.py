"""Images named in list files: PaddleClas's formats, and what spreadsheets and scripts make of them."""

import collections
import logging
import unicodedata
from pathlib import Path

from trainer.config.data import ListData
from trainer.data.readers.class_names import read_class_names as read_class_names
from trainer.data.readers.list_index import MAX_CLASSES, ListIndex, as_name, as_number, is_one_name
from trainer.data.sources import Dataset, FileImages, Images, split
from trainer.runtime.errors import UserError, listing

log = logging.getLogger(__name__)


def load(config: ListData) -> Dataset:
    lists = [ListIndex(config, key) for key in ("train_list", "val_list") if getattr(config, key)]
    names, named = _classes(config, lists)
    # Classes that a list of names implies have no numbers that a label could refer to.
    numbers = bool(config.class_names) or not named
    parts = list(_labelled(lists, names, named, numbers))
    if len(names) < 2 and not config.multilabel:
        raise UserError(
            f"{config.train_list}: every label is {names[0]}. A classifier needs two classes or more."
        )
    if not config.multilabel:
        _warn_of_doubtful_classes(parts[0], names, config.train_list)
    if not config.val_list:
        parts = list(split(parts[0], config.val_fraction, config.split_seed))
        log.info(f"data.val_list is not set, so {len(parts[1])} images are held out.")
    return Dataset(parts[0], parts[1], names, config.channels)


def load_validation(config: ListData, classes: list[str]) -> Images:
    index = ListIndex(config, "val_list" if config.val_list else "train_list")
    (images,) = _labelled([index], classes, named=classes != _numbered(len(classes)), numbers=True)
    return images if config.val_list else split(images, config.val_fraction, config.split_seed)[1]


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
    highest = max(
        (
            number
            for index in lists[: 2 if config.class_names else 1]
            for number in map(as_number, index.texts)
            if number is not None and 0 <= number < MAX_CLASSES
        ),
        default=0,
    )
    used = config.num_classes or train.width or (len(own) if by_name else highest + 1)
    if config.class_names:
        names, origin = read_class_names(Path(config.class_names), used), config.class_names
    elif by_name and own:
        names, origin = own, config.train_list
    elif len(train.column_names) == used:
        names, origin = train.column_names, config.train_list
    else:
        return _numbered(max(1, used)), False
    if config.num_classes not in (None, len(names)):
        raise UserError(f"data.num_classes is {config.num_classes}, but {origin} has {len(names)}.")
    return names, True


def _labelled(lists: list[ListIndex], names: list[str], named: bool, numbers: bool) -> list[FileImages]:
    """Reports what is wrong with all the lists at once."""
    by_name = collections.defaultdict(list)
    for label, name in enumerate(names if named else ()):
        by_name[unicodedata.normalize("NFC", name)].append(label)
    labelled, problems = [], []
    for index in lists:
        # Beside labels that can only be names, one such as `007` is a name too, if a class has it.
        words = [text for text in index.texts if as_number(text) is None]
        all_names = bool(words) and all(as_name(text) in by_name for text in index.texts)
        labelled.append(index.label(len(names), by_name or None, numbers and not all_names))
        if index.column_names != names and sorted(index.column_names) == sorted(names):
            problems.append(f"{index.source}: its header has the classes in another order than {names}.")
        lines = [
            f"{index.source}, line {number}: {reason}{'.' * (not reason.endswith('?'))}"
            for number, reason in sorted(index.problems)
        ]
        problems += [listing(lines, index.problem_count)] * bool(lines)
    if problems:
        raise UserError("\n".join(dict.fromkeys(problems)))
    return labelled


def _warn_of_doubtful_classes(train: Images, names: list[str], source: str) -> None:
    empty = (train.labels.bincount(minlength=len(names)) == 0).nonzero()[:, 0].tolist()
    if empty:
        hint = " Labels count from 0." * (empty == [0])
        shown = ", ".join(names[label] for label in empty[:5]) + ", ..." * (len(empty) > 5)
        log.warning(f"{source} has no image for {len(empty)} of the {len(names)} classes: {shown}.{hint}")
    first_spellings: dict[str, str] = {}
    for name in names:
        plain = unicodedata.normalize("NFKC", name).casefold().strip(" .")
        if len(plain) > 1 and first_spellings.setdefault(plain, name) != name:
            log.warning(f"{source}: {first_spellings[plain]!r} and {name!r} are taken as two classes.")
            return
