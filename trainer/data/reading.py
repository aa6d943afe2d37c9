"""Decides how a new run reads its images, from a sample of them. The run records the result."""

import contextlib
import dataclasses
import logging
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from trainer.config.data import DataConfig
from trainer.data import images as files
from trainer.data import intensities, transparency
from trainer.data.decoding.files import decode
from trainer.data.decoding.headers import Header, page_among
from trainer.data.decoding.pixels import (
    FEWEST_LEVELS,
    Picture,
    Reading,
    Samples,
    in_8_bits,
    samples_of,
    shown,
)
from trainer.data.intensities import override
from trainer.data.readers.custom import CustomImages
from trainer.data.sources import FileImages, Images, sample_of
from trainer.runtime.errors import UserError, first_few

log = logging.getLogger(__name__)

_HEADERS_READ = 10_000  # files that are opened to find those that need a decision
_IMAGES_READ = 1_000  # deep files that are decoded
_PIXELS_READ = 20_000_000  # of 8-bit files with alpha, most of which turn out to be opaque
_LEAST_READ = 32  # such files, however large they are
_ITEMS_GLANCED_AT = 8  # images of a user's own data set that say whether it needs a decision
_ITEMS_READ = 100
_MOST_ANIMATIONS = 0.1  # the share of the files up to which an animation is a stray among stills
_NOISE = 16  # 8-bit files that differ by no more levels than this were blank to begin with
_JPEG_START = b"\xff\xd8"


def recorded_in(config: DataConfig, reading: Reading) -> DataConfig:
    return dataclasses.replace(config, **reading._asdict())


def filled(given: Reading, other: Reading) -> Reading:
    """`given`, with the values of `other` where it has none."""
    return other._replace(**{key: value for key, value in given._asdict().items() if value is not None})


def apply(reading: Reading, *splits: Images | None) -> None:
    for images in splits:
        if isinstance(images, FileImages | CustomImages):
            images.reading = reading


def decided(images: Images, given: Reading) -> Reading:
    """`given`, with what the training `images` decide. A reading that would spoil them is an error."""
    reading = given._replace(decoding=given.decoding or "declared")
    if not isinstance(images, FileImages | CustomImages):
        return reading
    survey = Survey(images, reading)
    survey.require_pages()
    seen = _look_at(survey, reading)
    if bands := _bands_for(seen, reading):
        reading = reading._replace(bands=bands)
        seen = _look_at(survey, reading)
    if seen.deep and reading.intensity_range is None:
        reading = reading._replace(intensity_range=intensities.range_of(seen.deep))
    if seen.transparent:
        reading = reading._replace(background=transparency.background_for(seen.transparent, given.background))
    survey.require_contrast(reading)
    for key, is_idle, reason in [
        ("page", not survey.paged and isinstance(images, FileImages), "has several pages"),
        ("background", not seen.transparent, "is transparent"),
    ]:
        if is_idle and given._asdict()[key] is not None:
            log.info(f"data.{key} has no effect on training: none of the images looked at {reason}.")
    return reading


def require_readable(images: Images, reading: Reading) -> None:
    """For images that are scored, and had no say in the `reading`."""
    if isinstance(images, FileImages) and reading.follows_tags and len(images):
        survey = Survey(images, reading, _IMAGES_READ)
        survey.require_pages(animations_too=False)
        if (images.labels != images.labels[:1]).any():  # One class may well be all dark.
            survey.require_contrast(reading)


def require_seen_alike(images: Images, student: Reading, teacher: Reading, origin: str) -> None:
    """A teacher is shown the student's pixels, of which only the range can be converted."""
    if not teacher.follows_tags:
        teacher = filled(teacher, Reading(page=0, background=255))
    teacher = filled(teacher._replace(intensity_range=None), student)
    if teacher == student or not isinstance(images, FileImages | CustomImages):
        return
    survey = Survey(images, student, _LEAST_READ)
    if list(survey.as_shown(student)) != list(survey.as_shown(teacher)):
        keys = {key: value for key, value in teacher._asdict().items() if value != student._asdict()[key]}
        raise UserError(
            f"distill: the teacher {origin} read these images otherwise, and it is shown the student's. "
            f"Add {' '.join(override(value, key) for key, value in keys.items())}"
        )


def warn_of_pages(paths: Iterable[str], reading: Reading) -> None:
    """For files to classify. A TIFF with several pages is an error instead, where its tags are followed."""
    if reading.page is None:
        headers = ((path, _header(path, reading)) for path in paths)
        paged = ((path, header) for path, header in headers if header and header.pages > 1)
        if found := [path for path, header in paged if header.is_animation or not reading.follows_tags]:
            log.warning(f"{len(found)} file(s) have several pages, and the first is read: {first_few(found)}")


def _header(path: str, reading: Reading) -> Header | None:
    """None for a photo, which needs no decision. A download that is named .jpg may well be a PNG."""
    with contextlib.suppress(OSError), Path(path).open("rb", buffering=0) as file:
        if file.read(2) == _JPEG_START or path.lower().endswith(".heic"):
            return None
    return files.header(path, reading)


class Survey:
    """The images, in a sample, whose pixels depend on the reading: deep, transparent or paged ones."""

    def __init__(
        self, images: FileImages | CustomImages, reading: Reading, most: int = _HEADERS_READ
    ) -> None:
        self.images, self.reading = images, reading
        self.paged: dict[str, Header] = {}
        self.rows: list[int] = []
        if isinstance(images, CustomImages):
            glanced = map(images.as_given, sample_of(len(images), _ITEMS_GLANCED_AT))
            if any(each.mode[0] in "IF" or each.has_transparency_data for each in glanced):
                self.rows = sample_of(len(images), min(most, _ITEMS_READ))
            self.count, self.is_typical = len(self.rows), bool(self.rows)
            return
        deep, others, sample = [], {}, sample_of(len(images), most)
        for row in sample:
            path = images.path(row)
            if header := _header(path, reading):
                if header.pages > 1:
                    self.paged[path] = header
                if header.is_deep:
                    deep.append(row)
                elif header.has_extra_bands or header.pages > 1:
                    others[row] = header.size[0] * header.size[1]
        self.count, self.is_typical = len(sample), len(deep) + len(others) > len(sample) / 2
        affordable = max(_LEAST_READ, _PIXELS_READ * len(others) // max(1, sum(others.values())))
        # An even spread could fall in step with the order of the classes in a list.
        drawn = random.Random(0).sample(list(others), min(len(others), affordable, _IMAGES_READ))
        self.rows = [deep[index] for index in sample_of(len(deep), _IMAGES_READ)] + drawn

    def name(self, row: int) -> str:
        return self.images.path(row) if isinstance(self.images, FileImages) else f"image {row}"

    def pictures(self, reading: Reading) -> Iterator[tuple[int, Picture]]:
        for row in self.rows:
            # A file that cannot be read is reported when the run reads it.
            with contextlib.suppress(Exception):
                if isinstance(self.images, FileImages):
                    yield row, decode(self.images.path(row), reading)
                else:
                    yield row, files.picture_of(self.images.as_given(row), reading)

    def as_shown(self, reading: Reading) -> Iterator[bytes]:
        for _, picture in self.pictures(reading):
            with contextlib.suppress(ValueError):
                yield shown(picture, "RGB", reading).tobytes()

    def require_pages(self, animations_too: bool = True) -> None:
        are_strays = not animations_too or len(self.paged) <= _MOST_ANIMATIONS * self.count
        for path, header in self.paged.items():
            if self.reading.page is None and header.is_animation and are_strays:
                continue
            try:
                page_among(header.pages, self.reading.page)
            except ValueError as error:
                raise UserError(
                    f"{path}: {error}. {len(self.paged)} of the {self.count} files looked at have several "
                    "pages. For the first of each, add data.page=0"
                ) from None
        if self.paged and self.reading.page is None:
            log.info(
                f"Of {len(self.paged)} animation(s), the first frame is read: {first_few([*self.paged])}"
            )

    def require_contrast(self, reading: Reading) -> None:
        """Stops if the images differ in their files, and are all of one colour once they are read."""
        read: list[np.ndarray] = []
        stored: list[np.ndarray] = []
        for _, picture in self.pictures(reading) if self.is_typical else ():
            with contextlib.suppress(ValueError):
                read += _ends(shown(picture, files.mode_for(self.images.channels), reading))
                stored += _ends(picture)
            if read and np.ptp(read, axis=0).max() >= FEWEST_LEVELS:
                return
        is_deep = any(each.dtype != np.uint8 for each in stored)
        shared_bands = np.array(list(zip(*stored, strict=False)), float)
        span = max((np.nanmax(band) - np.nanmin(band) for band in shared_bands), default=0)
        if span > (0 if is_deep else _NOISE):
            used = [override(value, key) for key, value in reading._asdict().items() if value is not None]
            values = np.concatenate(stored)
            raise UserError(
                f"data: with {' '.join(used)}, the images are all of one colour, such as "
                f"{self.name(self.rows[0])}. Their stored values run from {np.nanmin(values):g} to "
                f"{np.nanmax(values):g}. Set data.intensity_range to hold them, or choose other data.bands."
            )


def _ends(picture: Picture) -> list[np.ndarray]:
    """Each band's lowest value, and its highest."""
    values = picture.values if isinstance(picture, Samples) else np.atleast_3d(np.asarray(picture))
    return [np.fmin.reduce(values, axis=(0, 1)), np.fmax.reduce(values, axis=(0, 1))]


@dataclass
class _Seen:
    """What the decoded images of a survey show."""

    deep: list[intensities.Values] = field(default_factory=list)
    transparent: list[transparency.Marks] = field(default_factory=list)
    colours: list[int] = field(default_factory=list)  # how many each TIFF with alpha has
    translucent: int = 0  # such files, in which most pixels are neither clear nor opaque
    measured: int = 0  # such files, in which alpha is surely a measurement
    unread_bands: bool = False


def _look_at(survey: Survey, reading: Reading) -> _Seen:
    seen, mode = _Seen(), files.mode_for(survey.images.channels)
    for row, picture in survey.pictures(reading):
        if isinstance(picture, Image.Image) and picture.mode[0] in "IF":
            picture = samples_of(np.asarray(picture))
        if isinstance(picture, Samples):
            try:
                bands = picture.chosen(reading.bands)
            except ValueError as error:
                raise UserError(f"{survey.name(row)}: {error}") from None
            if picture.is_deep and reading.intensity_range is None:
                seen.deep += filter(None, [intensities.values_of(bands, picture.values.dtype.kind != "f")])
            seen.unread_bands |= picture.values.shape[2] > picture.colours + (picture.alpha is not None)
            if picture.alpha is None:
                continue
            if picture.alpha_is_doubtful:
                seen.colours.append(picture.colours)
                seen.translucent += np.isin(picture.opacity(), (0, 1)).mean() < 0.5
                seen.measured += picture.alpha_is_a_band()
            if picture.is_deep and reading.intensity_range is None:
                # The set's range is not known yet, and will be near this image's own.
                picture = picture._replace(full_scale=(0, float(np.nan_to_num(bands).max()) or 1))
        marks = transparency.marks_of(in_8_bits(picture, reading), mode, reading.background)
        seen.transparent += filter(None, [marks])
    return seen


def _bands_for(seen: _Seen, reading: Reading) -> tuple[int, ...] | None:
    """The bands of the colours, if what the set's TIFF files mark as alpha is a measurement."""
    if reading.bands or not reading.follows_tags:
        return None
    if seen.unread_bands:
        log.info("Some images have bands beyond red, green and blue. data.bands can read those instead.")
    if reading.background is not None or seen.translucent <= len(seen.colours) / 2:
        return None
    bands = tuple(range(max(seen.colours)))
    if not seen.measured:
        raise UserError(
            "data.bands: the TIFF images have a band that is marked as alpha, but most of its pixels are "
            "neither clear nor opaque. If it is transparency, add data.background=255. If it is a "
            f"measurement such as infrared, add {override(bands, 'bands')}"
        )
    log.info(
        "The band that the TIFF images mark as alpha is opaque nowhere, so it is taken for a measurement "
        f"and left out, with {override(bands, 'bands')}. If it is transparency, set data.background."
    )
    return bands
