"""Images whose paths name their classes, as in one folder for each class."""

import logging
import unicodedata
from pathlib import Path

import numpy as np
import torch

from trainer.config.data import FolderData
from trainer.data import splits
from trainer.data.images import has_image_extension, is_clutter, visible_entries
from trainer.data.readers import folder_layout
from trainer.data.readers.exclusion import Exclusion, glob_of
from trainer.data.readers.folder_index import FolderIndex
from trainer.data.readers.folder_splits import Place, places_of_splits
from trainer.data.readers.label_map import LabelMap
from trainer.data.readers.mask_files import refuse_masks
from trainer.data.sources import Dataset, FileImages, Images, Pool
from trainer.runtime.errors import UserError, first_few, listing, suggest

log = logging.getLogger(__name__)


class NoClassFoldersError(UserError):
    """A split's folder has no labelled images."""


def load(config: FolderData) -> Dataset:
    exclusion, label_map = Exclusion(config.globs), LabelMap(config.label_map)
    places = places_of_splits(config, exclusion)
    if "train" not in places:
        raise UserError(
            f"data.root: {config.root} has no train folder. Expected train/CLASS/IMAGE there. "
            "If valid or val is the name of a class, set data.class_depth=1."
        )
    _require_cache_apart(config, [*places["train"], *places.get("val", ())])
    index = FolderIndex(config, places["train"], exclusion, label_map)
    classes = _classes(index)
    train, val = _labelled(index, classes), None
    if "val" in places and config.folds:
        log.info(f"{places['val'][0].folder} is not used: data.folds divides the training images.")
    elif "val" in places:
        if (config.val_fraction, config.split_seed) != (FolderData.val_fraction, FolderData.split_seed):
            log.info(
                f"data.val_fraction and data.split_seed have no effect: {places['val'][0].folder} exists."
            )
        val = _labelled(FolderIndex(config, places["val"], exclusion, label_map), classes)
    label_map.require_no_typo()
    exclusion.announce()
    _name_unread_folders(config, places)
    return splits.of_files(train, val, config, classes)


def load_split(config: FolderData, classes: list[str], split: str) -> Images | Pool | None:
    exclusion, label_map = Exclusion(config.globs), LabelMap(config.label_map)
    places, root = places_of_splits(config, exclusion), Place(Path(config.root))
    if split in places and (split == "test" or (split == "val" and not config.folds)):
        return _labelled(FolderIndex(config, places[split], exclusion, label_map), classes)
    if split == "test":
        return None
    source = places.get("train", [root])
    return Pool(_labelled(FolderIndex(config, source, exclusion, label_map), classes), flat=source == [root])


def _require_cache_apart(config: FolderData, places: list[Place]) -> None:
    for read, *_ in places if isinstance(config.cache, str) else ():
        cache = Path(str(config.cache))
        if cache.is_relative_to(read) and not any(map(is_clutter, cache.relative_to(read).parts)):
            raise UserError(f"data.cache: {cache} would be taken for a class of {read}. Put it elsewhere.")


def _name_unread_folders(config: FolderData, places: dict[str, list[Place]]) -> None:
    root, read = Path(config.root), [place.folder for some in places.values() for place in some]
    others = (each for each in visible_entries(root) if Path(each) not in read)
    unread = [each.name for each in others if each.is_dir() or has_image_extension(each.name)]
    if unread and all(folder.parent == root for folder in read):
        log.info(f"{len(unread)} folder(s) or image(s) beside the splits are not read: {first_few(unread)}")


def _classes(index: FolderIndex) -> list[str]:
    config, is_checked = index.config, index.config.reader_version > 1
    if is_checked:
        folder_layout.require_clear_classes(index)
    by_top_folder = config.class_depth in (None, 1) and not config.class_pattern
    folders = index.class_folders() if by_top_folder else {}
    empty = [folder for name, folder in folders.items() if name not in index.names]
    if len(index.names) < 2 and not (empty and index.names):
        source = "a folder of images"
        if config.class_pattern:
            example = next(iter(index.classless or index.examples.values()), "")
            source = f"images whose paths, such as {example!r}, match data.class_pattern"
        raise UserError(
            f"data.root: {index.where} needs {source} for each of two classes or more, but has "
            f"{first_few(list(map(repr, index.names))) or 'none'}.{folder_layout.way_to_classes(index)}"
        )
    if empty:
        override = index.exclusion.override_with(glob_of(index.relative(folder)) for folder in empty)
        raise UserError(
            f"{empty[0]} has no images that can be read. Fill or remove this class.\n"
            f"To leave it out, add: {override}"
        )
    counts = dict(zip(index.names, np.bincount(index.name_ids).tolist(), strict=True))
    if is_checked and (doubts := index.label_map.doubts(counts, str(index.where), folders=True)):
        raise UserError(doubts)
    return sorted(index.names)


def _labelled(index: FolderIndex, classes: list[str]) -> FileImages:
    """Labels go by name, so a split that lacks a class keeps the others' indices."""
    config = index.config
    if not index.names:
        raise NoClassFoldersError(f"data.root: {index.where} has no class folders with images in them.")
    if config.reader_version > 1:
        refuse_masks(index)
    # macOS and other systems encode accents differently.
    label_of = {unicodedata.normalize("NFC", name): label for label, name in enumerate(classes)}
    label_of |= {name: label for label, name in enumerate(classes)}
    labels = {
        name: label_of.get(name, label_of.get(unicodedata.normalize("NFC", name))) for name in index.names
    }
    if strangers := [name for name, label in labels.items() if label is None]:
        problems = [
            f"{Path(config.root, index.examples[name])}: {name!r} is not one of the training classes."
            + suggest(name, classes)
            for name in strangers
        ]
        override = index.label_map.override_with(dict.fromkeys(strangers))
        raise UserError(
            f"{listing(problems)}\ndata.label_map renames a class. To leave these out, add: {override}"
        )
    folder_layout.require_none_dropped(index)
    numbers = torch.tensor(list(labels.values()))[torch.from_numpy(np.asarray(index.name_ids))]
    return FileImages(config.root, index.paths, numbers, config.channels)
