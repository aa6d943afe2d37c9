"""Images named in list files, in PaddleClas's formats."""

import codecs
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from trainer.config.data import ListData
from trainer.data.sources import Dataset, FileImages, Images, split
from trainer.errors import UserError

log = logging.getLogger(__name__)

_PROBLEMS_SHOWN = 10


def load(config: ListData) -> Dataset:
    names = read_class_names(Path(config.class_names)) if config.class_names else None
    if names and config.num_classes not in (None, len(names)):
        raise UserError(
            f"data.num_classes is {config.num_classes}, but {config.class_names} has {len(names)}."
        )
    count = len(names) if names else config.num_classes
    train: Images = _read_list(config, "train_list", count)
    count = count or (train.labels.shape[1] if config.multilabel else int(train.labels.max()) + 1)
    if count < 2 and not config.multilabel:
        raise UserError(f"{config.train_list}: every label is 0. A classifier needs two classes or more.")
    val: Images
    if config.val_list:
        val = _read_list(config, "val_list", count)
    else:
        train, val = split(train, config.val_fraction, config.split_seed)
        log.info(f"data.val_list is not set, so {len(val)} images are held out.")
    return Dataset(train, val, names or [str(label) for label in range(count)], config.channels)


def load_validation(config: ListData, classes: list[str]) -> Images:
    if config.val_list:
        return _read_list(config, "val_list", len(classes))
    return split(_read_list(config, "train_list", len(classes)), config.val_fraction, config.split_seed)[1]


def _lines(path: Path, key: str) -> Iterator[tuple[int, str]]:
    """The numbered lines that are not blank, whichever editor saved them."""
    if not path.is_file():
        raise UserError(f"data.{key}: there is no file {path}.")
    with path.open("rb") as file:
        wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    try:
        with path.open(encoding="utf-16" if wide else "utf-8-sig") as file:
            yield from ((number, text) for number, line in enumerate(file, 1) if (text := line.strip()))
    except UnicodeError:
        raise UserError(f"{path}: this is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None


def read_class_names(path: Path) -> list[str]:
    """Lines are `0 tench, Tinca tinca` in any order, or one bare name a line."""
    lines = dict(_lines(path, "class_names"))
    numbered = {number: re.fullmatch(r"(\d+)\s+(.+)", line) for number, line in lines.items()}
    if sum(map(bool, numbered.values())) <= len(lines) / 2:
        names = dict(enumerate(lines.values()))
    else:
        names = {}
        for number, found in numbered.items():
            if not found or int(found[1]) >= len(lines) or int(found[1]) in names:
                raise UserError(f"{path}, line {number}: expected a new index below {len(lines)} and a name.")
            names[int(found[1])] = found[2]
    if not names:
        raise UserError(f"data.class_names: {path} is empty.")
    return [names[index] for index in range(len(names))]


def _read_list(config: ListData, key: str, classes: int | None) -> FileImages:
    source = Path(getattr(config, key))
    delimiter = {"\\t": "\t", "tab": "\t"}.get(config.delimiter or "", config.delimiter)
    paths, labels, problems = [], [], []
    for number, line in _lines(source, key):
        try:
            path, text = _split_line(line, delimiter, config.multilabel)
            label = _targets(text, classes) if config.multilabel else _label(text, classes)
            if isinstance(label, list):
                classes = len(label)
            if not os.path.isfile(os.path.join(config.root, path)):  # noqa: PTH113, PTH118
                raise ValueError(f"there is no file {path!r} under data.root")
        except ValueError as error:
            problems.append(f"{source}, line {number}: {error}.")
        else:
            paths.append(path)
            labels.append(label)
    if problems:
        more = [f"... and {len(problems) - _PROBLEMS_SHOWN} more."] * (len(problems) > _PROBLEMS_SHOWN)
        raise UserError("\n".join(problems[:_PROBLEMS_SHOWN] + more))
    if not paths:
        raise UserError(f"data.{key}: {source} is empty.")
    targets: Tensor = torch.tensor(labels, dtype=torch.float32 if config.multilabel else torch.int64)
    return FileImages(config.root, paths, targets, config.channels)


def _split_line(line: str, delimiter: str | None, multilabel: bool) -> tuple[str, str]:
    """The label is last, so a path may hold spaces or the delimiter."""
    if multilabel and delimiter == ",":
        parts = line.split(",", 1)
    else:
        parts = line.rsplit(delimiter or ("\t" if "\t" in line else None), 1)
    if len(parts) != 2:
        between = f"{delimiter!r}" if delimiter else "a space or tab (or set data.delimiter)"
        raise ValueError(f"expected a path and a label with {between} between them")
    return parts[0].strip().replace("\\", "/"), parts[1].strip()


def _label(text: str, classes: int | None) -> int:
    if not text.removeprefix("-").isdecimal():
        hint = "; for several labels an image, set data.multilabel=true" if "," in text else ""
        raise ValueError(f"label {text!r} is not a whole number{hint}")
    label = int(text)
    if classes is not None and not 0 <= label < classes:
        raise ValueError(f"label {label} is out of range for {classes} classes (0 to {classes - 1})")
    if not 0 <= label < 10**6:
        raise ValueError(f"label {label} is no class index; they count from 0")
    return label


def _targets(text: str, classes: int | None) -> list[float]:
    try:
        targets = [float(part) for part in text.split(",")]
    except ValueError:
        targets = []
    if not targets or not all(0 <= target <= 1 for target in targets):
        raise ValueError(f"expected a 0 or 1 for each class, such as 0,1,0, but got {text!r}")
    if classes not in (None, len(targets)):
        raise ValueError(f"there are {len(targets)} labels for {classes} classes")
    return targets
