"""Takes images through a frozen network, and keeps their features in a folder."""

import contextlib
import copy
import dataclasses
import hashlib
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from trainer import amp
from trainer.config.train import TrainConfig
from trainer.data import identity
from trainer.data.loading.batches import Batch, load_batches
from trainer.data.loading.order import Request
from trainer.data.sources import FileImages, Images
from trainer.data.splits import strata_of
from trainer.data.transforms.pipeline import Pipeline
from trainer.distributed.world import World
from trainer.models.classifier import Classifier
from trainer.runtime import device as hardware
from trainer.runtime.errors import is_out_of_memory
from trainer.runtime.files import replacing
from trainer.runtime.progress import progress_bar

CHUNK = 64  # images whose features are stored together
_CPU_BATCH = 8  # A small batch stays in the processor's cache.


class Chunk(NamedTuple):
    rows: np.ndarray  # of the images that could be read
    features: Tensor
    unreadable: dict[int, str]  # the reason, by the image's row
    seconds: tuple[float, float]  # that loading and computing took, also if that was before a resume


def sampling_order(images: Images, seed: int) -> np.ndarray:
    """The rows in an order in which any start is a good sample.

    It begins with a few images of each class, and goes on with each class in proportion to its size.
    """
    shuffled = np.random.RandomState(seed).permutation(len(images))
    strata = strata_of(images.labels.numpy())[shuffled]
    by_class, sizes = strata.argsort(kind="stable"), np.bincount(strata)
    place = np.empty(len(strata))
    place[by_class] = np.arange(len(strata)) - np.repeat(sizes.cumsum() - sizes, sizes)
    return shuffled[np.where(place < 5, place - 5, place / sizes[strata]).argsort(kind="stable")]


class FrozenNetwork:
    """Ranks share the work, so all must make the same calls. The `classifier` itself is not changed.

    What it `gives` may also be the network's outputs, or both side by side, with the outputs first.
    """

    def __init__(
        self,
        classifier: Classifier,
        config: TrainConfig,
        policy: amp.Policy,
        world: World,
        store: Path | None,
        gives: Literal["features", "outputs", "both"] = "features",
    ) -> None:
        self.config, self.world, self.store, self.gives = config, world, store, gives
        self._exact = classifier
        self._pipeline = Pipeline(config.data.eval_transforms, classifier.preprocessing)
        on_cpu = classifier.device.type == "cpu"
        self.batch_size = _CPU_BATCH if on_cpu else CHUNK
        if on_cpu and not hardware.cpu_has_low_matmul(getattr(torch, policy.dtype)):
            policy = amp.Policy(level="O0")  # Without a backward pass, the casts would only cost time.
        self._policy = policy
        self._quick = dataclasses.replace(classifier, model=copy.deepcopy(classifier.model).eval())
        amp.decorate(self._quick.model, policy)
        self._name = self._what_decides_the_features() if store else b""

    def features(self, images: Images, rows: np.ndarray, title: str) -> tuple[np.ndarray, Tensor]:
        """Those of the `rows` that could be read, and their features. `title` is that of a progress bar."""
        chunks = []
        with progress_bar(None, title, len(rows), shown=self.world.leads, unit="img") as bar:
            for chunk in self.chunks(images, rows):
                chunks.append(chunk)
                bar.update(len(chunk.rows))
        return np.concatenate([each.rows for each in chunks]), torch.cat([each.features for each in chunks])

    def chunks(self, images: Images, rows: np.ndarray) -> Generator[Chunk, None, None]:
        """The features of these images, a few at a time. The caller may stop early."""
        parts = np.split(rows, range(CHUNK, len(rows), CHUNK))
        files = [self._file_of(images, part) for part in parts]
        stored = self.world.gather([bool(file and file.exists()) for file in files])[0]
        missing = (part for part, is_stored in zip(parts, stored, strict=True) if not is_stored)
        requests = (request for part in missing for request in self._requests(part))
        workers, device = self.config.data.workers, self._exact.device
        loader = load_batches(images, self._pipeline, requests, workers, device, strict=False)
        with contextlib.closing(loader):
            for part, file, is_stored in zip(parts, files, stored, strict=True):
                if is_stored and file:
                    saved = safetensors.torch.load(file.read_bytes()) if self.world.leads else None
                    tensors = self.world.gather(saved)[0]
                    yield Chunk(part, tensors["features"], {}, tuple(tensors["seconds"].tolist()))
                    continue
                chunk = self._computed(part, loader)
                if file and self.world.leads and not chunk.unreadable:
                    tensors = {"features": chunk.features, "seconds": torch.tensor(chunk.seconds)}
                    with replacing(file) as scratch:
                        scratch.write_bytes(safetensors.torch.save(tensors))
                yield chunk

    def _requests(self, rows: np.ndarray) -> list[Request]:
        """This rank's batches of a chunk."""
        own = np.array_split(rows, self.world.size)[self.world.rank]
        batches = np.split(own, range(self.batch_size, len(own), self.batch_size))
        return [Request(batch.tolist(), [0] * len(batch)) for batch in batches if len(batch)]

    def _computed(self, rows: np.ndarray, loader: Iterator[Batch]) -> Chunk:
        started, loading, parts, unreadable = time.perf_counter(), 0.0, [], dict[int, str]()
        for _ in self._requests(rows):
            asked = time.perf_counter()
            batch = next(loader)
            loading += time.perf_counter() - asked
            parts.append(self._features(batch.pixels))
            unreadable |= batch.unreadable
        shares = self.world.gather((parts, unreadable, loading, time.perf_counter() - started - loading))
        features = torch.cat([part for share in shares for part in share[0]])
        unreadable = {row: reason for share in shares for row, reason in share[1].items()}
        is_read = ~np.isin(rows, list(unreadable))
        return Chunk(rows[is_read], features[torch.from_numpy(is_read)], unreadable, shares[0][2:])

    @torch.no_grad()
    def _features(self, pixels: Tensor) -> Tensor:
        try:
            with amp.auto_cast(self._policy):
                features = self._through(self._quick, pixels).float().cpu()
            if features.isfinite().all():
                return features
            self._exact.model.eval()
            return self._through(self._exact, pixels).cpu()  # 16 bits have overflowed.
        except Exception as error:
            if len(pixels) == 1 or not is_out_of_memory(error):
                raise
        return torch.cat([self._features(half) for half in pixels.chunk(2)])

    def _through(self, classifier: Classifier, pixels: Tensor) -> Tensor:
        if self.gives == "outputs":
            return classifier(pixels)
        outputs, features = classifier.features(pixels)
        return features if self.gives == "features" else torch.cat([outputs.float(), features.float()], 1)

    def _what_decides_the_features(self) -> bytes:
        classifier, data = self._exact, self.config.data
        settings = self.config.model.title, classifier.preprocessing, data.eval_transforms
        digest = hashlib.sha256(repr((settings, self._policy.level, self.gives)).encode())
        head = classifier.head() if self.gives == "features" else {}
        for name, value in classifier.model.state_dict().items():
            if name in head:
                digest.update(repr(value.shape).encode())
            else:
                digest.update(value.float().cpu().contiguous().numpy().data)
        return digest.digest()

    def _file_of(self, images: Images, rows: np.ndarray) -> Path | None:
        if self.store is None:
            return None
        if isinstance(images, FileImages):
            contents = (
                identity.marks_of(images)[rows, identity.BYTES].tobytes() + repr(images.reading).encode()
            )
        else:
            contents = rows.tobytes() + images.labels[torch.from_numpy(rows)].numpy().tobytes()
        return self.store / f"{hashlib.sha256(self._name + contents).hexdigest()[:24]}.safetensors"
