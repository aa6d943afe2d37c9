"""What the transforms of a config are built from. Each step takes a PIL image and gives one."""

import itertools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from PIL import Image
from torchvision.transforms import InterpolationMode, v2

from trainer.config.transforms import CustomTransform, Step
from trainer.data.images import as_shown
from trainer.data.transforms import generators

LONGEST_ASPECT = 200  # the largest ratio of an image's sides that is resized whole
# A zoom's margins keep the detail of an image of this many pixels a side, or small marks there would fade.
_COARSEST_MARGIN = 32


class Steps:
    """Makes steps for a model that takes images of `size`. A config's `build` gets torchvision from here."""

    v2 = v2
    mode = InterpolationMode

    def __init__(self, size: tuple[int, int], mean: Sequence[float]) -> None:
        self.size = size
        self.fill: Any = tuple(min(255, max(0, round(255 * each))) for each in mean)  # the mean colour

    def sometimes(self, p: float, step: Step) -> Step:
        return _Sometimes(p, step)

    def with_either(self, interpolation: str, build: Callable[[InterpolationMode], Step]) -> Step:
        """With `random`, each image draws bilinear or bicubic."""
        if interpolation == "random":
            return _OneOf([build(InterpolationMode.BILINEAR), build(InterpolationMode.BICUBIC)])
        return build(InterpolationMode(interpolation))

    def center_crop(self, fraction: float, interpolation: str) -> Step:
        return _CenterCrop(self.size, fraction, InterpolationMode(interpolation))

    def random_crop(self, fraction: float, interpolation: str) -> Step:
        return _RandomCrop(self.size, fraction, InterpolationMode(interpolation))

    def letterbox(self, interpolation: str) -> "Padding":
        return _Letterbox(self.size, interpolation, self.fill)

    def random_shrink(self, fraction: float, interpolation: str, p: float) -> "Padding":
        return _RandomShrink(self.size, interpolation, self.fill, fraction, p)

    def random_zoom(self, fraction: float, margins: float, interpolation: str) -> "Zoom":
        return Zoom(self.size, fraction, margins, Image.Resampling[interpolation.upper()])

    def shift(self, pixels: int) -> Step:
        return _Shift(pixels)

    def rand_augment(self, config: str, mode: InterpolationMode) -> Step:
        from timm.data.auto_augment import rand_augment_transform

        settings = {"translate_const": int(0.45 * min(self.size)), "img_mean": self.fill}
        return rand_augment_transform(config, settings | {"interpolation": Image.Resampling[mode.name]})

    def custom(self, config: CustomTransform) -> Step:
        return _UserStep(config)


class _UserStep:
    def __init__(self, config: CustomTransform) -> None:
        self.config, self.code = config, config.code
        self.step = self.code(**config.arguments())
        if not callable(self.step):
            raise self.code.wrong_result(self.step, "a function from a PIL image to one")
        self._generators = generators.held_by(self.step)

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker builds the user's step anew, since that may not pickle."""
        return self.code.for_a_worker(_UserStep, self.config)

    def __call__(self, image: Image.Image) -> Image.Image:
        for generator in self._generators:  # They follow the global one, which is seeded for each image.
            generators.seed_own(generator, random.getrandbits(32))
        with self.code.running():
            result = self.step(image)
        if not isinstance(result, Image.Image):
            expected = "a PIL image. The trainer makes the tensor and normalises it"
            raise self.code.wrong_result(result, expected)
        return result if result.mode == image.mode else as_shown(result, len(image.getbands()))


def size_before_crop(size: tuple[int, int], fraction: float) -> list[int]:
    # The margin keeps a quotient such as 224 / (224 / 232) from being floored to 231.
    return [int(side / fraction + 1e-3) for side in size]


@dataclass
class _CenterCrop:
    """Resizes until the crop is `fraction` of the tighter side, then cuts out the centre."""

    size: tuple[int, int]
    fraction: float
    interpolation: InterpolationMode

    def __call__(self, image: Image.Image) -> Image.Image:
        return v2.functional.center_crop(self._resized(image), self.size)

    def _resized(self, image: Image.Image) -> Image.Image:
        longest = LONGEST_ASPECT * min(image.size)
        if max(image.size) > longest:  # Enlarged whole, a strip that is a pixel wide would take gigabytes.
            image = v2.functional.center_crop(image, [min(image.height, longest), min(image.width, longest)])
        height, width = size_before_crop(self.size, self.fraction)
        if height * image.width >= width * image.height:
            covering = [height, height * image.width // image.height]
        else:
            covering = [width * image.height // image.width, width]
        return v2.functional.resize(image, covering, self.interpolation)


class _RandomCrop(_CenterCrop):
    def __call__(self, image: Image.Image) -> Image.Image:
        image, (height, width) = self._resized(image), self.size
        left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
        return image.crop((left, top, left + width, top + height))


class Place(NamedTuple):
    """Where an image lies within a step's result, in pixels."""

    left: int
    top: int
    width: int
    height: int


@dataclass
class Padding:
    """Resizes the whole image to a place within `size`, and fills the rest with a colour."""

    size: tuple[int, int]
    interpolation: str
    fill: tuple[int, ...]

    def place(self, width: int, height: int) -> Place:
        """The place for an image of this size."""
        raise NotImplementedError

    def __call__(self, image: Image.Image) -> Image.Image:
        place, mode = self.place(*image.size), Image.Resampling[self.interpolation.upper()]
        return self.padded(image.resize((place.width, place.height), mode), place)

    def padded(self, resized: Image.Image, place: Place) -> Image.Image:
        result = Image.new(resized.mode, self.size[::-1], self.fill)
        result.paste(resized, (place.left, place.top))
        return result


class _Letterbox(Padding):
    def place(self, width: int, height: int) -> Place:
        rows, columns = self.size
        factor = max(height / rows, width / columns)  # This rounds as timm's crop mode `border` does.
        width, height = (max(1, round(side / factor)) for side in (width, height))
        return Place((columns - width) // 2, (rows - height) // 2, width, height)


@dataclass
class _RandomShrink(Padding):
    fraction: float
    p: float

    def place(self, width: int, height: int) -> Place:
        rows, columns = self.size
        least = self.fraction if random.random() < self.p else 1.0
        width, height = (random.randint(math.ceil(least * side), side) for side in (columns, rows))
        return Place(random.randint(0, columns - width), random.randint(0, rows - height), width, height)


@dataclass
class Zoom:
    """Enlarges a random part as a crop would, but squeezes what lies around it into narrow margins."""

    size: tuple[int, int]
    fraction: float  # the least share of each side that the enlarged part has
    margins: float  # the share of its usual width that a margin keeps
    interpolation: Image.Resampling

    def __call__(self, image: Image.Image) -> Image.Image:
        columns, rows = self._bands(image.width, self.size[1]), self._bands(image.height, self.size[0])
        result = Image.new(image.mode, self.size[::-1])
        for (left, right, x, width), (top, bottom, y, height) in itertools.product(columns, rows):
            result.paste(
                image.resize((width, height), self.interpolation, (left, top, right, bottom)), (x, y)
            )
        return result

    def _bands(self, given: int, wanted: int) -> list[tuple[float, float, int, int]]:
        """Divides a side: where each band starts and ends in the image, and its start and length after it."""
        span = random.uniform(self.fraction, 1)
        start = random.uniform(0, 1 - span)
        squeezed = min(wanted, max(self.margins * wanted, _COARSEST_MARGIN))
        before, after = (round(share * squeezed) for share in (start, 1 - span - start))
        # A margin that would get no pixel joins the middle, so that nothing is cut off.
        ends = [0, start * given if before else 0, (start + span) * given if after else given, given]
        places = [0, before, wanted - after, wanted]
        bands = zip(itertools.pairwise(ends), itertools.pairwise(places), strict=True)
        return [(*band, first, last - first) for band, (first, last) in bands if last > first]


@dataclass
class _Shift:
    pixels: int

    def __call__(self, image: Image.Image) -> Image.Image:
        left, top = (random.randint(-self.pixels, self.pixels) for _ in range(2))
        return image.crop((left, top, left + image.width, top + image.height))


@dataclass
class _Sometimes:
    p: float
    transform: Callable[[Image.Image], Image.Image]

    def __call__(self, image: Image.Image) -> Image.Image:
        return self.transform(image) if random.random() < self.p else image


@dataclass
class _OneOf:
    transforms: Sequence[Callable[[Image.Image], Image.Image]]

    def __call__(self, image: Image.Image) -> Image.Image:
        return random.choice(self.transforms)(image)
