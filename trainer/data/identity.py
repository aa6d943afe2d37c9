"""Knows an image by what it is, whatever its path: its content, the photo that it varies, and its group.

Each of these is a *mark*, a hash of 64 bits. Images that share a mark are no independent samples, so they
belong on one side of a split.
"""

import hashlib
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from trainer.data import content
from trainer.data.content import NO_MARK, mark
from trainer.data.sources import ArrayImages, FileImages, Images

# The columns of `FileImages.marks`.
BYTES, PIXELS, PHOTO, GROUP = range(4)

# Tools that augment a data set put the photo's name before a code of their own: Roboflow, and Augmentor.
_CODED = re.compile(r"(.+?)(?:\.rf\.\w+|(?<=\.\w{3})_[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})")
_EDITS = (
    "aug|augment|augmented|augmentation|copy|[hv]?flip(?:ped|lr|tb|ud|[hv])?|mirror(?:ed)?|rot|rotated?|rotation|"
    r"\d+deg|blur(?:red)?|bright(?:ness|er)?|contrast|noise|noisy|zoom(?:ed)?|shift(?:ed)?|shear(?:ed)?|"
    "crop(?:ped)?|resized|edited"
)
# People and scripts name the edit after or before the photo's name, as in 7_flip.png and aug_2_7.png.
_EDITED = re.compile(
    rf"(?:(?:{_EDITS})[_-]?\d*_)?(.+?)(?:[ _-]+(?:{_EDITS})[ _-]?(?:\d+|\(\d+\))?)*", re.IGNORECASE
)
_MAY_BE_EDITED = re.compile(_EDITS, re.IGNORECASE)


def names_of(images: FileImages) -> Iterator[str]:
    """Paths below the root, spelt alike on every system."""
    root = images.root.rstrip(os.sep) + os.sep
    for name in images.names:
        plain = os.path.normpath(name.replace("/", os.sep).removeprefix(root)).replace(os.sep, "/")
        yield plain if plain.isascii() else unicodedata.normalize("NFC", plain)


def identify(splits: Sequence[FileImages], classes: Sequence[str], join_copies: bool) -> None:
    """Gives each split its `marks` and `groups`. Without `join_copies`, only declared groups count."""
    for images in splits:
        marks = np.zeros((len(images), GROUP + 1), np.uint64)
        marks[:, [BYTES, PIXELS]] = content.marks_of(images)
        if images.marks is not None:
            marks[:, GROUP] = images.marks[:, GROUP]
        images.marks = marks
    _mark_variants(splits, classes)
    for images in splits:
        groups = linked(marks_of(images)[:, 0 if join_copies else GROUP :])
        images.groups = None if np.array_equal(groups, np.arange(len(images))) else groups


def declare_groups(images: FileImages, groups: np.ndarray) -> None:
    """`groups` has the mark of each image's group. A reader calls this before `identify`."""
    images.marks = np.zeros((len(images), GROUP + 1), np.uint64)
    images.marks[:, GROUP] = groups


def marks_of(images: FileImages) -> np.ndarray:
    assert images.marks is not None, "identify comes first"
    return images.marks


def _mark_variants(splits: Sequence[FileImages], classes: Sequence[str]) -> None:
    """Names such as 1.jpg come again in each class, so only images with one label can vary one photo."""
    edited = []
    for images in splits:
        for row, (folder, stem) in enumerate(_folders_and_stems(images)):
            if (".rf." in stem or stem.count("-") > 3) and (coded := _CODED.fullmatch(stem)):
                marks_of(images)[row, PHOTO] = mark(f"photo {_label_of(images, row, classes)}/{coded[1]}")
            elif _MAY_BE_EDITED.search(stem) and (found := _EDITED.fullmatch(stem)) and found[1] != stem:
                edited.append((images, row, folder, found[1]))
    # Such a name proves little, as 2024_aug_3.jpg shows, so the photo itself has to be there.
    wanted, photos = {stem for *_, stem in edited}, dict[tuple[str | None, str, str], int]()
    for images in splits if edited else ():
        for row, (folder, stem) in enumerate(_folders_and_stems(images)):
            for place in (folder, None) if stem in wanted else ():
                photos.setdefault(
                    (place, _label_of(images, row, classes), stem), marks_of(images)[row, BYTES]
                )
    for images, row, folder, stem in edited:
        label = _label_of(images, row, classes)
        elsewhere = photos.get((None, label, stem), NO_MARK)
        marks_of(images)[row, PHOTO] = photos.get((folder, label, stem), elsewhere)


def _folders_and_stems(images: FileImages) -> Iterator[tuple[str, str]]:
    for name in images.names:
        folder, _, file = name.replace("\\", "/").rpartition("/")
        yield f"{images.root}/{folder}", file.rpartition(".")[0] or file


def _label_of(images: FileImages, row: int, classes: Sequence[str]) -> str:
    label = images.labels[row]
    indices = (label >= 0.5).nonzero()[:, 0].tolist() if label.ndim else [int(label)]
    return unicodedata.normalize("NFC", "|".join(sorted(classes[index] for index in indices)))


def linked(marks: np.ndarray) -> np.ndarray:
    """For each image, the first row that a chain of shared marks leads to."""
    rows, columns = np.nonzero(marks)
    _, firsts, members = np.unique(marks[rows, columns], return_index=True, return_inverse=True)
    partners = rows[firsts[members]]
    if np.array_equal(partners, rows):
        return np.arange(len(marks))
    import scipy.sparse.csgraph

    links = scipy.sparse.coo_array((np.ones(len(rows)), (rows, partners)), shape=(len(marks),) * 2)
    components = scipy.sparse.csgraph.connected_components(links, directed=False)[1]
    return np.unique(components, return_index=True)[1][components]


def having(marks: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Whether each image has one of the `wanted` marks, which are sorted and distinct."""
    if not len(wanted):
        return np.zeros(len(marks), bool)
    nearest = wanted[np.searchsorted(wanted, marks).clip(max=len(wanted) - 1)]
    return np.asarray((nearest == marks).any(tuple(range(1, marks.ndim))))


def distinct(*marks: np.ndarray) -> np.ndarray:
    every = np.unique(np.concatenate([each.ravel() for each in marks]))
    return every[every != NO_MARK]


def listing(images: Images) -> int:
    """A mark of the images' paths, in their order."""
    return mark("\n".join([images.root, *images.names])) if isinstance(images, FileImages) else NO_MARK


def fingerprint(images: Images, classes: Sequence[str]) -> str | None:
    """Equal for the same images with the same labels, in any order and at any place.

    It is None for no images, and for a user's own data set, whose images are known only by reading them all.
    """
    if not len(images):
        return None
    if isinstance(images, FileImages):
        contents = marks_of(images)[:, BYTES]
    elif isinstance(images, ArrayImages):
        contents = np.array([mark(each.tobytes()) for each in images.pixels.numpy()], np.uint64)
    else:
        return None
    labels = images.labels.to(torch.float32).reshape(len(images), -1).numpy()
    digest = hashlib.blake2b("\n".join(classes).encode("utf-8", "surrogateescape"), digest_size=8)
    rows = (each.tobytes() + label.tobytes() for each, label in zip(contents, labels, strict=True))
    digest.update(np.sort(np.fromiter(map(mark, rows), np.uint64, len(images))).tobytes())
    return digest.hexdigest()
