"""The image files of one split of class folders, and the class that each one's path names."""

import os
import re
import unicodedata
from array import array
from pathlib import Path

from trainer.config.data import FolderData
from trainer.data.decoding.files import FIRST_EXTENSIONS
from trainer.data.images import images_by_folder
from trainer.data.readers.exclusion import Exclusion
from trainer.data.readers.folder_splits import Place, sub_folders
from trainer.data.readers.label_map import LabelMap
from trainer.data.sources import PathBlock

# Each word that raises a doubt in mask_files.py holds one of these.
_MASK_STEMS = ("mask", "gt", "seg", "truth", "label", "annotation", "trimap")

Parts = tuple[str, ...]  # the folders from a split's own down to an image


class FolderIndex:
    """Paths are below the root. Only `paths` has this system's separators, and all others have `/`."""

    def __init__(
        self, config: FolderData, places: list[Place], exclusion: Exclusion, label_map: LabelMap
    ) -> None:
        self.config, self.places, self.exclusion, self.label_map = config, places, exclusion, label_map
        self.where = places[0].folder if len(places) == 1 else Path(config.root)
        self.paths = PathBlock()
        self.name_ids = array("q")  # for each path, its place in `names`
        self.names: dict[str, int] = {}  # the classes, in the order in which they were met
        self.examples: dict[str, str] = {}  # where each class was first met
        self.folders: dict[str, Parts] = {}  # each folder that has images of a class
        self.sizes: dict[str, int] = {}  # the number of those
        self.classless: dict[str, Parts] = {}  # the images whose path names no class
        self.unsupported: dict[str, str | None] = {}  # the images in formats that are not read, with classes
        self.mixes_extensions = False
        self._ending = ""  # how an early image's name ends, with a line break
        self.mentions_masks = False  # whether any path has a part of a word such as `mask`
        self._root = os.path.join(Path(config.root), "")  # noqa: PTH118
        self._pattern = re.compile(config.class_pattern) if config.class_pattern else None
        for place in places:
            self._read(place)

    def relative(self, path: str | Path) -> str:
        return str(path).removeprefix(self._root).replace(os.sep, "/")

    def class_folders(self) -> dict[str, Path]:
        """The folders at depth 1, with or without images, by the classes that they would name."""
        folders: list[tuple[str, Path]] = []
        for place in self.places:
            inner = ((name, place.folder / name) for name in sub_folders(place.folder))
            folders += [(place.above[0], place.folder)] if place.above else inner
        apart = {path for place in self.places for path in place.without}
        kept = (each for each in folders if each[1] not in apart and not self._is_left_out(each[1]))
        return {new: path for name, path in kept if (new := self.label_map(name))}

    def _is_left_out(self, folder: Path) -> bool:
        return self.exclusion.covers(self.relative(folder))

    def _read(self, place: Place) -> None:
        depth = len(place.folder.relative_to(self.config.root).parts)
        apart = tuple(f"{self.relative(folder)}/" for folder in place.without)
        # There may be millions of images, so the work is done once for each folder where it can be.
        for own, names, unread in images_by_folder(place.folder, frozenset(place.folder.resolve().parents)):
            start = own.removeprefix(self._root)
            folder = self.relative(start).rstrip("/")
            if f"{folder}/".startswith(apart):
                continue
            if self.config.reader_version == 1:
                unread += [name for name in names if not name.lower().endswith(FIRST_EXTENSIONS)]
                names = [name for name in names if name.lower().endswith(FIRST_EXTENSIONS)]
            parts = (*place.above, *filter(None, folder.split("/")[depth:]))
            for path in map(self.relative, self._wanted(start, unread)):
                written = self._class_of(path, parts)
                if not written or (name := self.label_map(written)):
                    self.unsupported[path] = written and name
            paths = self._wanted(start, names)
            for alike in [[path] for path in paths] if self._pattern or not paths else [paths]:
                self._add(alike, folder, parts)

    def _wanted(self, start: str, names: list[str]) -> list[str]:
        paths = [start + name for name in names]
        if not self.exclusion.globs:
            return paths
        return [path for path in paths if not self.exclusion.leaves_out(self.relative(path))]

    def _add(self, paths: list[str], folder: str, parts: Parts) -> None:
        """For images of one folder and one class."""
        first = self.relative(paths[0])
        if not (written := self._class_of(first, parts)):
            self.classless |= dict.fromkeys(map(self.relative, paths), parts)
        elif name := self.label_map(written):
            self.examples.setdefault(name, first if self._pattern else folder)
            self.name_ids.extend([self.names.setdefault(name, len(self.names))] * len(paths))
            self.folders[folder] = parts
            self.sizes[folder] = self.sizes.get(folder, 0) + len(paths)
            self.paths.extend(paths)
            text = "\n".join([*paths, ""]).lower()
            self._ending = self._ending or text[-len(".jpg\n") :]
            self.mixes_extensions |= text.count(self._ending) < len(paths)
            self.mentions_masks |= any(stem in text for stem in _MASK_STEMS)

    def _class_of(self, path: str, parts: Parts) -> str | None:
        if self._pattern:
            found = self._pattern.search(unicodedata.normalize("NFC", path))
            return found[1] if found else None
        depth = len(parts) if self.config.class_depth == "leaf" else int(self.config.class_depth or 1)
        return parts[depth - 1] if 0 < depth <= len(parts) else None
