"""Images in one folder per class."""

import logging
from pathlib import Path

import torch

from trainer.config.data import FolderData
from trainer.data.images import find_images, is_clutter
from trainer.data.sources import Dataset, FileImages, Images, split
from trainer.errors import UserError, suggest

log = logging.getLogger(__name__)

_VALIDATION_NAMES = ("val", "valid", "validation")


def load(config: FolderData) -> Dataset:
    train_folder, val_folder = _split_folders(config)
    if train_folder is None:
        raise UserError(f"data.root: {config.root} has no train folder. Expected train/CLASS/IMAGE there.")
    classes = _class_folders(train_folder)
    if len(classes) < 2:
        raise UserError(
            f"data.root: {train_folder} needs a folder of images for each of two classes or more."
        )
    train: Images = _index(train_folder, classes, config.channels)
    counts = train.labels.bincount(minlength=len(classes)).tolist()
    if 0 in counts:
        raise UserError(
            f"{train_folder / classes[counts.index(0)]} has no images. Fill or remove this class."
        )
    val: Images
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
    return sorted(entry.name for entry in folder.iterdir() if entry.is_dir() and not is_clutter(entry.name))


def _index(folder: Path, classes: list[str], channels: int) -> FileImages:
    """Labels go by name, so a split that lacks a class keeps the others' indices."""
    label_of = {name: label for label, name in enumerate(classes)}
    paths: list[str] = []
    labels: list[int] = []
    for name in _class_folders(folder):
        found = list(find_images(folder / name))
        if found and name not in label_of:
            raise UserError(
                f"{folder / name}: {name!r} is not one of the training classes.{suggest(name, classes)}"
            )
        paths += found
        labels += [label_of[name] for _ in found]
    if not paths:
        raise UserError(f"data.root: {folder} has no class folders with images in them.")
    return FileImages("", paths, torch.tensor(labels), channels)
