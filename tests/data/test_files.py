import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support import Output, ampclas, posix_only, refusal
from trainer.config.data import FolderData, ListData
from trainer.data.images import read_image
from trainer.data.loading.batches import Batch, load_batches, without_unreadable
from trainer.data.loading.order import Request, in_order
from trainer.data.sources import FileImages
from trainer.data.transforms.pipeline import Pipeline, Preprocessing
from trainer.evaluation.results import Evaluated
from trainer.evaluation.tally import Scores
from trainer.runtime.errors import UserError


def load(kind, root, **settings):
    return kind(root=str(root), **settings).with_absolute_paths().build()


def paths(images):
    return [str(Path(images.path(index))) for index in range(len(images))]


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
    (root / "l.txt").write_text(f"a.png{between}0,1,0\nb.png{between}1,1,0\n")
    shutil.copy(root / "a.png", root / "b.png")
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


@pytest.mark.parametrize(
    ("image", "name", "colour"),
    [
        (Image.new("L", (2, 2), 100), "a.png", 100),
        (Image.new("L", (2, 2), 100).convert("P"), "a.gif", 100),
        (Image.fromarray(np.full((2, 2), 100 * 257, np.uint16)), "a.png", 100),
        (Image.new("RGBA", (2, 2), (9, 9, 9, 0)), "a.png", 255),
        (Image.fromarray(np.full((2, 2), 100 / 255, np.float32)), "a.tif", 100),
        (Image.new("LA", (2, 2), (100, 255)), "a.png", 100),
        (Image.new("RGB", (2, 2), (100,) * 3), "a.webp", 100),
        (Image.new("RGB", (2, 2), (100,) * 3), "a.avif", 100),
        (Image.new("CMYK", (2, 2), (0, 0, 0, 155)), "a.tif", 100),
    ],
)
def test_every_kind_of_image_reads_as_a_viewer_shows_it(tmp_path, image, name, colour):
    image.save(tmp_path / name, lossless=True)
    misnamed = (tmp_path / name).rename(tmp_path / "a.jpg")
    assert read_image(str(misnamed), 3).getpixel((0, 0)) == (colour,) * 3


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (8, 4)).save(tmp_path / "a.jpg", exif=exif)
    assert read_image(str(tmp_path / "a.jpg"), 3).size == (4, 8)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_truncated_jpeg_is_an_error_or_is_marked_in_its_batch(tmp_path, workers):
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8))
    noise.save(tmp_path / "a.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:1500])
    images = FileImages(str(tmp_path), ["a.jpg", "cut.jpg"], torch.arange(2), 3)
    pipeline, cpu = Pipeline([], Preprocessing(3, (8, 8), (0.5,), (0.5,))), torch.device("cpu")
    with pytest.raises(UserError, match=r"cut\.jpg: cannot read this image"):
        list(load_batches(images, pipeline, in_order(2, 2), workers, cpu))
    (batch,) = load_batches(images, pipeline, in_order(2, 2), workers, cpu, strict=False)
    assert list(batch.unreadable) == [1]


def test_an_unreadable_image_is_named_and_never_replaced(tmp_path, colours, on_colours):
    broken = shutil.copytree(colours, tmp_path / "data") / "val/red/1.png"
    broken.write_bytes(broken.read_bytes()[:200])
    overrides = [*on_colours, f"data.root={tmp_path / 'data'}", "train.batch_size=24"]
    assert refusal("train", tmp_path / "run", *overrides).startswith(
        f"Error: {broken}: cannot read this image"
    )
    # The epoch is not lost, and is scored once the image is mended.
    shutil.copy(colours / "val/red/1.png", broken)
    resumed = ampclas("train", tmp_path / "run", *overrides, "train.epochs=1", "resume=auto")
    assert "Resuming after step 1 of 1" in resumed.log
    assert resumed.summary["val"]["samples"] == 6


def test_unreadable_training_images_are_skipped_and_counted_up_to_a_share(tmp_path, colours, on_colours):
    root = shutil.copytree(colours, tmp_path / "data")
    for name in ("train/red/1.png", "train/blue/2.png"):
        (root / name).write_text("not an image")
    overrides = [*on_colours, f"data.root={root}", "data.workers=1", "train.epochs=2", "resume=auto"]
    message = refusal("train", tmp_path / "run", *overrides, "data.max_unreadable=0.05")
    names = (str(Path("red/1.png")), str(Path("blue/2.png")))
    assert all(text in message for text in (*names, "2 of 24", "data.max_unreadable"))
    assert f"Step {Output(tmp_path / 'run').summary['steps']} is saved" in message
    shutil.copy(colours / "train/red/1.png", root / "train/red/1.png")
    run = ampclas("train", tmp_path / "run", *overrides, "data.max_unreadable=0.05")
    assert (run.summary["status"], run.summary["skipped_images"]) == ("completed", 1)


def test_a_skipped_image_leaves_its_batch_and_nothing_takes_its_place():
    batch = Batch(torch.arange(3), torch.arange(3), Request([7, 8, 9], [0] * 3), {8: "bad"})
    assert without_unreadable(batch).pixels.tolist() == without_unreadable(batch).labels.tolist() == [0, 2]
    assert without_unreadable(batch._replace(unreadable=dict.fromkeys([7, 8, 9], "bad"))).request.weight == 0


@pytest.mark.parametrize("batch_size", [23, 100])
def test_a_last_batch_of_one_a_set_smaller_than_a_batch_and_top5_of_three_classes(
    tmp_path, on_colours, batch_size
):
    sizes = ["data.image_size=2", f"train.batch_size={batch_size}", "eval.batch_size=5", "train.epochs=1"]
    summary = ampclas("train", tmp_path, *on_colours, *sizes, "eval.metrics=[top5]").summary
    assert (summary["steps"], summary["val"]["top5"], summary["val"]["samples"]) == (1, 1, 6)


def test_an_image_past_the_pixel_limit_is_refused_from_its_header(tmp_path):
    (tmp_path / "huge.png").write_bytes(b"P5 20000 20000 255 ")
    with pytest.raises(UserError, match=r"huge\.png: .*more than 178,956,970 pixels"):
        read_image(str(tmp_path / "huge.png"), 3)


@posix_only("making a link needs a privilege on Windows")
def test_links_and_accents_move_no_image_to_another_class(tmp_path, colours):
    root = shutil.copytree(colours, tmp_path / "data")
    (root / "train/red/up").symlink_to(root)
    (root / "train/green").rename(tmp_path / "elsewhere")
    (root / "train/gr\u00fcn").symlink_to(tmp_path / "elsewhere")
    (root / "val/green").rename(root / "val/gru\u0308n")
    data = load(FolderData, root)
    assert (data.train.labels.bincount().tolist(), data.val.labels.tolist()) == ([8] * 3, [0, 0, 1, 1, 2, 2])
    (root / "val/blue").rename(root / "val/Blue")
    with pytest.raises(UserError, match=r"'Blue' is not one of the training classes\. Did you mean 'blue'"):
        load(FolderData, root)
    shutil.rmtree(tmp_path / "elsewhere")
    with pytest.raises(UserError, match="link to a folder that is missing"):
        load(FolderData, root)


def test_class_names_stay_text_in_a_spreadsheet(tmp_path):
    names = ["=1+1", "@x", "-inf", "+1", "007", "3-4", "1e5", "12", "a=b"]
    Evaluated(None, names, "val", None, Scores({}, {"samples": [-1] * len(names)}), None).write_per_class(
        tmp_path
    )
    cells = [line.split(",") for line in (tmp_path / "per_class.csv").read_text().splitlines()[1:]]
    assert cells == [[f"'{name}", "-1"] for name in names[:-2]] + [["12", "-1"], ["a=b", "-1"]]
