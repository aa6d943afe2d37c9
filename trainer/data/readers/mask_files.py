"""Finds segmentation masks among a folder's images. A name raises the doubt, and the pixels decide."""

import collections
import contextlib
import re
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trainer.data.images import read_image
from trainer.data.readers.exclusion import Exclusion, glob_of
from trainer.data.readers.folder_index import FolderIndex
from trainer.data.sources import sample_of
from trainer.runtime.errors import UserError, first_few

_WORD = r"(?:masks?|gt|seg|segs|segmentations?|ground[ _-]?truths?|labels?|annotations?|trimaps?)"
_IN_A_FOLDER = re.compile(rf"(?:^|/)((?:[^/]*[ _-])?{_WORD})(?:/|$)", re.I)
_IN_A_NAME = re.compile(rf"([ _.-]{_WORD})(?:[ _-]?\d+)?(\.\w+)$|^({_WORD}[ _-])", re.I)
_WITH_AN_ENDING = re.compile(r"(.+)\.\w+\n\1([ _.-][^\W\d]+\.\w+)")  # such as 7.jpg, and then 7_m.png
_FEWEST = 3  # files of one kind, below which a likeness to masks may be chance
_SAMPLES = 9  # of which the pixels are looked at
_LEVELS = 6  # The commonest grey levels of a mask cover nearly all of it.
_NEARLY_ALL = 0.9
_SURE = 2  # the highest `_likeness`
_MOST_ENDINGS = 4  # that are tried, since each takes a pass over the paths
_PAIRS = 100  # of neighbouring files, in which a mask's ending is sought


def refuse_masks(index: FolderIndex) -> None:
    suspects = _suspects(index)
    if not suspects:
        return
    root, suspected = Path(index.config.root), {path for paths in suspects.values() for path in paths}
    others = [path for path in map(index.relative, index.paths) if path not in suspected]
    likeness = {kind: _likeness(root, paths) for kind, paths in suspects.items()}
    others += [path for kind, paths in suspects.items() if not likeness[kind] for path in paths]
    # Drawings and print look like masks too, so masks must stand out from the other images.
    usual = _likeness(root, others) if others and any(likeness.values()) else _SURE
    if not (found := {kind: paths for kind, paths in suspects.items() if likeness[kind] > usual}):
        return
    globs: list[str] = []
    for kind, paths in found.items():
        alike = list(filter(Exclusion([kind]).leaves_out, others))
        globs += map(glob_of, paths) if alike and _likeness(root, alike) <= usual else [kind]
    masks = [path for paths in found.values() for path in paths]
    raise UserError(
        f"data.root: {len(masks):,} of the {len(index.name_ids):,} images of {index.where} look like masks "
        f"of the others, such as {first_few(masks, 2)}. If they are images to classify, say so with "
        f"{index.exclusion.override_with(f'!{kind}' for kind in found)}\n"
        f"To leave them out, add: {index.exclusion.override_with(globs)}"
    )


def _suspects(index: FolderIndex) -> dict[str, list[str]]:
    """By a glob that matches them: the files that are named like masks, or like another file."""
    suspects = collections.defaultdict(list)
    by_folder = {each: found[1] for each in index.folders if (found := _IN_A_FOLDER.search(each))}
    for path in index.paths if index.mentions_masks else ():
        folder, _, name = index.relative(path).rpartition("/")
        if folder in by_folder:
            suspects[f"{by_folder[folder]}/*"].append(index.relative(path))
        elif found := _IN_A_NAME.search(name):
            suspects[f"*{found[1]}*{found[2]}" if found[1] else f"{found[3]}*"].append(index.relative(path))
    named = {path for paths in suspects.values() for path in paths}
    for ending in _endings(index):
        own = (index.relative(path) for path in index.paths if path.endswith(ending))
        suspects[f"*{ending}"] += [path for path in own if path not in named]
        named.update(suspects[f"*{ending}"])
    if index.mixes_extensions:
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


def _endings(index: FolderIndex) -> list[str]:
    """What is added to an image's name to give the next file's, in a sample of the files."""
    rows = sample_of(len(index.name_ids) - 1, _PAIRS)
    pairs = ([index.paths[row], index.paths[row + 1]] for row in rows)
    matches = (_WITH_AN_ENDING.fullmatch("\n".join(sorted(pair, key=len))) for pair in pairs)
    counts = collections.Counter(found[2] for found in matches if found)
    return [ending for ending, _ in counts.most_common(_MOST_ENDINGS)]


def _likeness(root: Path, paths: Sequence[str]) -> int:
    """How much a typical one of these images looks like a mask, from 0 to `_SURE`."""
    return statistics.median_low(_likeness_of(root / paths[row]) for row in sample_of(len(paths), _SAMPLES))


def _likeness_of(path: Path) -> int:
    """A mask has few grey levels. Unless it is coloured or numbered, black or white is among them."""
    with contextlib.suppress(UserError):
        counts = np.array(read_image(str(path), 1).histogram())
        commonest = [level for level in counts.argsort()[-_LEVELS:].tolist() if counts[level]]
        if {0, 255} & set(commonest) and counts[commonest].sum() >= _NEARLY_ALL * counts.sum():
            return _SURE
        return int(1 < np.count_nonzero(counts) <= _LEVELS)
    return 0
