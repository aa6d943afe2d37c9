"""What a run decides about reading its images, and that everything which uses the run reads them so."""

import runpy

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import ampclas as library
from tests.support import ampclas, assert_identical, refusal
from trainer.config.data import CustomData, FolderData
from trainer.data.images import Reading, reading_of
from trainer.runs import migrations, run_data
from trainer.runs.opening import open_run
from trainer.runtime.errors import UserError

TINY = ["data=folder", "data.image_size=8", "model.width=2", "train.max_steps=2", "device=cpu"]


def written(root, save):
    for split, label, index in np.ndindex(2, 2, 4):
        (folder := root / ("train", "val")[split] / str(label)).mkdir(parents=True, exist_ok=True)
        save(folder / str(index), label, np.random.default_rng([split, label, index]))
    return root


def opened(root, **keys):
    return run_data.for_training(FolderData(root=str(root), leaks="keep", **keys), None)


def mark(level, generator):
    """A patch of one grey on transparency."""
    values = np.zeros((12, 12, 4), np.uint8)
    values[generator.random((12, 12)) < 0.3] = level, level, level, 255
    return values


def marks(*levels, mode="RGBA", suffix=".png", kind=None):
    def save(path, label, generator):
        Image.fromarray(mark(levels[label], generator)).convert(mode).save(path.with_suffix(suffix), kind)

    return save


@pytest.mark.parametrize(
    ("save", "background"),
    [
        (marks(0, 90), 255),
        (marks(255, 250), 0),
        (marks(255, 0, mode="LA"), 128),
        (marks(255, 90, suffix=".gif"), 0),
        (marks(255, 90, suffix=".tif"), 0),
        (marks(255, 90, suffix=".jpg", kind="PNG"), 0),
    ],
)
def test_marks_on_transparency_get_a_background_on_which_they_show(tmp_path, save, background):
    data, config, _ = opened(written(tmp_path, save))
    assert config.background == background
    assert all(np.ptp(np.asarray(data.val.image(row))) > 80 for row in range(8))


def test_a_background_that_hides_the_marks_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"4 of 8 transparent images are blank.*data\.background=128"):
        opened(written(tmp_path, marks(255, 0)), background=255)


class WhiteMarks(list):
    classes = ("a", "b")

    def __init__(self, split):
        generator = np.random.default_rng(len(split))
        super().__init__((Image.fromarray(mark(255, generator)), label) for label in (0, 1))


def test_a_users_own_data_set_gets_a_background_too():
    data, config, _ = run_data.for_training(CustomData(_target_=f"{__name__}.WhiteMarks"), None)
    assert (config.background, data.val.image(0).getextrema()[0]) == (0, (0, 255))


def infrared(highest):
    def save(path, label, generator):
        values = generator.integers(1, (256, 256, 256, highest[label] + 1), (40, 40, 4), dtype=np.uint8)
        Image.fromarray(values).save(path.with_suffix(".tif"))

    return save


def test_an_infrared_band_is_left_out_of_every_image_even_where_it_saturates(tmp_path):
    data, config, _ = opened(written(tmp_path, infrared((200, 255))))
    assert config.bands == (0, 1, 2)
    assert np.array_equal(data.val.image(7), tifffile.imread(data.val.path(7))[..., :3])
    with pytest.raises(UserError, match=r"data\.background=255.*data\.bands=\[0,1,2\]"):
        opened(written(tmp_path, infrared((255, 255))))


@pytest.mark.parametrize("suffix", [".tif", ".gif"])
def test_a_set_of_stacks_is_refused_until_a_page_is_chosen(tmp_path, suffix):
    def save(path, label, generator):
        first, *rest = (Image.new("L", (8, 8), level) for level in (9, 100 + 100 * label, 50))
        first.save(path.with_suffix(suffix), save_all=True, append_images=rest)

    with pytest.raises(UserError, match=r"several pages.*from 0 to 2"):
        opened(written(tmp_path, save))
    data = opened(tmp_path, page=1).data
    assert [data.val.image(row).getpixel((0, 0))[0] for row in (0, 7)] == [100, 200]


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """A run on white marks on the second page of deep files, and one on plain files of what it should see."""
    root = tmp_path_factory.mktemp("twins")

    def deep(path, label, generator):
        values = mark(255, generator).astype(np.uint16) * np.uint16([16, 16, 16, 257])
        pages = np.stack([np.zeros_like(values), values])
        tifffile.imwrite(path.with_suffix(".tif"), pages, photometric="rgb", extrasamples=["unassalpha"])

    def plain(path, label, generator):
        Image.fromarray(mark(254, generator)[..., :3]).save(path.with_suffix(".png"))

    keys = [*TINY, f"data.cache={root / 'cache'}"]
    awkward = [*keys, f"data.root={written(root / 'deep', deep)}", "data.page=1"]
    simple = ampclas("train", root / "twin", *keys, f"data.root={written(root / 'plain', plain)}")
    return root, awkward, ampclas("train", root / "run", *awkward), simple


def test_every_user_of_a_run_sees_the_pixels_that_it_trained_on(twins, tmp_path):
    root, keys, run, twin = twins
    recorded = Reading((0, 4095), 1, None, 0, "declared")
    assert reading_of(open_run(run.folder, "run").config.data) == recorded
    assert_identical(run.tensors(), twin.tensors())
    assert ampclas("eval", tmp_path / "eval", f"checkpoint={run}").summary["val"] == twin.summary["val"]
    path, model = root / "deep/val/1/0.tif", library.load(run.folder)
    expected = model.preprocess(root / "plain/val/1/0.png")
    with Image.open(path) as image:
        assert_identical([model.preprocess(path), model.preprocess(image)], [expected] * 2)
    ampclas("export", tmp_path, f"checkpoint={run}")
    script = runpy.run_path(str(tmp_path / "predict.py"))["Model"](tmp_path)
    torch.testing.assert_close(torch.from_numpy(script.preprocess(path)), expected)
    found = ampclas("check_data", tmp_path / "check", *keys).json("check_data.json")
    assert (found["background"], found["page"], found["unreadable"]) == (0, 1, [])
    tuned = ampclas("train", tmp_path / "tuned", *keys[:-1], f"model.pretrained={run}")
    assert reading_of(open_run(tuned.folder, "run").config.data) == recorded


def test_a_resume_or_a_student_may_not_read_otherwise(twins, tmp_path):
    _, keys, run, _ = twins
    assert "data.page was 1 and is 0" in refusal("train", tmp_path / "a", f"resume={run}", "data.page=0")
    message = refusal("train", tmp_path / "b", *keys, f"distill.checkpoint={run}", "data.background=99")
    assert "Add data.background=0" in message


def test_a_prediction_is_refused_where_the_run_cannot_see_the_picture(twins):
    root, _, run, twin = twins
    with pytest.raises(UserError, match=r"data\.background, 0"):
        library.load(run.folder).scores(mark(0, np.random.default_rng(0)))
    path = root / "deep/val/1/0.tif"
    assert "several pages" in library.load(twin.folder).predict(path)[0]["error"]
    assert "error" not in library.load(twin.folder, page=1).predict(path)[0]


def test_only_a_run_on_the_users_own_images_keeps_the_earlier_decoding():
    saved = [{"name": "list"}, {"name": "digits"}, {"name": "folder", "decoding": "declared"}]
    found = [migrations.current_config({"data": data})["data"]["decoding"] for data in saved]
    assert found == ["pillow", "declared", "declared"]
