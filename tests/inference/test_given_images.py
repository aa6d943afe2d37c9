"""The predictor reads what it is given as the run's own images were read, and leaves its caller alone."""

import dataclasses
import functools
import itertools
import random

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps

import ampclas
from tests.support import assert_identical
from trainer.config.after_training import overridden
from trainer.config.schema import parse
from trainer.config.transforms import CustomTransform
from trainer.data.sources import ArrayImages
from trainer.data.transforms.pipeline import Pipeline, Preprocessing
from trainer.inference import standalone

FRAMES = np.random.default_rng(0).integers(256, size=(5, 24, 32, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def model(colour_run):
    """Its range of intensities is 100 to 4000."""
    return ampclas.load(colour_run.folder, batch_size=3)


def with_data(model, **keys):
    return dataclasses.replace(model, config=overridden(model.config, data=keys))


def drawing():
    random.random(), np.random.rand(), torch.rand(1)
    return lambda image: image.rotate(random.random() + np.random.rand() + float(torch.rand(1)))


def test_an_own_transform_leaves_the_callers_generators_alone(model):
    def draws(between):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        return [(random.random(), np.random.randn(), float(torch.rand(1))) for _ in between]

    own = with_data(model, eval_transforms=[{"_target_": f"{__name__}.drawing"}])
    assert draws(own.answers(FRAMES)) == draws(FRAMES) == draws(map(own.preprocess, FRAMES))


@pytest.mark.parametrize("kind", ["array", "grey", "tensor", "image", "file"])
def test_each_frame_of_a_camera_that_refills_one_buffer_gets_its_own_answer(model, tmp_path, kind):
    frames = FRAMES[..., 0] if kind == "grey" else FRAMES

    def camera():
        buffer, image = np.empty_like(frames[0]), Image.fromarray(frames[0])
        for frame in frames:
            buffer[:] = frame
            image.paste(Image.fromarray(frame))
            image.save(tmp_path / "frame.png")
            others = {"tensor": torch.from_numpy(buffer).movedim(-1, 0), "file": tmp_path / "frame.png"}
            yield (others | {"image": image}).get(kind, buffer)

    assert_identical(model.scores(camera()), model.scores(list(frames)))


def test_answers_stream_from_an_endless_source(model):
    taken = itertools.count()
    answers = model.answers(FRAMES[number % 5] for number in taken)
    assert len(list(itertools.islice(answers, 4))) == 4
    assert next(taken) == 2 * model.batch_size


def test_values_on_another_scale_are_refused_with_both_ranges(model, tmp_path):
    fractions = np.linspace(0, 1, 64, dtype=np.float32).reshape(8, 8)
    Image.fromarray(fractions).save(tmp_path / "fractions.tif")
    for given in (fractions, torch.tensor(fractions), Image.fromarray(fractions), tmp_path / "fractions.tif"):
        with pytest.raises(ampclas.UserError, match=r"from 0 to 1, .* \[100, 4000\]"):
            model.scores(given)
    with pytest.raises(ValueError, match=r"from 0 to 1, .* \[100, 4000\]"):
        standalone.read(
            tmp_path / "fractions.tif", {"channel_order": "RGB", "reading": {"intensity_range": [100, 4000]}}
        )
    with pytest.raises(ampclas.UserError, match="from -2 to 2"):
        model.scores(4 * fractions - 2)
    with pytest.raises(ampclas.UserError, match=r"from 0 to 4095, .* \[0, 1\]"):
        with_data(model, intensity_range=[0, 1]).scores((fractions * 4095).astype(np.uint16))
    dark = [np.zeros((8, 8)), fractions.round().astype(np.uint16), (3 * fractions).round()]
    assert model.scores([*dark, np.full((8, 8), 65535, np.uint16)]).isfinite().all()


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize(("orientation", "degrees"), [(6, -90), (8, 90)])
def test_the_usual_ways_of_opening_a_photo_agree(model, tmp_path, suffix, orientation, degrees):
    exif, tags, path = Image.Exif(), ExifTags.Base, tmp_path / f"photo.{suffix}"
    exif[tags.Orientation] = orientation
    if suffix != "tif":
        exif[ExifTags.IFD.Exif] = {tags.ExifImageWidth: 32, tags.ExifImageHeight: 24}
    Image.fromarray(FRAMES[0]).save(path, exif=exif)
    photo = functools.partial(Image.open, path)
    upright = ImageOps.exif_transpose(photo())
    ways = [path, photo(), photo().convert("RGB"), photo().copy(), upright, upright.convert("RGB")]
    if suffix != "tif":  # Pillow turns a TIFF file as it reads it.
        ways.append(photo().rotate(degrees, expand=True))
    assert upright.size == (24, 32)
    for given in ways:
        assert_identical(model.preprocess(given), model.preprocess(np.array(upright)))


_OF_THE_MODULE = np.random.default_rng()


class Holding:
    """As an albumentations pipeline does, it shares its unseeded generators with its parts."""

    def __init__(self):
        self.parts = [{"generators": (np.random.RandomState(), random.Random(), torch.Generator())}]
        self.parts[0]["generators"][2].seed()

    def __call__(self, image):
        of_numpy, of_python, of_torch = self.parts[0]["generators"]
        shares = of_numpy.rand() + of_python.random() + float(torch.rand(1, generator=of_torch))
        return image.rotate(90 * (shares + _OF_THE_MODULE.random()))


def enclosing():
    generator = np.random.default_rng()
    return lambda image: image.rotate(360 * generator.random())


@pytest.mark.parametrize("name", ["Holding", "enclosing"])
def test_a_transforms_own_generators_follow_each_images_seed(name):
    images = ArrayImages(torch.from_numpy(FRAMES).permute(0, 3, 1, 2), torch.zeros(5))

    def transformed(seeds):
        step = parse(CustomTransform, {"_target_": f"{__name__}.{name}"})
        return Pipeline([step], Preprocessing(3, (24, 32), (0.5,) * 3, (1.0,) * 3))(images, [0, 0], seeds)[0]

    forwards = transformed([1, 2])
    assert_identical(transformed([2, 1]).flip(0), forwards)
    assert not torch.equal(*forwards)
