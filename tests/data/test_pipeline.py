import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.support import assert_identical
from trainer.config import transforms
from trainer.config.data import Digits, Mix
from trainer.config.schema import convert
from trainer.data.loading.batches import load_batches
from trainer.data.loading.order import TrainingOrder
from trainer.data.sources import ArrayImages
from trainer.data.transforms.device_stage import Augment
from trainer.data.transforms.pipeline import Pipeline, Preprocessing


def images(channels=3, count=16):
    return ArrayImages(torch.randint(256, (count, channels, 12, 12), dtype=torch.uint8), torch.arange(count))


def pipeline(steps, channels=3, size=(12, 12)):
    listed = convert(tuple[transforms.Transform, ...], steps, "")
    return Pipeline(listed, Preprocessing(channels, size, (0.5,) * channels, (0.5,) * channels))


def through(steps, source, seed=0, size=(12, 12)):
    count = len(source)
    return pipeline(steps, source.pixels.shape[1], size)(source, range(count), range(seed, seed + count))[0]


RANDOM = (
    "random_resized_crop random_shift flip color_jitter auto_augment rand_augment trivial_augment "
    "random_crop random_zoom random_shrink random_rotation aug_mix"
).split()


@pytest.mark.parametrize("name", RANDOM)
@pytest.mark.parametrize("channels", [1, 3])
def test_each_random_step_follows_its_seed(name, channels):
    source = images(channels)
    first, again, other = (through([name], source, seed, (8, 10)) for seed in (0, 0, 99))
    assert (first.shape, first.dtype) == ((16, channels, 8, 10), torch.uint8)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.parametrize(
    "name", ["resize", "letterbox", "center_crop", "random_zoom", "random_shrink", "random_resized_crop"]
)
def test_the_interpolation_is_the_chosen_one(name):
    source, modes = images(), ("nearest", "bilinear", "bicubic", "lanczos")
    results = [through([{"name": name, "interpolation": mode}], source, size=(20, 20)) for mode in modes]
    assert not any(torch.equal(a, b) for a, b in itertools.combinations(results, 2))


@pytest.mark.parametrize("name", ["random_resized_crop", "rand_augment"])
def test_a_random_interpolation_is_bilinear_for_some_images_and_bicubic_for_others(name, monkeypatch):
    source, step = images(count=1), {"name": name, "interpolation": "random"}
    used, method = set(), "resize" if name == "random_resized_crop" else "transform"
    original = getattr(Image.Image, method)

    def recording(image, *args, **kwargs):
        used.update(each for each in (*args, *kwargs.values()) if isinstance(each, int))
        return original(image, *args, **kwargs)

    monkeypatch.setattr(Image.Image, method, recording)
    pipeline([step])(source, [0] * 60, range(60))
    assert used - {Image.Transform.AFFINE} == {Image.Resampling.BILINEAR, Image.Resampling.BICUBIC}


def test_a_random_crop_reaches_every_window_of_the_resized_image():
    source = images(count=1)
    crops = pipeline([{"name": "random_crop", "fraction": 10 / 12}], size=(10, 10))(
        source, [0] * 99, range(99)
    )
    windows = [source.pixels[0, :, y : y + 10, x : x + 10] for y in range(3) for x in range(3)]
    assert_identical(crops[0].unique(dim=0), torch.stack(windows).unique(dim=0))


def test_random_grayscale_keeps_three_equal_channels():
    grey = through([{"name": "random_grayscale", "p": 1.0}], images())
    assert_identical(grey, grey[:, :1].expand(-1, 3, -1, -1))


def test_batched_shifts_and_flips_reach_every_outcome():
    source, steps = images(count=1), [{"name": "random_shift", "pixels": 1}, "flip"]
    assert pipeline(steps).works_on_batches(source)
    seeds = torch.randint(2**62, (400,)).tolist()
    padded = F.pad(source.pixels[0], [1] * 4)
    shifts = [padded[:, top : top + 12, left : left + 12] for top in range(3) for left in range(3)]
    expected = torch.stack(shifts + [shift.flip(2) for shift in shifts])
    assert_identical(pipeline(steps)(source, [0] * 400, seeds)[0].unique(dim=0), expected.unique(dim=0))


@pytest.mark.parametrize("mix", [Mix(mixup_alpha=1.0), Mix(cutmix_alpha=1.0), Mix(1.0, 1.0)])
@pytest.mark.parametrize("multilabel", [False, True])
def test_mixed_labels_say_how_much_of_each_image_is_left(mix, multilabel):
    augment, mixed_any = Augment(Digits(mix=mix), 2), False
    for seed in range(10):
        batch = torch.arange(2.0).reshape(2, 1, 1, 1).repeat(1, 1, 8, 8)
        batch, labels = augment(batch, torch.eye(2) if multilabel else torch.arange(2), seed)
        torch.testing.assert_close(labels[:, 1], batch.mean((1, 2, 3)))
        mixed_any |= bool(0 < labels[0, 1] < 1)
    assert mixed_any


def test_erasing_blanks_a_patch_of_the_chosen_size():
    erasing = transforms.RandomErasing(p=1.0, scale=(0.25, 0.25), ratio=(1.0, 1.0), fill="mean")
    batch, _ = Augment(Digits(train_transforms=(erasing,)), 2)(torch.ones(4, 3, 8, 8), torch.zeros(4), 0)
    assert batch.mean((1, 2, 3)).tolist() == [0.75] * 4


@given(st.integers(1, 50), st.integers(1, 12), st.integers(1, 4), st.integers(0, 30))
def test_an_epoch_holds_each_image_once_and_can_be_entered_at_any_step(count, batch_size, accumulate, start):
    order = TrainingOrder(count, batch_size, accumulate, False, seed=1)
    epoch = list(order.requests(0, order.steps_per_epoch))
    assert sorted(index for request in epoch for index in request.indices) == list(range(count))
    assert sum(request.weight for request in epoch) == pytest.approx(order.steps_per_epoch)
    assert min(count, batch_size) == 1 or all(len(request.indices) > 1 for request in epoch)
    later = list(order.requests(start, 31))
    assert later == list(order.requests(0, 31))[-len(later) :]


def test_workers_change_nothing():
    source, order = images(), TrainingOrder(16, 4, 1, False, seed=0)
    steps = pipeline(["random_resized_crop", "rand_augment"])
    alone, helped = (
        [
            batch.pixels
            for batch in load_batches(source, steps, order.requests(0, 6), workers, torch.device("cpu"))
        ]
        for workers in (0, 2)
    )
    assert_identical(helped, alone)
