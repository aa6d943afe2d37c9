"""What the cache keeps of an image: as little as training's crops need, or evaluation's exact input."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from PIL import Image

from trainer.config import transforms as steps
from trainer.config.data import DataConfig
from trainer.data.images import UNDECIDED, Reading, read_image
from trainer.data.loading.cache import CachedImages
from trainer.data.loading.order import Size
from trainer.data.sources import Dataset, FileImages
from trainer.data.transforms.pipeline import Pipeline, Preprocessing
from trainer.runtime.errors import UserError
from trainer.runtime.storage import cache_folder


@dataclass(frozen=True)
class ForTraining:
    """The smallest copy in which every crop still covers `least`, which is (height, width).

    A random crop has at least `area` of the image, and a ratio of width to height within `ratio`.
    """

    channels: int
    least: Size | None  # None: the image is kept whole
    area: float = 1.0
    ratio: tuple[float, float] | None = None
    fast_decode: bool = True
    reading: Reading = UNDECIDED
    final: ClassVar[bool] = False

    def spare(self, width: int, height: int) -> float:
        """The factor by which an image of this size may be reduced."""
        if self.least is None:
            return 1.0
        widths, heights = [float(width)], [float(height)]
        if self.ratio:
            # Where no draw fits, the crop is the largest whose ratio is in range.
            widths += [math.sqrt(self.area * width * height * self.ratio[0]), height * self.ratio[1]]
            heights += [math.sqrt(self.area * width * height / self.ratio[1]), width / self.ratio[0]]
        return max(1.0, min(min(heights) / self.least[0], min(widths) / self.least[1]))

    def size(self, width: int, height: int) -> tuple[int, int]:
        factor = self.spare(width, height)
        return math.ceil(width / factor), math.ceil(height / factor)

    def __call__(self, path: str) -> tuple[Image.Image, tuple[int, int]]:
        sizes = []

        def note(width: int, height: int) -> float:
            sizes.append((width, height))
            return self.spare(width, height) if self.fast_decode else 1.0

        image = read_image(path, self.channels, note, self.reading)
        return image.resize(self.size(*sizes[0]), Image.Resampling.LANCZOS), sizes[0]


class ForEvaluation:
    final = True

    def __init__(self, pipeline: Pipeline, reading: Reading = UNDECIDED) -> None:
        self.pipeline, self.reading = pipeline, reading

    def __repr__(self) -> str:
        wanted = self.pipeline.wanted
        # A letterbox is filled with the mean colour.
        return f"{self.pipeline.steps} {wanted.channels} {wanted.size} {wanted.mean} {self.reading}"

    def size(self, width: int, height: int) -> tuple[int, int]:
        return self.pipeline.wanted.size[::-1]

    def __call__(self, path: str) -> tuple[Image.Image, tuple[int, int]]:
        image = read_image(path, self.pipeline.wanted.channels, None, self.reading)
        return self.pipeline.transform(image), image.size


def for_training(config: DataConfig, channels: int, sizes: tuple[Size, ...]) -> ForTraining:
    """The first step that sets the size decides. A shift or custom step before it gets every pixel."""
    height, width = map(max, zip(*sizes, strict=True))
    needs_all = steps.RandomShift | steps.CustomTransform
    first = next((s for s in config.train_transforms if isinstance(s, steps.Sizing | needs_all)), None)
    if isinstance(first, needs_all):
        return ForTraining(channels, None)
    if isinstance(first, steps.RandomResizedCrop):
        return ForTraining(channels, (height, width), first.scale[0], first.ratio, config.decodes_fast)
    fraction = (
        first.fraction if isinstance(first, steps.CenterCrop | steps.RandomCrop | steps.RandomZoom) else 1.0
    )
    least = math.ceil(height / fraction), math.ceil(width / fraction)
    return ForTraining(channels, least, fast_decode=config.decodes_fast)


def attach_cache(data: Dataset, config: DataConfig, wanted: Preprocessing, sizes: tuple[Size, ...]) -> None:
    """Makes both splits read through the cache, if there is to be one. `sizes` are the multi-scale ones."""
    if not (config.cache and isinstance(data.train, FileImages) and isinstance(data.val, FileImages)):
        return
    folder = cache_folder() / "images" if config.cache is True else Path(config.cache)
    try:
        # The default folder is private, since the images themselves may be.
        folder.mkdir(0o700 if config.cache is True else 0o777, parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"data.cache: cannot make the folder {folder} ({error.strerror}). Name another."
        ) from None
    reading = data.train.reading
    reduced = replace(for_training(config, data.channels, sizes or (wanted.size,)), reading=reading)
    data.train = CachedImages(data.train, folder, reduced)
    if any(isinstance(step, steps.CustomTransform) for step in config.eval_transforms):
        # The step's code may change while its name stays, so its results are not kept.
        data.val = CachedImages(data.val, folder, replace(reduced, least=None, fast_decode=False))
    else:
        pipeline = Pipeline(config.eval_transforms, wanted)
        data.val = CachedImages(data.val, folder, ForEvaluation(pipeline, reading))
