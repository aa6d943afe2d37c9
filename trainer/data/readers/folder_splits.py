"""Finds the folders of each split below a root."""

import re
from pathlib import Path
from typing import NamedTuple

from trainer.config.data import FolderData
from trainer.data import splits
from trainer.data.images import has_image_extension, visible_entries
from trainer.data.readers.exclusion import Exclusion
from trainer.runtime.errors import UserError

# A folder called dev has never been a split, and making it one would change the data of earlier runs.
SIDES = {name: side for name, side in splits.SIDES.items() if name != "dev"}
_ALWAYS_SPLITS = ("train", "val", "valid", "validation")  # Other names may be classes.
_SIDE_IN_A_NAME = re.compile("|".join(sorted(SIDES, key=len, reverse=True)))


class Place(NamedTuple):
    """A folder that holds images of one split."""

    folder: Path
    above: tuple[str, ...] = ()  # the class folder that holds it, as in cat/train
    without: tuple[Path, ...] = ()  # the folders in it that belong to other splits


def places_of_splits(config: FolderData, exclusion: Exclusion) -> dict[str, list[Place]]:
    """For each split that exists. Class folders without splits are all for training."""
    root = Path(config.root)
    if not root.is_dir():
        raise UserError(f"data.root: there is no folder {root}.")
    tops = [root / name for name in sub_folders(root) if not exclusion.covers(name)]
    folders = _named_as_splits(tops, config)
    others = [path for path in tops if path not in folders.values()]
    if "train" not in folders and config.reader_version > 1:
        if pair := _named_alike(tops):
            return {side: [Place(folder)] for side, folder in pair.items()}
        if inside := _inside_each_class(others):
            return inside
        names = {path.name for path in others}
        beside = {side: path for side, path in _sides_of(tops).items() if set(sub_folders(path)) & names}
        if beside and "train" not in beside:
            places = {side: [Place(folder)] for side, folder in beside.items()}
            return places | {"train": [Place(root, without=tuple(beside.values()))]}
    if (
        "train" in folders
        or (folders and not others)
        or any(_is_always_a_split(each, config) for each in tops)
    ):
        return {side: [Place(folder)] for side, folder in folders.items()}
    return {"train": [Place(root)]}


def sub_folders(folder: Path) -> list[str]:
    entries = visible_entries(folder)
    for entry in entries:
        if entry.is_symlink() and not Path(entry).exists() and not Path(entry).suffix:
            # Passing over it would shift the index of every class after it.
            raise UserError(f"{entry.path} is a link to a folder that is missing. Mend or remove it.")
    return [entry.name for entry in entries if entry.is_dir()]


def _sides_of(folders: list[Path]) -> dict[str, Path]:
    """The first of the folders that has a name of each split."""
    named, found = {path.name.lower(): path for path in folders}, dict[str, Path]()
    for name, side in SIDES.items():
        if name in named:
            found.setdefault(side, named[name])
    return found


def _named_as_splits(tops: list[Path], config: FolderData) -> dict[str, Path]:
    # A class may be called training or test. A class holds images, and a split only folders.
    named = [path for path in tops if path.name.lower() in SIDES]
    if config.class_pattern and "train" in _sides_of(named):
        return _sides_of(named)
    folders = _sides_of([path for path in named if _is_always_a_split(path, config) or _holds_classes(path)])
    tests = [path for path in named if path.name.lower() == "test" and "train" in folders]
    return _sides_of(tests) | folders


def _is_always_a_split(folder: Path, config: FolderData) -> bool:
    """With a stated depth, a folder such as `train` or `valid` that holds no folders can only be a class."""
    return folder.name.lower() in _ALWAYS_SPLITS and not (config.class_depth and not sub_folders(folder))


def _holds_classes(folder: Path) -> bool:
    return len(sub_folders(folder)) > 1 and not _holds_images(folder)


def _holds_images(folder: Path) -> bool:
    return any(has_image_extension(entry.name) and entry.is_file() for entry in visible_entries(folder))


def _named_alike(tops: list[Path]) -> dict[str, Path]:
    """Splits whose names differ only in the split's word, such as seg_train and seg_test."""
    by_rest: dict[str, dict[str, Path]] = {}
    for path in tops:
        name = path.name.lower()
        if (word := _SIDE_IN_A_NAME.search(name)) and sub_folders(path) and not _holds_images(path):
            by_rest.setdefault(name.replace(word[0], "/", 1), {})[SIDES[word[0]]] = path
    found = [sides for sides in by_rest.values() if "train" in sides and len(sides) > 1]
    return found[0] if len(found) == 1 else {}


def _inside_each_class(classes: list[Path]) -> dict[str, list[Place]]:
    """The splits of CLASS/train and CLASS/val, if every class has those and nothing else."""
    places: dict[str, list[Place]] = {}
    for folder in classes if len(classes) > 1 else ():
        inner = [folder / name for name in sub_folders(folder)]
        sides = _sides_of(inner)
        if "train" not in sides or len(sides) < len(inner) or _holds_images(folder):
            return {}
        for side, path in sides.items():
            places.setdefault(side, []).append(Place(path, above=(folder.name,)))
    return places
