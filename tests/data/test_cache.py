import errno
import os
import shutil
import sys
import types
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import v2

from benchmarks import jpegs
from tests.support import ampclas, assert_identical, posix_only
from trainer.config import transforms
from trainer.config.data import Digits, FolderData
from trainer.data.loading import cache, reductions
from trainer.data.transforms.pipeline import Pipeline, Preprocessing
from trainer.engine import log_window, training
from trainer.runtime.errors import UserError, log_once

CROP = transforms.RandomResizedCrop(scale=(0.3, 1.0))


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return jpegs.write_classes(tmp_path_factory.mktemp("photos"), 20, (640, 480), distinct=10)


@pytest.fixture
def photos(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "photos")


def splits(root, folder=False, size=32, channels=3, steps=(CROP,)):
    """A function for each split, which gives its first images as the model would get them."""
    evaluation = (transforms.CenterCrop(),)
    config = FolderData(
        root=str(root),
        cache=folder and str(folder),
        channels=channels,
        train_transforms=steps,
        eval_transforms=evaluation,
    )
    data, wanted = config.build(), Preprocessing(channels, (size, size), (0.5,), (0.5,))
    reductions.attach_cache(data, config, wanted, ())
    pairs = ((Pipeline(steps, wanted, True), data.train), (Pipeline(evaluation, wanted), data.val))
    return data, *(lambda pair=pair: pair[0](pair[1], range(10), range(10))[0].float() for pair in pairs)


def entries(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("size", "channels", "steps"),
    [
        *((size, channels, (CROP,)) for size in (32, 140) for channels in (1, 3)),
        (32, 3, (transforms.Flip(), transforms.CenterCrop())),
        (140, 1, (transforms.Flip(), transforms.CenterCrop())),
        (32, 1, ()),
        (140, 3, ()),
    ],
)
def test_training_gets_nearly_the_same_pixels_and_evaluation_the_very_same(
    photos, tmp_path, size, channels, steps
):
    _, plain, plain_val = splits(photos, False, size, channels, steps)
    _, cached, cached_val = splits(photos, tmp_path / "cache", size, channels, steps)
    assert_identical([cached_val(), cached_val()], [plain_val()] * 2)
    assert_identical(cached(), cached())
    # Another crop of these noisy pictures is off by their whole spread.
    assert 0 < (cached() - plain()).abs().mean() < 0.25 * plain().std()
    assert all(path.stat().st_size < 640 * 480 * channels / 2 for path in entries(tmp_path / "cache"))


@given(
    st.integers(40, 3000), st.integers(40, 3000), st.floats(0.05, 1), st.integers(16, 64), st.integers(16, 64)
)
def test_no_crop_is_enlarged_for_the_caches_sake(width, height, scale, wanted_height, wanted_width):
    config = FolderData(root="", train_transforms=(transforms.RandomResizedCrop(scale=(scale, 1.0)),))
    kept = reductions.for_training(config, 3, ((wanted_height, 16), (16, wanted_width))).size(width, height)
    for _ in range(10 if kept != (width, height) else 0):
        crop = v2.RandomResizedCrop(1, (scale, 1.0)).make_params([torch.empty(0, *kept[::-1])])
        assert crop["height"] >= wanted_height
        assert crop["width"] >= wanted_width


def test_a_shift_in_the_files_own_pixels_keeps_the_file_whole(photos, tmp_path):
    assert_identical(
        *(splits(photos, each, steps=(transforms.RandomShift(50),))[1]() for each in (False, tmp_path / "c"))
    )


def test_a_turned_photo_is_kept_upright(photos, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(photos / "train/0/0.jpg").save(photos / "train/0/0.jpg", exif=exif)
    width, height = splits(photos, tmp_path / "cache")[0].train.image(0).size
    assert width / height == pytest.approx(480 / 640, abs=0.02)


def test_what_is_kept_is_not_decoded_again_until_its_file_changes(photos, tmp_path, monkeypatch):
    data, train, _ = splits(photos, tmp_path / "cache")
    cache.fill([data.train, data.val])
    before, decoded, read = train(), [], reductions.read_image
    monkeypatch.setattr(
        reductions, "read_image", lambda path, *rest: decoded.append(path) or read(path, *rest)
    )
    assert_identical(splits(photos, tmp_path / "cache")[1](), before)
    assert decoded == []

    # The same length and the same time of modification, as a tool that copies attributes may leave.
    path = Path(data.train.path(0))
    status = path.stat()
    Image.new("RGB", (640, 480), "white").save(path)
    os.truncate(path, status.st_size)
    if sys.platform != "win32":  # Python gets no time of change there, so only that of modification tells.
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert train()[0].min() == 255
    assert decoded == [str(path)]
    path.unlink()
    with pytest.raises(UserError, match="cannot read this image"):
        data.train.image(0)


@pytest.mark.parametrize(
    "damage", [lambda old: b"", lambda old: old[:-9], lambda old: old[:-9] + bytes(9), os.urandom]
)
def test_a_damaged_entry_is_made_again(photos, tmp_path, damage):
    _, train, _ = splits(photos, tmp_path / "cache")
    before, sound = train(), {path: path.read_bytes() for path in entries(tmp_path / "cache")}
    for path, content in sound.items():
        path.write_bytes(damage(len(content) if damage is os.urandom else content))
    assert_identical(train(), before)
    assert {path: path.read_bytes() for path in entries(tmp_path / "cache")} == sound


def job(photos, folder):
    return [
        "data=folder",
        f"data.root={photos}",
        "data.image_size=32",
        "model.width=2",
        "train.epochs=2",
        "train.batch_size=8",
        f"data.cache={folder}",
        "data.leaks=keep",  # Both splits are copies of ten photos.
    ]


def test_a_run_says_the_size_first_and_eval_repeats_its_score(photos, tmp_path):
    (photos / "train/0/broken.jpg").write_bytes(b"")
    keys = [*job(photos, tmp_path / "cache"), "data.max_unreadable=0.1"]
    first = ampclas("train", tmp_path / "first", *keys, "data.workers=1")
    size = sum(path.stat().st_size for path in entries(tmp_path / "cache")) / 1e6
    assert f"about {size:.1f} MB in {tmp_path / 'cache'}, of which {size:.1f} MB is still" in first.log
    second = ampclas("train", tmp_path / "second", *keys)
    assert "of which 0.0 MB is still" in second.log
    assert_identical(first.tensors(), second.tensors())
    assert first.summary["skipped_images"] == 1
    assert ampclas("eval", tmp_path / "eval", f"checkpoint={first}").summary["val"] == first.summary["val"]


@pytest.mark.parametrize("how", ["known", "sudden"])
def test_a_full_disk_changes_no_pixel(photos, tmp_path, monkeypatch, caplog, how):
    _, *roomy = splits(photos, tmp_path / "whole")
    expected, write = [split() for split in roomy], Path.write_bytes

    def write_half(path, content):
        write(path, content[: len(content) // 2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if how == "known":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(total=10**9, free=10**8))
    else:
        monkeypatch.setattr(Path, "write_bytes", write_half)
    log_once.cache_clear()
    data, train, val = splits(photos, tmp_path / "cache")
    cache.fill([data.train, data.val])
    assert "data.cache: Cannot write" in caplog.text
    assert ("has room for only 0.0 MB" in caplog.text) == (how == "known")
    assert_identical([train(), val()], expected)
    assert entries(tmp_path / "cache") == []


def test_ranks_share_the_work_and_a_killed_writers_file_is_cleared(photos, tmp_path, monkeypatch):
    data, counts = splits(photos, tmp_path / "cache")[0], []
    (leftover := data.train.folder / "00/.partial-old").parent.mkdir(parents=True)
    leftover.touch()
    os.utime(leftover, (0, 0))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("LOCAL_RANK", rank)
        cache.fill([data.train, data.val])
        counts.append(len(entries(tmp_path / "cache")))
    assert counts == [15, 30]


def test_a_place_that_cannot_serve_is_refused(photos, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="cannot make the folder"):
        splits(photos, tmp_path / "file/cache")
    with pytest.raises(UserError, match="taken for a class"):
        splits(photos, photos / "train/cache")
    assert "cache" in dict(Digits(cache=True).idle_keys())


def test_a_run_that_waits_for_its_files_is_told_of_the_cache_once(photos, tmp_path, monkeypatch):
    late, read = [0.0], training.without_unreadable
    clock = types.SimpleNamespace(perf_counter=lambda: late.__setitem__(0, late[0] + 1e-3) or late[0])
    monkeypatch.setattr(log_window, "time", clock)
    for seconds, folder, count in ((0, "false", 0), (1, "false", 1), (1, tmp_path / "cache", 0)):
        slowed = lambda batch, seconds=seconds: late.__setitem__(0, late[0] + seconds) or read(batch)  # noqa: E731
        monkeypatch.setattr(training, "without_unreadable", slowed)
        run = ampclas("train", tmp_path / f"run{seconds}{count}", *job(photos, folder))
        assert run.log.count("data.cache=true decodes") == count


@posix_only("Windows has no permission bits, and no XDG_CACHE_HOME")
def test_true_means_the_users_cache_folder_which_others_cannot_read(photos, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    config = FolderData(root=str(photos), cache=True)
    data = config.build()
    reductions.attach_cache(data, config, Preprocessing(3, (8, 8), (0.5,), (0.5,)), ())
    assert data.val.cached_copy(0).pixels.shape == (8, 8, 3)
    assert (
        len(entries(tmp_path / "ampclas/images")),
        (tmp_path / "ampclas/images").stat().st_mode & 0o77,
    ) == (1, 0)
