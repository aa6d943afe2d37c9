"""Images in one folder per class."""

import logging
import unicodedata
from pathlib import Path

import torch

from trainer.config.data import FolderData
from trainer.data.images import find_images, has_image_extension, is_clutter, visible_entries
from trainer.data.sources import Dataset, FileImages, Images, PathBlock, split
from trainer.runtime.errors import UserError, listing, suggest

log = logging.getLogger(__name__)

_VALIDATION_NAMES = ("val", "valid", "validation")


def load(config: FolderData) -> Dataset:
    train_folder, val_folder = _split_folders(config)
    if train_folder is None:
        raise UserError(f"data.root: {config.root} has no train folder. Expected train/CLASS/IMAGE there.")
    for scanned in filter(None, (train_folder, val_folder)) if isinstance(config.cache, str) else ():
        cache = Path(str(config.cache))
        if cache.is_relative_to(scanned) and not any(map(is_clutter, cache.relative_to(scanned).parts)):
            raise UserError(f"data.cache: {cache} would be taken for a class of {scanned}. Put it elsewhere.")
    classes = _class_folders(train_folder)
    if len(classes) < 2:
        raise UserError(
            f"data.root: {train_folder} needs a folder of images for each of two classes or more."
        )
    train = _index(train_folder, classes, config.channels)
    counts = train.labels.bincount(minlength=len(classes)).tolist()
    if 0 in counts:
        raise UserError(
            f"{train_folder / classes[counts.index(0)]} has no images. Fill or remove this class."
        )
    if val_folder:
        if (config.val_fraction, config.split_seed) != (FolderData.val_fraction, FolderData.split_seed):
            log.info(f"data.val_fraction and data.split_seed have no effect: {val_folder} exists.")
        val = _index(val_folder, classes, config.channels)
    else:
        train, val = split(train, config.val_fraction, config.split_seed)
        log.info(f"There is no val folder, so {len(val)} images are held out.")
    return Dataset(train, val, classes, config.channels)


def load_validation(config: FolderData, classes: list[str], trained_on: bool) -> Images:
    """A root without splits is scored whole, unless it is the one that the model was `trained_on`."""
    train_folder, val_folder = _split_folders(config)
    images = _index(val_folder or train_folder or Path(config.root), classes, config.channels)
    if val_folder or (train_folder == Path(config.root) and not trained_on):
        return images
    return split(images, config.val_fraction, config.split_seed)[1]


def _split_folders(config: FolderData) -> tuple[Path | None, Path | None]:
    root = Path(config.root)
    if not root.is_dir():
        raise UserError(f"data.root: there is no folder {root}.")
    named = {name.lower(): root / name for name in _class_folders(root)}
    val = next((named[name] for name in _VALIDATION_NAMES if name in named), None)
    return named.get("train", None if val else root), val


def _class_folders(folder: Path) -> list[str]:
    entries = visible_entries(folder)
    for entry in entries:
        if entry.is_symlink() and not Path(entry).exists() and not Path(entry).suffix:
            # Passing over it would shift the index of every class after it.
            raise UserError(f"{entry.path} is a link to a folder that is missing. Mend or remove it.")
    return [entry.name for entry in entries if entry.is_dir()]


def _index(folder: Path, classes: list[str], channels: int) -> FileImages:
    """Labels go by name, so a split that lacks a class keeps the others' indices."""
    # macOS and other systems encode accents differently.
    label_of = {unicodedata.normalize("NFC", name): label for label, name in enumerate(classes)}
    label_of |= {name: label for label, name in enumerate(classes)}
    paths, labels, strangers = PathBlock(), [], []
    left_out = [entry.path for entry in visible_entries(folder) if has_image_extension(entry.name)]
    left_out = [path for path in left_out if Path(path).is_file()]
    above = frozenset([folder.resolve(), *folder.resolve().parents])
    for name in _class_folders(folder):
        label = label_of.get(name, label_of.get(unicodedata.normalize("NFC", name)))
        for path in find_images(folder / name, above, left_out.append):
            if label is None:
                strangers.append(
                    f"{folder / name}: {name!r} is not one of the training classes.{suggest(name, classes)}"
                )
                break
            paths.append(path)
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
    return FileImages("", paths, torch.tensor(labels), channels)
