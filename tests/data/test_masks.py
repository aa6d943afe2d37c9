import pytest
import torch
from torchvision.transforms import v2

from trainer.config import transforms
from trainer.config.data import Digits
from trainer.data.transforms.device_stage import Augment
from trainer.runtime import device as hardware
from trainer.runtime.errors import UserError


def masked(*steps, count=32, size=(12, 12), seed=0):
    return Augment(Digits(train_transforms=steps), 2)(torch.ones(count, 3, *size), torch.zeros(count), seed)[
        0
    ]


SOMETIMES = [
    transforms.RandomErasing(p=0.5, fill="colour"),
    transforms.Cutout(p=0.5, pixels=4, fill="noise"),
    transforms.GridMask(p=0.5, period=(3, 6)),
    transforms.HideAndSeek(p=0.5, cells=(2, 5)),
]


@pytest.mark.parametrize("step", SOMETIMES, ids=lambda step: step.name)
def test_a_mask_follows_its_seed_and_its_probability(step):
    first, again, other = (masked(step, count=200, size=(9, 14), seed=seed) for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    # Four standard deviations of 200 fair coins.
    assert abs(int((first != 1).flatten(1).any(1).sum()) - 100) < 29


def test_a_cutout_is_a_square_that_only_an_edge_cuts_short():
    holes = masked(transforms.Cutout(pixels=4), count=200)[:, 0] == 0
    heights, widths = holes.any(2).sum(1), holes.any(1).sum(1)
    assert torch.equal(holes.sum((1, 2)), heights * widths)
    assert set(heights.tolist()) == set(widths.tolist()) == {2, 3, 4}
    assert (masked(transforms.Cutout(pixels=4, holes=3))[:, 0] == 0).sum((1, 2)).max() > 32


@pytest.mark.parametrize("kind", [transforms.RandomErasing, transforms.Cutout])
def test_a_colour_fill_has_one_value_for_each_channel(kind):
    (image,) = masked(kind(p=1.0, fill="colour"), count=1, size=(32, 32))
    assert [len(channel.unique()) for channel in image] == [2, 2, 2]
    assert len(image.unique()) == 4


@pytest.mark.parametrize(("keep_bands", "kept"), [(True, 0.75), (False, 0.25)])
def test_a_grid_keeps_its_bands_or_the_squares_between_them(keep_bands, kept):
    images = masked(transforms.GridMask(period=(4, 4), keep_bands=keep_bands))
    assert images.mean((1, 2, 3)).tolist() == [kept] * 32
    assert torch.equal(images, images.roll((4, 4), (2, 3)))


def test_hide_and_seek_hides_whole_cells():
    images = masked(transforms.HideAndSeek(p=1.0, cells=(4,), hidden=0.25), count=200)
    cells = torch.nn.functional.avg_pool2d(images, 4)
    assert cells.unique().tolist() == [0, 1]
    assert float(cells.mean()) == pytest.approx(0.75, abs=4 * (0.75 * 0.25 / 1800) ** 0.5)


def test_masks_combine_but_come_last():
    grid, cutout = transforms.GridMask(period=(4, 4)), transforms.Cutout(pixels=4)
    assert masked(grid, cutout).mean() < 0.75
    with pytest.raises(UserError, match="cutout acts on the normalised image"):
        Digits(train_transforms=(cutout, transforms.Flip()))


@pytest.mark.parametrize("step", SOMETIMES, ids=lambda step: step.name)
def test_a_batch_of_any_length_and_layout_takes_one_upload(monkeypatch, step):
    uploads = []
    monkeypatch.setattr(hardware, "upload", lambda tensor, device: uploads.append(tensor) or tensor)
    images = torch.ones(200, 3, 9, 14).contiguous(memory_format=torch.channels_last)
    Augment(Digits(train_transforms=(step,)), 2)(images, torch.zeros(200), 0)
    assert len(uploads) == 1
    assert torch.equal(images, masked(step, count=200, size=(9, 14)))


def test_erased_patches_are_distributed_as_torchvisions():
    step, count = transforms.RandomErasing(p=1.0, fill="mean"), 2000
    eraser = v2.RandomErasing(1.0, step.scale, step.ratio)
    theirs = torch.stack([eraser(torch.ones(1, 12, 30)) for _ in range(count)])[:, 0] == 0
    ours = masked(step, count=count, size=(12, 30))[:, 0] == 0
    assert torch.equal(ours.sum((1, 2)), ours.any(2).sum(1) * ours.any(1).sum(1))
    for dim in (1, 2):  # How often each column, and each row, is touched, within four standard deviations.
        assert (ours.any(dim).float().mean(0) - theirs.any(dim).float().mean(0)).abs().max() < 4 * (
            0.5 / count
        ) ** 0.5
