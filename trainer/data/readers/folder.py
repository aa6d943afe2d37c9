"""Images in one folder per class."""

import logging
import os
import unicodedata
from pathlib import Path

import torch

from trainer.config.data import FolderData
from trainer.data import splits
from trainer.data.images import find_images, has_image_extension, is_clutter, visible_entries
from trainer.data.sources import Dataset, FileImages, Images, PathBlock, Pool
from trainer.runtime.errors import UserError, listing, suggest

log = logging.getLogger(__name__)

# A folder called dev has never been a split, and making it one would change the data of earlier runs.
_SIDES = {name: side for name, side in splits.SIDES.items() if name != "dev"}
_ALWAYS_SPLITS = ("train", "val", "valid", "validation")  # Other names may be classes.


def load(config: FolderData) -> Dataset:
    folders = _split_folders(config)
    train_folder, val_folder = folders.get("train"), folders.get("val")
    if train_folder is None:
        raise UserError(f"data.root: {config.root} has no train folder. Expected train/CLASS/IMAGE there.")
    if isinstance(config.cache, str):
        cache = Path(config.cache)
        for read in filter(None, (train_folder, val_folder)):
            if cache.is_relative_to(read) and not any(map(is_clutter, cache.relative_to(read).parts)):
                raise UserError(
                    f"data.cache: {cache} would be taken for a class of {read}. Put it elsewhere."
                )
    classes = _class_folders(train_folder)
    if len(classes) < 2:
        raise UserError(
            f"data.root: {train_folder} needs a folder of images for each of two classes or more."
        )
    _warn_of_a_level_too_high(train_folder, classes)
    train = _index(train_folder, classes, config)
    counts = train.labels.bincount(minlength=len(classes)).tolist()
    if 0 in counts:
        empty = train_folder / classes[counts.index(0)]
        raise UserError(f"{empty} has no images. Fill or remove this class.")
    if not val_folder or config.folds:
        if val_folder:
            log.info(f"{val_folder} is not used: data.folds divides the training images.")
        return splits.of_files(train, None, config, classes)
    if (config.val_fraction, config.split_seed) != (FolderData.val_fraction, FolderData.split_seed):
        log.info(f"data.val_fraction and data.split_seed have no effect: {val_folder} exists.")
    return splits.of_files(train, _index(val_folder, classes, config), config, classes)


def load_split(config: FolderData, classes: list[str], split: str) -> Images | Pool | None:
    folders = _split_folders(config)
    if split in folders and (split == "test" or (split == "val" and not config.folds)):
        return _index(folders[split], classes, config)
    if split == "test":
        return None
    source = folders.get("train", Path(config.root))
    return Pool(_index(source, classes, config), flat=source == Path(config.root))


def _split_folders(config: FolderData) -> dict[str, Path]:
    """The folder of each split that exists. Class folders without splits are all for training."""
    root = Path(config.root)
    if not root.is_dir():
        raise UserError(f"data.root: there is no folder {root}.")
    named, folders = {name.lower(): root / name for name in _class_folders(root)}, {}
    for name, side in _SIDES.items():
        # A class may be called training or test. A class holds images, and a split only folders.
        if name in named and side not in folders and (name in _ALWAYS_SPLITS or _holds_classes(named[name])):
            folders[side] = named[name]
    if "train" in folders and "test" in named:
        folders.setdefault("test", named["test"])
    others = [path for path in named.values() if path not in folders.values()]
    has_splits = "train" in folders or named.keys() & _ALWAYS_SPLITS or (folders and not others)
    return folders if has_splits else {"train": root}


def _holds_classes(folder: Path) -> bool:
    images = (entry for entry in visible_entries(folder) if has_image_extension(entry.name))
    return len(_class_folders(folder)) > 1 and not any(entry.is_file() for entry in images)


def _warn_of_a_level_too_high(folder: Path, classes: list[str]) -> None:
    shared = set(_class_folders(folder / classes[0]))
    for name in classes[1:]:
        shared &= set(_class_folders(folder / name)) if shared else set()
    if len(shared) > 1:
        log.warning(
            f"The classes are taken to be {', '.join(classes[:5])}, but each holds the same sub-folders: "
            f"{', '.join(sorted(shared)[:5])}. If either of these are splits, arrange the images as "
            "train/CLASS, val/CLASS and test/CLASS."
        )


def _class_folders(folder: Path) -> list[str]:
    entries = visible_entries(folder)
    for entry in entries:
        if entry.is_symlink() and not Path(entry).exists() and not Path(entry).suffix:
            # Passing over it would shift the index of every class after it.
            raise UserError(f"{entry.path} is a link to a folder that is missing. Mend or remove it.")
    return [entry.name for entry in entries if entry.is_dir()]


def _index(folder: Path, classes: list[str], config: FolderData) -> FileImages:
    """Labels go by name, so a split that lacks a class keeps the others' indices."""
    # macOS and other systems encode accents differently.
    label_of = {unicodedata.normalize("NFC", name): label for label, name in enumerate(classes)}
    label_of |= {name: label for label, name in enumerate(classes)}
    paths, labels, strangers = PathBlock(), [], []
    left_out = [entry.path for entry in visible_entries(folder) if has_image_extension(entry.name)]
    left_out = [path for path in left_out if Path(path).is_file()]
    root = os.path.join(Path(config.root), "")  # noqa: PTH118
    above = frozenset([folder.resolve(), *folder.resolve().parents])
    for name in _class_folders(folder):
        label = label_of.get(name, label_of.get(unicodedata.normalize("NFC", name)))
        for path in find_images(folder / name, above, left_out.append):
            if label is None:
                nearest = suggest(name, classes)
                strangers.append(f"{folder / name}: {name!r} is not one of the training classes.{nearest}")
                break
            paths.append(path.removeprefix(root))
            labels.append(label)
    if strangers:
        raise UserError(listing(strangers))
    if left_out:
        log.warning(
            f"{len(left_out)} image(s) are left out, being in no class folder or in a format that cannot be "
            f"read. The first is {left_out[0]}"
        )
    if not labels:
        raise UserError(f"data.root: {folder} has no class folders with images in them.")
    return FileImages(config.root, paths, torch.tensor(labels), config.channels)
