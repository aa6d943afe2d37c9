"""Which images a run trained on and which it held out, by names that survive moving the data."""

import collections
import contextlib
import filecmp
import functools
import json
import logging
import os
import unicodedata
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
import torch
from torch import Tensor

from trainer.data.sources import FileImages, Images, Pool, divided
from trainer.runtime.errors import UserError, first_few

log = logging.getLogger(__name__)

_SAMPLES = 32  # images whose checksums identify the data after a move
_NEW, _TRAIN, _VAL = range(3)


def names_of(images: FileImages) -> Iterator[str]:
    """Paths below the root, spelt alike on every system."""
    root = images.root.rstrip(os.sep) + os.sep
    for name in images.names:
        plain = os.path.normpath(name.replace("/", os.sep).removeprefix(root)).replace(os.sep, "/")
        yield plain if plain.isascii() else unicodedata.normalize("NFC", plain)


def _checksum(path: str | Path) -> int | None:
    with contextlib.suppress(OSError), Path(path).open("rb") as file:
        return zlib.crc32(file.read(2**20))
    return None


def _base(name: str) -> str:
    return name.rpartition("/")[2]


def _examples(names: Iterable[str]) -> str:
    return first_few(sorted(names), 3)


@dataclass
class SplitRecord:
    root: str
    train: list[str]  # every image that the run has ever trained on
    val: list[str]
    drawn: bool  # whether the validation images were held out of the training images
    samples: dict[str, int | None]  # the checksums of a few training images

    @classmethod
    def of(
        cls, train: FileImages, val: FileImages, drawn: bool, earlier: "SplitRecord | None"
    ) -> "SplitRecord":
        trained, scored = list(names_of(train)), list(names_of(val))
        some = np.linspace(0, len(train) - 1, _SAMPLES).astype(int).tolist()
        samples = {trained[index]: _checksum(train.path(index)) for index in some}
        if earlier:  # An image that comes back keeps its side.
            trained = list(dict.fromkeys([*trained, *earlier.train]))
            scored = list(dict.fromkeys([*scored, *earlier.val])) if drawn and earlier.drawn else scored
        return cls(train.root, trained, scored, drawn, samples)

    def state_dict(self) -> dict[str, Tensor]:
        packed = zlib.compress(json.dumps(vars(self)).encode())
        return {"record": torch.frombuffer(bytearray(packed), dtype=torch.uint8)}

    @classmethod
    def load(cls, tensors: dict[str, Tensor] | None) -> "SplitRecord | None":
        return cls(**json.loads(zlib.decompress(tensors["record"].numpy().data))) if tensors else None

    def knows_any(self, images: FileImages) -> bool:
        return not {*self.train, *self.val}.isdisjoint(names_of(images))

    def describes(self, images: FileImages) -> bool:
        """Whether these are the run's own images, wherever they are now. Names such as 1.png prove little."""
        if images.root == self.root:
            return not set(self.train).isdisjoint(names_of(images))
        places = {name: index for index, name in enumerate(names_of(images))}
        present = self.samples.keys() & places.keys()
        alike = [_checksum(images.path(places[name])) == self.samples[name] for name in present]
        return sum(alike) > len(alike) / 2

    def held_out(self, pool: Pool) -> Tensor:
        """Whether each image is one that the run holds out. Changes are logged."""
        names = list(names_of(pool.images))
        sides = dict.fromkeys(self.val, _VAL) | dict.fromkeys(self.train, _TRAIN)
        gone, new = sides.keys() - set(names), set(names) - sides.keys()
        # An image that was given another class has moved to another folder.
        sources = collections.defaultdict(set)
        for name in gone:
            sources[_base(name)].add(sides[name])
        moved = {name: min(sources[_base(name)]) for name in new if _base(name) in sources}
        changes = {
            "held-out image(s) are gone": [name for name in gone if sides[name] == _VAL],
            "training image(s) are gone": [name for name in gone if sides[name] == _TRAIN],
            "image(s) are new or have moved": new,
        }
        if listed := [f"{len(some)} {what} ({_examples(some)})" for what, some in changes.items() if some]:
            log.warning(f"The data has changed: {'; '.join(listed)}. The others keep their sides.")
        found = np.array([sides.get(name) or moved.get(name, _NEW) for name in names])
        if pool.groups is not None:  # A new image joins its group.
            for side in (_TRAIN, _VAL):
                found[(found == _NEW) & np.isin(pool.groups, pool.groups[found == side])] = side
        if _VAL not in found:
            raise UserError("data: none of the images that this run held out is left. Give a validation set.")
        return torch.from_numpy(found == _VAL)

    def kept(self, pool: Pool) -> tuple[Images, Images]:
        """The training and validation images. New images are for training, so scores stay comparable."""
        return divided(pool.images, self.held_out(pool))

    def warn_of_training_images(self, images: FileImages) -> None:
        """Warns of files with a training image's name and bytes, or its path if that image is gone."""
        names, own = list(names_of(images)), set(self.val)
        bases, namesakes = set(map(_base, names)), collections.defaultdict(list)
        for name in self.train:
            if _base(name) in bases:
                namesakes[_base(name)].append(name)

        @functools.cache
        def originals(base: str) -> tuple[dict[int, list[Path]], set[tuple[str, ...]]]:
            by_size, lost = collections.defaultdict(list), set()
            for name in namesakes[base]:
                if (path := Path(self.root, name)).is_file():
                    by_size[path.stat().st_size].append(path)
                else:
                    lost.add(PurePosixPath(name).parts)
            return by_size, lost

        sure, likely = [], []
        for index, name in enumerate(names):
            if _base(name) in namesakes and (path := Path(images.path(index))).is_file():
                by_size, lost = originals(_base(name))
                if any(filecmp.cmp(path, each, shallow=False) for each in by_size[path.stat().st_size]):
                    sure.append(name)
                elif name not in own and any(path.parts[start:] in lost for start in range(len(path.parts))):
                    likely.append(name)
        for found, how in ((sure, "are"), (likely, "have the paths of")):
            if found:
                log.warning(
                    f"{len(found)} of these {len(images)} images {how} images that the run trained on "
                    f"({_examples(found)}), so the score may be too high."
                )
