"""Finds the files that a list's paths name."""

import contextlib
import os
import re
import unicodedata
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from trainer.config.data import ListData
from trainer.data.splits import SIDES

_WORTH_LISTING = 32  # files of one folder, from which listing the folder is quicker than asking for each
_SERVED_BY_LABEL_STUDIO = re.compile(r"(?:https?://[^/]+)?/data/(?:local-files/\?d=|(?=upload/))(.+)")


class ListRoot:
    """The folder that the paths of one split's list start from: the root, or else the list's own."""

    def __init__(self, config: ListData, split: str) -> None:
        own = {"val": config.val_root, "test": config.test_root}.get(split)
        self.folder, self.key = (own, f"{split}_root") if own else (config.root, "root")
        self._suffix = config.suffix
        beside, training = Path(config.lists[split]).parent, Path(config.train_list).parent
        self._candidates = [self.folder]
        if not own and config.reader_version > 1 and beside != Path(config.root):
            # Each split's folder may have its own 0.png, and the root may be the training images' folder.
            comes_first = training == Path(config.root) and beside.name.lower() in SIDES
            self._candidates.insert(0 if comes_first else 1, str(beside))

    def exists(self, path: str) -> bool:
        """Whether a path, as the list has it, names a file below any folder that may be the root."""
        return self.has_file(path + self._suffix)

    def has_file(self, path: str) -> bool:
        return any(_has(folder, path) for folder in self._candidates)

    def choose(self, paths: Sequence[str]) -> None:
        """Settles on the folder below which most of these paths of the list exist."""
        if len(self._candidates) > 1:
            whole = [path + self._suffix for path in paths]
            self.folder = max(self._candidates, key=lambda folder: sum(_has(folder, path) for path in whole))
            self._candidates = [self.folder]

    def is_file(self, path: str) -> bool:
        return _is_file(self.folder, path)

    def spelt(self, path: str) -> str:
        """The path as the disk has it."""
        forms = _spellings(path)
        return next(filter(self.is_file, forms), path) if len(forms) > 1 else path

    def files_in(self, folders: Mapping[str, int]) -> Iterator[str]:
        """The files of those folders of which the list names many. `folders` has how many it names."""
        for folder, count in folders.items():
            if count >= _WORTH_LISTING:
                with contextlib.suppress(OSError), os.scandir(Path(self.folder, folder)) as entries:
                    yield from (folder + entry.name for entry in entries if entry.is_file())


def identity_of(root: str, path: str) -> int:
    """A hash that is the same for each way of writing a file's path. pathlib would be too slow here."""
    whole = path if path[0] == "/" or path[1:3] == ":/" else root + path
    whole = os.path.normpath(whole) if "./" in whole or "//" in whole else whole
    return hash(os.path.normcase(whole) if os.name == "nt" else whole)


def _is_file(folder: str, path: str) -> bool:
    return os.path.isfile(os.path.join(folder, path))  # noqa: PTH113, PTH118


def _has(folder: str, path: str) -> bool:
    return any(_is_file(folder, form) for form in _spellings(path.replace("\\", "/")))


def _spellings(path: str) -> dict[str, None]:
    """macOS and other systems encode accents differently. Some tools start a relative path with /."""
    forms = [unicodedata.normalize(form, each) for each in (path, *_stored(path)) for form in ("NFC", "NFD")]
    return dict.fromkeys([path, *forms, *(form.lstrip("/") for form in (path, *forms))])


def _stored(path: str) -> list[str]:
    """Where an image that Label Studio served may be. It puts a code before the name of an upload."""
    if not (served := _SERVED_BY_LABEL_STUDIO.fullmatch(path)):
        return []
    parts = urllib.parse.unquote(served[1]).split("/")
    forms = ["/".join(parts[start:]) for start in range(len(parts))]
    return [*forms, re.sub("^[0-9a-f]{8}-", "", parts[-1])] if parts[0] == "upload" else forms
