"""Turns a model's outputs into named predictions."""

import contextlib
import itertools
import logging
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn

from trainer.config.after_training import for_inference, overridden
from trainer.config.registry import Target, within
from trainer.config.schema import Count, Fraction, convert
from trainer.config.train import TrainConfig
from trainer.data.images import reading_of
from trainer.data.reading import warn_of_pages
from trainer.data.transforms.generators import global_ones_restored
from trainer.data.transforms.pipeline import Pipeline
from trainer.evaluation.heat_maps import HeatMaps
from trainer.evaluation.scoring import batches_for
from trainer.evaluation.tally import THRESHOLD, probabilities
from trainer.evaluation.thresholds import Thresholds
from trainer.features.novelty import Reference
from trainer.inference import deciding, unknown
from trainer.inference.inputs import GivenImages, Inputs, one_by_one
from trainer.models.classifier import Classifier
from trainer.runs.opening import SavedRun
from trainer.runtime import device as hardware
from trainer.runtime import tf32
from trainer.runtime.errors import UserError, first_few, listing, suggest

log = logging.getLogger(__name__)


def default_limits(config: TrainConfig, classes: int) -> tuple[int, float]:
    """How many labels an image gets at most, and the lowest score that is listed."""
    return (classes, THRESHOLD) if config.multilabel else (5, 0.0)


def labels_of(
    outputs: Tensor,
    config: TrainConfig,
    top_k: int | None = None,
    threshold: float | Thresholds | None = None,
) -> list[list[int]]:
    """Each image's predicted classes, best first. This is the one place where scores become labels."""
    most, lowest = default_limits(config, outputs.shape[1])
    # Ties, which 16 bits make common, go to the lower index.
    order = outputs.sort(dim=1, descending=True, stable=True).indices
    scores = probabilities(outputs, config)
    if isinstance(threshold, Thresholds):
        kept = torch.from_numpy(threshold.decide(scores.numpy()))
    else:
        kept = scores >= (lowest if threshold is None else threshold)
    return [
        row[keep][: top_k or most].tolist() for row, keep in zip(order, kept.gather(1, order), strict=True)
    ]


class Answer(NamedTuple):
    """For one image. With an `error`, it has no labels and its numbers are NaN."""

    path: str | None
    labels: list[int]
    scores: Tensor  # in class order
    embedding: Tensor | None
    error: str | None
    novelty: tuple[float, bool] | None = None  # and whether that makes the image unknown

    def record(self, classes: Sequence[str]) -> dict[str, Any]:
        """A line of predictions.jsonl."""
        names, scores = [classes[label] for label in self.labels], self.scores[self.labels].tolist()
        error = {"error": self.error} if self.error else {}
        novelty = dict(zip(("novelty", "unknown"), self.novelty or (), strict=False))
        return {"path": self.path, "labels": names, "scores": scores, **novelty, **error}


class _Prepared(NamedTuple):
    """A batch, with each image's path and the reason why it could not be read."""

    paths: Sequence[str | None]
    pixels: Tensor
    errors: Sequence[str | None]


@dataclass(repr=False, eq=False)
class Predictor:
    """A trained model with its classes and preprocessing, as `ampclas.load` gives it.

    Its methods take an image or a list of them: paths of files or folders, PIL images, uint8 arrays as
    [height, width, RGB], or uint8 tensors as [RGB, height, width].
    """

    classifier: Classifier
    config: TrainConfig
    batch_size: int = 64
    workers: int | None = 0
    thresholds: Thresholds | None = None
    reference: Reference | None = None  # for telling unknown pictures

    @classmethod
    def of(
        cls,
        run: SavedRun,
        device: torch.device,
        batch_size: int,
        workers: int | None,
        thresholds: deciding.Given,
        page: int | None = None,
        tells_unknown: bool = False,
    ) -> "Predictor":
        run.require_trusted(run.config.data.eval_transforms)
        config = for_inference(run.config, {})
        if page is not None:
            config = overridden(config, data={"page": page})
        if run.config.eval.calibrate and not run.calibration:
            log.warning(f"{run.path} has no temperature. Only a finished run's best weights are calibrated.")
        classifier = run.classifier(device)
        chosen = deciding.thresholds_for(run, classifier, thresholds)
        reference = unknown.reference_of(run, classifier) if tells_unknown else None
        return cls(classifier, config, batch_size, workers, chosen, reference)

    @property
    def classes(self) -> list[str]:
        return self.classifier.classes

    @property
    def module(self) -> nn.Module:
        """The plain model, which takes a batch of what `preprocess` gives."""
        return self.classifier.model

    def preprocess(self, image: Image.Image) -> Tensor:
        """One image as the model takes it: normalised fp32 [channels, height, width], on its device."""
        batch = next(self._batches(image, size=2), None)
        if batch is None or len(batch.paths) != 1:
            raise UserError("preprocess takes one image.")
        if batch.errors[0]:
            raise UserError(batch.errors[0])
        with hardware.current(self.classifier.device):
            return self.classifier.normalize(batch.pixels)[0].contiguous()

    def predict(
        self, images: Inputs, top_k: int | None = None, threshold: float | None = None
    ) -> list[dict[str, Any]]:
        """For each image its `path`, `labels` (best first) and `scores`, and an `error` if it has none."""
        top_k = None if top_k is None else convert(Count, top_k, "top_k")
        threshold = None if threshold is None else convert(Fraction, threshold, "threshold")
        records = [answer.record(self.classes) for answer in self.answers(images, top_k, threshold)]
        if errors := [record["error"] for record in records if "error" in record]:
            log.warning(f"{len(errors)} of the images have no prediction:\n{listing(errors)}")
        return records

    def scores(self, images: Inputs) -> Tensor:
        """fp32 [images, classes] in class order, on the CPU."""
        rows = [answer.scores.float() for answer in _complete(self.answers(images))]
        return torch.stack(rows) if rows else torch.empty(0, len(self.classes))

    def embed(self, images: Inputs) -> Tensor:
        """fp32 [images, features] on the CPU: what the model's last layer reads."""
        rows: list[Any] = [answer.embedding for answer in _complete(self.answers(images, embed=True))]
        return torch.stack(rows) if rows else self.embed(Image.new("L", (1, 1)))[:0]

    def heatmaps(self, images: Inputs, label: str | int | None = None) -> list[Tensor]:
        """For each image, [height, width] from 0 to 1: the places that speak for a class.

        `label` is the class's name or index. By default it is each image's own answer.
        """
        index, reading = self._index_of(label), reading_of(self.config.data)
        given = one_by_one(images, self.classifier.preprocessing.channels, reading)
        return [self._heatmap(each.image(0), index) for each in given]

    def _heatmap(self, image: Image.Image, index: int | None) -> Tensor:
        """For an image that has been read as the run reads its own."""
        maps = HeatMaps(self.classifier, self.config)
        if index is None:
            outputs = self._outputs(maps.view(image)[0], embed=False)[0]
            index = [*labels_of(outputs, self.config, 1, self.thresholds)[0], int(outputs.argmax())][0]
        return maps(image, index)

    def _index_of(self, label: str | int | None) -> int | None:
        if isinstance(label, str) and label in self.classes:
            return self.classes.index(label)
        if label is None or (not isinstance(label, str) and label in range(len(self.classes))):
            return None if label is None else int(label)
        way_out = suggest(str(label), self.classes) or f" The classes are {first_few(self.classes)}."
        raise UserError(f"label: there is no class {label!r}.{way_out}")

    def answers(
        self, images: Inputs, top_k: int | None = None, threshold: float | None = None, embed: bool = False
    ) -> Iterator[Answer]:
        """One at a time, so that memory does not grow, and `images` may be endless.

        The model takes `batch_size` of them at once. An unreadable image costs the rest nothing.
        """
        limit = self.thresholds if threshold is None else threshold
        self.module.eval()
        count = 0
        batches = self._batches(images, self.batch_size) if self.workers == 0 else self._from_workers(images)
        with contextlib.closing(batches):
            for batch in batches:
                outputs, embeddings = self._outputs(batch.pixels, embed or self.reference is not None)
                novelties = None
                if self.reference and embeddings is not None:
                    novelties = unknown.verdicts(self.reference, embeddings)
                labels = labels_of(outputs, self.config, top_k, limit)
                scores = probabilities(outputs, self.config)
                for row, (path, error) in enumerate(zip(batch.paths, batch.errors, strict=True)):
                    if not error and scores[row].isnan().any():
                        error = f"{path or f'Image {count + row}'}: the model's output overflowed."
                    embedding = None if embeddings is None else embeddings[row]
                    if error:
                        blank = None if embedding is None else embedding * torch.nan
                        yield Answer(
                            path,
                            [],
                            scores[row] * torch.nan,
                            blank,
                            error,
                            (torch.nan, True) if novelties else None,
                        )
                    else:
                        yield Answer(
                            path,
                            labels[row],
                            scores[row],
                            embedding,
                            None,
                            novelties[row] if novelties else None,
                        )
                count += len(batch.paths)

    def _batches(self, images: Inputs, size: int) -> Generator[_Prepared, None, None]:
        """Prepares each image as soon as it is given, in this process."""
        steps, wanted = self.config.data.eval_transforms, self.classifier.preprocessing
        # A transform of the user's own gets seeded generators, which are the caller's too.
        apart = global_ones_restored if any(within(steps, Target)) else contextlib.nullcontext
        with apart():
            pipeline = Pipeline(steps, wanted)
        given = one_by_one(images, wanted.channels, reading_of(self.config.data))
        while True:
            paths, rows, errors = [], [], []
            for image in itertools.islice(given, size):
                with apart():
                    pixels, unreadable = pipeline(image, [0], [0])
                paths.append(image.path(0) or None)
                rows.append(pixels)
                errors.append(unreadable.get(0))
            if not rows:
                return
            warn_of_pages(filter(None, paths), reading_of(self.config.data))
            yield _Prepared(paths, torch.cat(rows), errors)

    def _from_workers(self, paths: Any) -> Generator[_Prepared, None, None]:
        """For `infer`, which gives the paths of files."""
        given = GivenImages(paths, self.classifier.preprocessing.channels, reading_of(self.config.data))
        warn_of_pages(paths, given.reading)
        batches = batches_for(self.classifier, given, self.config, self.batch_size, self.workers)
        with contextlib.closing(batches):
            for pixels, _, request, unreadable in batches:
                indices = request.indices
                yield _Prepared(list(map(given.path, indices)), pixels, list(map(unreadable.get, indices)))

    @torch.no_grad()
    def _outputs(self, pixels: Tensor, embed: bool) -> tuple[Tensor, Tensor | None]:
        """The outputs and the embeddings, in fp32 on the host."""
        device = self.classifier.device
        with hardware.current(device), tf32.only_if(bool(self.config.train.tf32), device):
            logits, features = self.classifier.features(pixels) if embed else (self.classifier(pixels), None)
        return logits.float().cpu(), None if features is None else features.float().cpu()


def _complete(answers: Iterator[Answer]) -> list[Answer]:
    gathered = list(answers)
    if errors := [answer.error for answer in gathered if answer.error]:
        raise UserError(listing(errors))
    return gathered
