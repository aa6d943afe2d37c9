import shutil

import numpy as np
import pytest
from PIL import Image

from tests.support import refusal
from trainer.config.data import FolderData, ListData
from trainer.data import datasets, lists
from trainer.data.images import read_image
from trainer.errors import UserError


def load(kind, root, **settings):
    return datasets.load(datasets.with_absolute_paths(kind(root=str(root), **settings)))


def paths(images):
    return [images.path(index) for index in range(len(images))]


def test_a_split_that_lacks_a_class_keeps_the_indices_and_clutter_is_ignored(tmp_path, colours):
    root = shutil.copytree(colours, tmp_path / "data")
    shutil.rmtree(root / "val/blue")
    (root / "train/.ipynb_checkpoints").mkdir()
    for name in ("._0.png", "Thumbs.db"):
        (root / "train/red" / name).write_text("clutter")
    (root / "train/red/0.png").rename(root / "train/red/0.PNG")
    (root / "train/red/loop").symlink_to(root / "train/red")
    data = load(FolderData, root)
    assert (data.classes, len(data.train), data.val.labels.tolist()) == (
        ["blue", "green", "red"],
        24,
        [1, 1, 2, 2],
    )


def test_without_a_val_folder_a_seeded_share_of_each_class_is_held_out(colours):
    first, again, other = (
        load(FolderData, colours / "train", val_fraction=0.25, split_seed=s) for s in (0, 0, 1)
    )
    assert first.val.labels.tolist() == [0, 0, 1, 1, 2, 2]
    assert paths(first.val) == paths(again.val) != paths(other.val)
    assert len(set(paths(first.train) + paths(first.val))) == len(first.train) + 6 == 24


@pytest.fixture
def root(tmp_path):
    for name in ("a.png", "my photo, 2.png"):
        Image.new("RGB", (4, 4)).save(tmp_path / name)
    return tmp_path


@pytest.mark.parametrize(
    ("text", "encoding", "delimiter"),
    [
        ("a.png 0\r\nmy photo, 2.png 2 \r\n\r\n", "utf-8-sig", None),
        ("a.png\t0\nmy photo, 2.png\t2", "utf-16", None),
        ("a.png,0\nmy photo, 2.png, 2\n", "utf-8", ","),
        ("a.png|0\nmy photo, 2.png|2\n", "utf-8", "|"),
    ],
)
def test_single_label_lists(root, text, encoding, delimiter):
    (root / "list.txt").write_bytes(text.encode(encoding))
    data = load(ListData, root, train_list="list.txt", val_list="list.txt", delimiter=delimiter)
    assert paths(data.train) == [str(root / "a.png"), str(root / "my photo, 2.png")]
    assert (data.train.labels.tolist(), data.classes) == ([0, 2], ["0", "1", "2"])


@pytest.mark.parametrize(("between", "delimiter"), [("\t", None), (" ", None), (",", ","), (";", ";")])
def test_multi_label_lists(root, between, delimiter):
    (root / "l.txt").write_text(f"a.png{between}0,1,0\na.png{between}1,1,0\n")
    data = load(ListData, root, train_list="l.txt", val_list="l.txt", multilabel=True, delimiter=delimiter)
    assert data.val.labels.tolist() == [[0, 1, 0], [1, 1, 0]]


def test_all_bad_lines_are_reported_together(root):
    (root / "train_list.txt").write_text("a.png 0\na.png 10\n\nb.png 1\na.png cat\na.png\n")
    with pytest.raises(UserError) as raised:
        load(ListData, root, num_classes=10)
    expected = [
        "2: label 10 is out of range for 10 classes",
        "4: there is no file 'b.png'",
        "5: label 'cat'",
        "6: expected",
    ]
    for line, text in zip(str(raised.value).splitlines(), expected, strict=True):
        assert f"train_list.txt, line {text}" in line


@pytest.mark.parametrize("text", ["1 goldfish\n0 tench, Tinca tinca\n", "tench, Tinca tinca\r\ngoldfish"])
def test_class_name_files(tmp_path, text):
    (tmp_path / "names.txt").write_text(text)
    assert lists.read_class_names(tmp_path / "names.txt") == ["tench, Tinca tinca", "goldfish"]


def test_a_class_name_file_with_a_gap_is_refused(tmp_path):
    (tmp_path / "names.txt").write_text("0 tench\n2 shark\n")
    with pytest.raises(UserError, match="line 2"):
        lists.read_class_names(tmp_path / "names.txt")


@pytest.mark.parametrize(
    ("image", "name", "colour"),
    [
        (Image.new("L", (2, 2), 100), "a.png", 100),
        (Image.new("L", (2, 2), 100).convert("P"), "a.gif", 100),
        (Image.fromarray(np.full((2, 2), 100 * 257, np.uint16)), "a.png", 100),
        (Image.new("RGBA", (2, 2), (9, 9, 9, 0)), "a.png", 255),
        (Image.new("CMYK", (2, 2), (0, 0, 0, 155)), "a.tif", 100),
    ],
)
def test_every_kind_of_image_reads_as_a_viewer_shows_it(tmp_path, image, name, colour):
    image.save(tmp_path / name)
    assert read_image(str(tmp_path / name), 3).getpixel((0, 0)) == (colour,) * 3


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (8, 4)).save(tmp_path / "a.jpg", exif=exif)
    assert read_image(str(tmp_path / "a.jpg"), 3).size == (4, 8)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_unreadable_image_is_named_and_never_replaced(tmp_path, colours, workers):
    broken = shutil.copytree(colours, tmp_path / "data") / "val/red/1.png"
    broken.write_bytes(broken.read_bytes()[:200])
    overrides = [
        "data=folder",
        f"data.root={tmp_path / 'data'}",
        "data.image_size=8",
        f"data.workers={workers}",
    ]
    assert refusal("train", tmp_path / "run", *overrides).startswith(
        f"Error: {broken}: cannot read this image"
    )
