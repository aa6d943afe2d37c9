"""Finds segmentation masks among a folder's images. A name raises the doubt, and the pixels decide."""

import collections
import contextlib
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trainer.data.images import read_image
from trainer.data.readers.exclusion import Exclusion, glob_of
from trainer.data.readers.folder_index import FolderIndex
from trainer.data.sources import sample_of
from trainer.runtime.errors import UserError, first_few

# Each of these words must hold one of `folder_index._MASK_STEMS`.
_WORD = r"(?:masks?|gt|seg|segs|segmentations?|ground[ _-]?truths?|labels?|annotations?|trimaps?)"
_IN_A_FOLDER = re.compile(rf"(?:^|/)((?:[^/]*[ _-])?{_WORD})(?:/|$)", re.I)
_IN_A_NAME = re.compile(rf"([ _.-]{_WORD})(?:[ _-]?\d+)?(\.\w+)$|^({_WORD}[ _-])", re.I)
_FEWEST = 3  # files of one kind, below which a likeness to masks may be chance
_SAMPLES = 9  # of which the pixels are looked at
_LEVELS = 6  # The commonest grey levels of a mask cover nearly all of it.
_NEARLY_ALL = 0.9


def refuse_masks(index: FolderIndex) -> None:
    suspects = _suspects(index)
    if not suspects:
        return
    root, suspected = Path(index.config.root), {path for paths in suspects.values() for path in paths}
    others = [path for path in map(index.relative, index.paths) if path not in suspected]
    found = {kind: paths for kind, paths in suspects.items() if _are_masks(root, paths)}
    others += [path for kind, paths in suspects.items() if kind not in found for path in paths]
    if not found or not others or _are_masks(root, others):  # Drawings and print look like masks too.
        return
    globs: list[str] = []
    for kind, paths in found.items():
        alike = list(filter(Exclusion([kind]).leaves_out, others))
        globs += map(glob_of, paths) if alike and not _are_masks(root, alike) else [kind]
    masks = [path for paths in found.values() for path in paths]
    raise UserError(
        f"data.root: {len(masks):,} of the {len(index.name_ids):,} images of {index.where} look like masks "
        f"of the others, such as {first_few(masks, 2)}. If they are images to classify, say so with "
        f"{index.exclusion.override_with(f'!{kind}' for kind in found)}\n"
        f"To leave them out, add: {index.exclusion.override_with(globs)}"
    )


def _suspects(index: FolderIndex) -> dict[str, list[str]]:
    """By a glob that matches them: the files that are named like masks, or share a stem with another."""
    suspects = collections.defaultdict(list)
    by_folder = {each: found[1] for each in index.folders if (found := _IN_A_FOLDER.search(each))}
    for path in index.paths if index.mentions_masks else ():
        folder, _, name = index.relative(path).rpartition("/")
        if folder in by_folder:
            suspects[f"{by_folder[folder]}/*"].append(index.relative(path))
        elif found := _IN_A_NAME.search(name):
            suspects[f"*{found[1]}*{found[2]}" if found[1] else f"{found[3]}*"].append(index.relative(path))
    if len(index.extensions) > 1:
        named = {path for paths in suspects.values() for path in paths}
        paths = [path for path in map(index.relative, index.paths) if path not in named]
        stems = collections.Counter(path.rpartition(".")[0] for path in paths)
        for path in paths:
            stem, _, extension = path.rpartition(".")
            if stems[stem] > 1:
                suspects[f"*.{extension}"].append(path)
    unclaimed = {
        kind: [each for each in paths if not index.exclusion.keeps(each)] for kind, paths in suspects.items()
    }
    return {kind: paths for kind, paths in unclaimed.items() if len(paths) >= _FEWEST}


def _are_masks(root: Path, paths: Sequence[str]) -> bool:
    rows = sample_of(len(paths), _SAMPLES)
    return sum(_is_a_mask(root / paths[row]) for row in rows) > len(rows) / 2


def _is_a_mask(path: Path) -> bool:
    """Whether the image has few grey levels, with pure black or white among them."""
    with contextlib.suppress(UserError):
        counts = np.array(read_image(str(path), 1).histogram())
        commonest = [level for level in counts.argsort()[-_LEVELS:].tolist() if counts[level]]
        return bool({0, 255} & set(commonest)) and counts[commonest].sum() >= _NEARLY_ALL * counts.sum()
    return False
