"""Folders as people publish them: each gives the right classes, or a refusal whose keys work when pasted."""

import collections
import sys
from pathlib import Path

import numpy as np
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from PIL import Image

from tests.support import as_the_shell_reads
from trainer.commands import cli
from trainer.config.data import DataConfig
from trainer.config.schema import convert
from trainer.runs import run_data
from trainer.runtime.errors import UserError

RANDOM = np.random.default_rng(0)


def photo(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(RANDOM.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(path)


def mask(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(255 * (RANDOM.random((8, 8)) < 0.2).astype(np.uint8)).save(path)


def lay_out(root, folders, name="{}.jpg", make=photo, count=3):
    for folder in folders.split():
        for number in range(count):
            make(root / folder / name.format(number))


def configured(root, keys=""):
    """`keys` are read as a shell and then the command line read them."""
    values = {"name": "folder", "root": str(root)}
    arguments = cli.all_for_hydra("train", as_the_shell_reads(keys))
    for override in OverridesParser.create().parse_overrides(arguments):
        *sections, key = override.key_or_group.split(".")[1:] or ["name"]
        (values.setdefault(sections[0], {}) if sections else values)[key] = override.value()
    return convert(DataConfig, values, "data").with_absolute_paths().settled(None)


def counts(root, keys=""):
    """The images of each class, for training and validation together."""
    data = configured(root, keys).build()
    return collections.Counter(data.classes[each] for part in (data.train, data.val) for each in part.labels)


def refused(root, keys=""):
    with pytest.raises(UserError) as raised:
        run_data.for_training(configured(root, keys), None)
    return str(raised.value)


def advised(message):
    return message.rpartition("add: ")[2]


def as_meant(message):
    return message.partition("say so with ")[2].partition("\n")[0].partition(". ")[0].rstrip(".")


@pytest.mark.parametrize(
    "folders",
    [
        "cat/2023-01-05 cat/2023-02-11 dog/2023-03-01 dog/2023-04-09",
        "cat/cam1 cat/cam2 dog/cam1 dog/cam2",
        "cat/iphone cat/canon dog/nikon dog/webcam",
        "cat/march cat/april dog/Monday dog/Friday",
        "cat/batch_a cat/batch_b dog/batch_c dog/batch_d",
        "cat cat/kittens dog/poodle dog/beagle",
        "cat/cat cat/more dog/dog dog/more",
        "train/cat/p17 val/cat/p18 train/dog/p19 val/dog/p20 pictures/logos",
    ],
)
def test_sub_folders_of_a_class_belong_to_it(tmp_path, caplog, folders):
    lay_out(tmp_path, folders)
    assert counts(tmp_path) == {"cat": 6, "dog": 6}
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize(
    ("folders", "val"),
    [
        ("cat dog test/cat test/dog", None),
        ("cat dog val/cat val/dog test/cat test/dog", 6),
        ("cat/train cat/val cat/test dog/train dog/val dog/test", 6),
        ("seg_train/cat seg_train/dog seg_test/cat seg_test/dog seg_pred", None),
    ],
)
def test_splits_are_found_wherever_they_lie(tmp_path, folders, val):
    lay_out(tmp_path, folders)
    config = configured(tmp_path)
    data = config.build()
    assert (data.classes, len(data.train) + len(data.val)) == (["cat", "dog"], 6 + (val or 0))
    assert not any("test" in name for part in (data.train, data.val) for name in part.names)
    assert config.build_split(data.classes, "test").labels.tolist() == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("folders", "right", "meant"),
    [
        ("fruit/apple/gala fruit/lime veg/leek veg/onion", "gala leek lime onion", "fruit veg"),
        ("site_a/cat site_a/dog site_b/cat site_b/dog", "cat dog", "site_a site_b"),
        ("ann/cat ann/dog bob/cat bob/dog", "cat dog", "ann bob"),
        ("lot1/0 lot1/1 lot2/0 lot2/1", "0 1", "lot1 lot2"),
        ("cat dog backup/cat backup/dog", "cat dog", "backup cat dog"),
        ("set/train/cat set/train/dog set/val/cat docs", "cat dog", "docs set"),
        pytest.param(
            "Crack crack dent",
            "Crack dent",
            "Crack crack dent",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="the file system ignores case"),
        ),
        ("cat dog unlabeled", "cat dog", "cat dog unlabeled"),
        ("cat cat/test dog dog/test", "cat dog", "cat dog"),
        ("photos/cat photos/dog", "cat dog", None),
        ("bus car train", "bus car train", None),
        ("train/cat train/dog val/cat val/fox", "cat dog", None),
    ],
)
def test_a_doubtful_layout_is_settled_either_way(tmp_path, folders, right, meant):
    lay_out(tmp_path, folders)
    message = refused(tmp_path)
    assert sorted(counts(tmp_path, advised(message))) == right.split()
    if meant:
        for keys in (as_meant(message), "data.reader_version=1"):
            assert sorted(counts(tmp_path, keys)) == meant.split()


def test_leaves_of_one_name_are_joined_only_where_that_is_clear(tmp_path):
    lay_out(tmp_path / "years", "2023/cat 2023/dog 2024/cat 2024/fox")
    assert counts(tmp_path / "years", "data.class_depth=leaf") == {"cat": 6, "dog": 3, "fox": 3}
    lay_out(tmp_path / "shop", "fruit/orange fruit/lime juice/orange juice/grape")
    message = refused(tmp_path / "shop", "data.class_depth=leaf")
    assert counts(tmp_path / "shop", advised(message))["juice/orange"] == 3
    assert counts(tmp_path / "shop", as_meant(message))["orange"] == 6


@pytest.mark.parametrize(
    "name", ["{}_{{}}.jpg", "{}.{{}}.png", "{} ({{}}).jpg", "{}-f{{}}a.jpg", "{{}}_{}.jpg"]
)
@pytest.mark.parametrize("folders", [".", "train val"])
def test_the_class_may_be_in_the_files_name(tmp_path, name, folders):
    for kind in ("dent", "scratch"):
        lay_out(tmp_path, folders, name.format(kind))
    each = 3 * len(folders.split())
    assert counts(tmp_path, advised(refused(tmp_path))) == {"dent": each, "scratch": each}


def test_a_pattern_is_taken_as_typed_and_misses_no_image(tmp_path):
    lay_out(tmp_path, ".", "dent_{}.jpg"), lay_out(tmp_path, ".", "chip_{}.jpg")
    photo(tmp_path / "IMG7.jpg")
    pattern = r'"data.class_pattern=^([a-z]{3,4})_\d+\.jpg"'
    message = refused(tmp_path, pattern)
    assert "IMG7.jpg, do not match data.class_pattern" in message
    assert counts(tmp_path, f"{pattern} {advised(message)}") == {"chip": 3, "dent": 3}


@pytest.mark.parametrize(
    ("folders", "name"),
    [
        ("ok bad", "{}.png"),
        ("ok bad", "{}_mask.png"),
        ("ok/masks bad/masks", "{}.png"),
        ("GT", "{}.bmp"),
        ("ok bad", "{}_m.png"),
    ],
)
def test_masks_are_not_trained_on(tmp_path, folders, name):
    lay_out(tmp_path, "ok bad"), lay_out(tmp_path, folders, name, mask)
    photo(tmp_path / "overview.jpg")
    message = refused(tmp_path)
    assert counts(tmp_path, advised(message)) == {"bad": 3, "ok": 3}
    assert counts(tmp_path, as_meant(message)).total() == 6 + 3 * len(folders.split())


def test_a_mask_may_hold_numbers_of_regions(tmp_path):
    def regions(path):
        Image.fromarray(RANDOM.integers(1, 4, size=(8, 8), dtype=np.uint8)).save(path)

    lay_out(tmp_path, "ok bad"), lay_out(tmp_path, "ok bad", "{}.png", regions)
    assert counts(tmp_path, advised(refused(tmp_path))) == {"bad": 3, "ok": 3}


def test_photos_that_share_a_masks_extension_are_kept(tmp_path):
    lay_out(tmp_path, "ok bad"), lay_out(tmp_path, "ok bad", "{}.png", mask)
    lay_out(tmp_path, "ok", "other{}.png")
    assert counts(tmp_path, advised(refused(tmp_path))) == {"bad": 3, "ok": 6}


def test_photos_and_drawings_are_no_masks_whatever_their_names(tmp_path):
    lay_out(tmp_path / "a", "mask no_mask"), lay_out(tmp_path / "a", "mask no_mask", "{}.png")
    assert counts(tmp_path / "a") == {"mask": 6, "no_mask": 6}
    (
        lay_out(tmp_path / "b", "label seal", "{}.png", mask),
        lay_out(tmp_path / "b", "label seal", "{}.bmp", mask),
    )
    assert counts(tmp_path / "b") == {"label": 6, "seal": 6}


@pytest.mark.parametrize(
    ("glob", "left"),
    [
        ("*.png", 6),
        ("[*.png,old]", 6),
        ("[old]", 6),
        ("[./old]", 9),
        ("[**/old/**]", 6),
        ("[cat/*/0.png,猫 1.png]", 8),
        ("[*.png,!1.png]", 7),
    ],
)
def test_globs(tmp_path, glob, left):
    lay_out(tmp_path, "cat dog"), lay_out(tmp_path, "cat/old", "{}.png")
    assert counts(tmp_path, f'"data.exclude={glob}"').total() == left


@pytest.mark.parametrize(
    ("folders", "name", "keys"),
    [(".", "x{}.jpg", ""), ("cat/a", "raw{}.dng", ""), ("cat", "x{}.jpg", '"data.class_pattern=/([ab])/"')],
)
def test_no_image_is_dropped_unless_the_user_says_so(tmp_path, folders, name, keys):
    lay_out(tmp_path, "cat/a dog/b", "{}.png"), lay_out(tmp_path, "cat/a", "{}.dng", Path.touch)
    lay_out(tmp_path, folders, name, Path.touch, count=8)
    message = refused(tmp_path, keys)
    assert "8 image(s)" in message
    assert counts(tmp_path, f"{keys} {advised(message)}").total() == 6


def test_a_download_without_an_images_extension_is_read_or_named(tmp_path):
    def download(path):
        photo(tmp_path / "photo.jpg")
        (tmp_path / "photo.jpg").rename(path)

    lay_out(tmp_path, "cat dog"), lay_out(tmp_path, "cat", "x{}", download)
    lay_out(tmp_path, "cat", "{}.jpg.bak", download), (tmp_path / "cat/README").write_text("Cats")
    assert counts(tmp_path) == {"cat": 6, "dog": 3}
    lay_out(tmp_path, "dog", "y{}.jpg_large", download)
    assert "dog/y0.jpg_large" in refused(tmp_path)
    assert counts(tmp_path, "data.reader_version=1") == {"cat": 3, "dog": 3}


def test_a_rare_class_is_not_lost_to_its_format(tmp_path):
    lay_out(tmp_path, "pets/cat pets/dog"), (tmp_path / "pets/lynx").mkdir()
    (tmp_path / "pets/cat/raw.dng").touch()
    keys = "data.class_depth=leaf data.max_unreadable=0.5"
    assert counts(tmp_path, keys) == {"cat": 3, "dog": 3}
    (tmp_path / "pets/lynx/raw.dng").touch()
    assert "pets/lynx/raw.dng" in refused(tmp_path, keys)
    assert counts(tmp_path, f"{keys} data.label_map={{lynx:null}}") == {"cat": 3, "dog": 3}


def test_a_class_needs_one_readable_image(tmp_path):
    lay_out(tmp_path, "train/cat train/dog train/lynx val/cat")
    for number in range(3):
        (tmp_path / f"train/lynx/{number}.jpg").write_text(f"<html>Error {number}</html>")
    message = refused(tmp_path)
    assert "of the class 'lynx' can be read" in message
    assert run_data.for_training(configured(tmp_path, advised(message)), None).data.classes == ["cat", "dog"]
    photo(tmp_path / "train/lynx/2.jpg")
    assert run_data.for_training(configured(tmp_path), None).data.classes == ["cat", "dog", "lynx"]
