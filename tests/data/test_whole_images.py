"""The default transforms and `letterbox`, which show the model all of an image."""

import dataclasses

import numpy as np
import pytest
import timm.data
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.data.test_fast_crop import both_ways, save
from tests.support import ROOT
from trainer.config import transforms
from trainer.config.data import FolderData
from trainer.config.schema import convert
from trainer.config.yaml_files import read_yaml
from trainer.data import sources
from trainer.data.checking import previews
from trainer.data.loading.reductions import attach_cache
from trainer.data.sources import Dataset, FileImages
from trainer.data.transforms.pipeline import Pipeline, Preprocessing

WANTED = Preprocessing(3, (48, 64), (0.4, 0.4, 0.4), (0.2, 0.2, 0.2))


def files(path):
    return FileImages("", [str(path)], torch.zeros(1), 3)


def through_the_cache(images, config, wanted):
    data = Dataset(images, images, ["a"], 3)
    attach_cache(data, config, wanted, ())
    return data


@pytest.mark.parametrize("reader", ["folder", "list", "custom"])
@pytest.mark.parametrize("split", ["train", "eval"])
@pytest.mark.parametrize("size", [(600, 200), (200, 600)])
def test_the_defaults_keep_a_mark_in_each_corner_on_its_own_side(tmp_path, reader, split, size):
    pixels, (across, down) = np.zeros((*size[::-1], 3), np.uint8), (side // 16 for side in size)
    pixels[:down, :across, 0] = pixels[:down, -across:, 1] = pixels[-down:, -across:, 2] = 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    listed = read_yaml(ROOT / f"configs/data/{reader}.yaml")[f"{split}_transforms"]
    steps, images = convert(tuple[transforms.Transform, ...], listed, ""), files(tmp_path / "a.png")
    config = FolderData(root="", cache=str(tmp_path / "cache"), train_transforms=steps)
    for source, fast in (
        (images, False),
        (images, True),
        (through_the_cache(images, config, WANTED).train, True),
    ):
        bright = Pipeline(steps, WANTED, fast)(source, [0] * 20, range(20))[0] > 200
        for corner in (bright[:, 0, :24, :32], bright[:, 1, :24, 32:], bright[:, 2, 24:, 32:]):
            assert corner.flatten(1).any(1).all()


@given(st.integers(8, 300), st.integers(8, 300), st.sampled_from([(48, 48), (41, 64), (64, 41)]))
def test_a_letterbox_has_the_pixels_of_timms_border_mode(width, height, size):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8))
    wanted = Preprocessing(3, size, (0.2, 0.4, 0.6), (1, 1, 1))
    theirs = timm.data.create_transform(
        (3, *size), crop_pct=1.0, crop_mode="border", mean=wanted.mean, normalize=False
    )
    ours = Pipeline([transforms.Letterbox()], wanted).transform(image)
    assert np.array_equal(ours, theirs(image).permute(1, 2, 0))


def test_a_letterbox_keeps_a_line_of_the_thinnest_grey_strip():
    wanted = Preprocessing(1, (9, 9), (0.4,), (1,))
    result = Pipeline([transforms.Letterbox()], wanted).transform(Image.new("L", (5000, 1), 255))
    assert np.asarray(result).T.tolist() == [[102] * 4 + [255] + [102] * 4] * 9


@pytest.mark.parametrize(
    ("step", "orientation", "channels"),
    [
        (transforms.RandomZoom(fraction=0.95), 6, 3),
        (transforms.RandomShrink(), 1, 1),
        (transforms.Letterbox(), 6, 3),
    ],
)
def test_a_large_photo_is_decoded_at_a_reduced_size(tmp_path, monkeypatch, step, orientation, channels):
    widths, read_image = [], sources.read_image
    monkeypatch.setattr(
        sources, "read_image", lambda *call: widths.append((image := read_image(*call)).width) or image
    )
    path = save(tmp_path / "a.jpg", (1001, 803), orientation)
    fast, exact = both_ways(path, (130, 140), [step, transforms.Flip()], channels)
    assert 3 * max(widths[:6]) < min(widths[6:])
    one_pixel_off = (exact - exact.roll(1, 3)).abs().mean()
    assert (fast - exact).abs().mean() < one_pixel_off / 2


def test_a_cached_letterbox_is_filled_with_the_mean_of_the_run_that_reads_it(tmp_path):
    images = files(save(tmp_path / "a.jpg", (200, 50)))
    config = FolderData(root="", cache=str(tmp_path / "cache"), eval_transforms=(transforms.Letterbox(),))
    for mean, level in ((0.2, 51), (0.8, 204)):
        wanted = dataclasses.replace(WANTED, mean=(mean,) * 3)
        pipeline = Pipeline(config.eval_transforms, wanted)
        cached = pipeline(through_the_cache(images, config, wanted).val, [0], [0])[0]
        assert torch.equal(cached, pipeline(images, [0], [0])[0])
        assert cached[0, :, 0, 0].tolist() == [level] * 3


def test_the_preview_of_a_letterbox_marks_nothing_as_cut_off(tmp_path):
    Image.new("RGB", (400, 100), "white").save(tmp_path / "a.png")
    config = FolderData(root="", eval_transforms=(transforms.Letterbox(),))
    whole, shown, kept = previews.evaluation_crop(files(tmp_path / "a.png"), 0, config, WANTED)
    assert (np.asarray(whole).min(), shown.size, kept) == (255, (64, 48), 1)
