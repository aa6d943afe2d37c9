"""Which images each batch holds."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from trainer.data.splits import strata_of

Size = tuple[int, int]


class Request(NamedTuple):
    indices: list[int]
    seeds: list[int]
    weight: float = 1.0  # this batch's share of the images in its optimizer step
    ends_step: bool = True
    size: Size | None = None  # None: the pipeline's own

    @property
    def seed(self) -> int:
        """The seed for what is drawn once a batch, which differs from the first image's."""
        return self.seeds[0] // 2 + 1


class _Epoch(NamedTuple):
    order: np.ndarray  # of the images
    seeds: np.ndarray
    sizes: list[Size | None]  # of each batch's images
    edges: list[int]  # where each batch starts in `order`, and where the last one ends


@dataclass(frozen=True)
class TrainingOrder:
    """The batches of any step follow from the seed alone, so a run can continue anywhere.

    With `sizes`, each batch takes one of them. `batch_size` is for the first, and the others hold as many
    pixels. A batch of more than `micro_batch` images is requested in equal parts.
    """

    images: int
    batch_size: int
    accumulate: int
    drop_last: bool
    seed: int
    rank: int = 0
    ranks: int = 1
    sizes: tuple[Size, ...] = ()
    shares: np.ndarray | None = field(default=None, compare=False)  # of an epoch, for each image
    micro_batch: int | None = None
    _recent: dict[int, _Epoch] = field(default_factory=dict, init=False, repr=False, compare=False)

    def _length_at(self, size: Size | None, images: int) -> int:
        """How many images of this size all ranks take together, if each takes `images` of the first size."""
        if size is None:
            return images * self.ranks
        height, width = self.sizes[0]
        fitting = images * height * width // (size[0] * size[1])
        return max(fitting, min(2, images)) * self.ranks

    @property
    def _images_per_pass(self) -> int:
        return min(self.batch_size, self.micro_batch or self.batch_size)

    @property
    def parts_in_a_step(self) -> int:
        """How many times a rank runs the model in a full step."""
        return self.accumulate * -(-self.batch_size // self._images_per_pass)

    def _parts(self, start: int, end: int, size: Size | None) -> list[np.ndarray]:
        """The places in an epoch's order of each part of a batch, for all ranks together."""
        count = 1
        if self._images_per_pass < self.batch_size:
            count = -(-(end - start) // self._length_at(size, self._images_per_pass))
            fewest = min(2, self._images_per_pass)  # Batch norm cannot train on one image.
            count = max(1, min(count, (end - start) // fewest))
        return np.array_split(np.arange(start, end), count)

    @functools.cached_property
    def _batches(self) -> list[tuple[int, Size | None]]:
        """The length and image size of each batch of an epoch. Every epoch has the same, in its own order."""
        batches: list[tuple[int, Size | None]] = []
        left = self.images
        in_turn = [(self._length_at(size, self.batch_size), size) for size in self.sizes or (None,)]
        for full in itertools.cycle(in_turn):
            if full[0] > left:
                break
            batches.append(full)
            left -= full[0]
        if batches and (self.drop_last or not left):
            return batches
        if batches and left == 1:
            # Batch norm cannot train on one image, so a single one joins the batch before it.
            return [*batches[:-1], (batches[-1][0] + 1, batches[-1][1])]
        return [*batches, (left, full[1])]

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self._batches) // self.accumulate)

    @functools.cached_property
    def usual_shapes(self) -> set[tuple[int, Size | None]]:
        """The lengths and image sizes that this rank gets from full batches, or from the only batch."""
        first = {size: length for length, size in reversed(self._batches)}
        return {
            (len(part[self.rank :: self.ranks]), size)
            for size, length in first.items()
            for part in self._parts(0, length, size)
        }

    def _epoch(self, epoch: int) -> _Epoch:
        if epoch not in self._recent:
            generator = np.random.RandomState([self.seed, epoch])
            order = generator.permutation(self.images)
            # This generator draws C longs by default, which have 32 bits on Windows.
            seeds = generator.randint(2**63, size=self.images, dtype=np.int64)
            if self.shares is not None:
                order = generator.permutation(_drawn(order, self.shares, generator.uniform()))
            batches = self._batches
            if self.sizes:
                batches = [batches[index] for index in generator.permutation(len(batches))]
            # The neighbouring epochs are kept, because the loader runs ahead of the steps.
            for old in self._recent.keys() - {epoch - 1, epoch + 1}:
                del self._recent[old]
            lengths, sizes = zip(*batches, strict=True)
            self._recent[epoch] = _Epoch(order, seeds, list(sizes), [0, *itertools.accumulate(lengths)])
        return self._recent[epoch]

    def images_of(self, step: int) -> np.ndarray:
        """The images of all the step's batches, on all ranks."""
        epoch, within = divmod(step, self.steps_per_epoch)
        order, _, _, edges = self._epoch(epoch)
        bounds = edges[within * self.accumulate : (within + 1) * self.accumulate + 1]
        return order[bounds[0] : bounds[-1]]

    def requests(self, first_step: int, total_steps: int) -> Iterator[Request]:
        for step in range(first_step, total_steps):
            epoch, within = divmod(step, self.steps_per_epoch)
            order, seeds, sizes, edges = self._epoch(epoch)
            first = within * self.accumulate
            bounds = edges[first : first + self.accumulate + 1]
            for index, (start, end) in enumerate(itertools.pairwise(bounds), first):
                for part in self._parts(start, end, sizes[index]):
                    own = np.array_split(part, self.ranks)[self.rank]
                    # Gradients are averaged over the ranks, whose shares of a short batch differ.
                    weight = self.ranks * len(own) / (bounds[-1] - bounds[0])
                    if self.ranks > 1 and len(own) < min(2, self._images_per_pass):
                        # Every rank must take part, and batch norm needs two images. Repeats change no mean.
                        own = np.repeat(own if len(own) else part[0], 2)
                    is_last = int(part[-1]) + 1 == bounds[-1]
                    yield Request(order[own].tolist(), seeds[own].tolist(), weight, is_last, sizes[index])


def _drawn(order: np.ndarray, shares: np.ndarray, offset: float) -> np.ndarray:
    """Draws an epoch at even intervals, so each image comes as often as its share asks, give or take one."""
    order = order[np.argsort(shares[order], kind="stable")]
    places = np.searchsorted(shares[order].cumsum(), (np.arange(len(order)) + offset) / len(order), "right")
    return order[places.clip(max=len(order) - 1)]


def balanced_shares(labels: np.ndarray) -> np.ndarray:
    """Each image's share of an epoch in which every class is drawn equally often."""
    strata = strata_of(labels)
    shares = 1 / np.bincount(strata)[strata]
    return shares / shares.sum()


def in_order(images: int, batch_size: int, rank: int = 0, ranks: int = 1) -> Iterator[Request]:
    """Ranks take whole batches in turn, so the batches are those of one process."""
    for start in range(rank * batch_size, images, ranks * batch_size):
        indices = list(range(start, min(start + batch_size, images)))
        yield Request(indices, [0] * len(indices))
