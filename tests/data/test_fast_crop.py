import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.jpegs import picture
from trainer.config import transforms
from trainer.data import sources
from trainer.data.sources import FileImages
from trainer.data.transforms.pipeline import Pipeline, Preprocessing


def both_ways(path, size, steps, channels=3):
    wanted, images = (
        Preprocessing(channels, size, (0.5,), (0.5,)),
        FileImages("", [str(path)], torch.zeros(1), channels),
    )
    return [Pipeline(steps, wanted, fast)(images, [0] * 6, range(6))[0].float() for fast in (True, False)]


def save(path, size, orientation=1):
    exif = Image.Exif()
    exif[0x0112] = orientation
    picture(size, np.random.default_rng(0)).save(path, exif=exif)
    return path


@pytest.mark.parametrize(
    ("orientation", "channels", "interpolation", "after"),
    [
        (1, 3, "bilinear", transforms.Flip()),
        (6, 3, "random", transforms.RandomShift()),
        (3, 1, "bicubic", transforms.RandomShift()),
    ],
)
def test_a_photo_decoded_at_a_reduced_size_gives_the_same_crops(
    tmp_path, monkeypatch, orientation, channels, interpolation, after
):
    widths, read_image = [], sources.read_image
    monkeypatch.setattr(
        sources, "read_image", lambda *call: widths.append((image := read_image(*call)).width) or image
    )
    steps = [transforms.RandomResizedCrop(scale=(0.3, 1), interpolation=interpolation), after]
    fast, exact = both_ways(save(tmp_path / "a.jpg", (1001, 803), orientation), (130, 140), steps, channels)
    assert max(widths[:6]) < min(widths[6:])
    # An edge moves by half a decoded pixel at most, which is less than half a pixel of the result.
    one_pixel_off = (exact - exact.roll(1, 3)).abs().mean()
    assert (fast - exact).abs().mean() < one_pixel_off / 2


def test_without_reducing_only_the_rounding_differs_and_small_images_not_at_all(tmp_path):
    steps = [transforms.RandomResizedCrop(scale=(0.5, 1)), transforms.Flip()]
    fast, exact = both_ways(save(tmp_path / "a.png", (300, 260)), (96, 96), steps)
    assert (fast - exact).abs().max() <= 2  # one for each of the two passes
    assert torch.equal(*both_ways(save(tmp_path / "a.jpg", (32, 32)), (32, 32), steps))


def test_a_strip_one_pixel_wide_is_cropped_before_it_is_enlarged(tmp_path):
    Image.new("L", (1, 3_000_000), 7).save(tmp_path / "a.png")
    images = FileImages("", [str(tmp_path / "a.png")], torch.zeros(1), 1)
    pipeline = Pipeline([transforms.CenterCrop()], Preprocessing(1, (224, 224), (0.5,), (0.5,)))
    assert pipeline(images, [0], [0])[0].unique().tolist() == [7]
