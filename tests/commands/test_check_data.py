import base64
import io
import re
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.support import ampclas
from trainer.config.data import FolderData
from trainer.config.transforms import CenterCrop
from trainer.data.checking import duplicates, previews
from trainer.data.sources import FileImages
from trainer.data.transforms.pipeline import Preprocessing

HOSTILE = '<img src=x onerror="alert(1)">&猫'


def picture(seed, size=(200, 150)):
    coarse = np.random.default_rng(seed).integers(256, size=(6, 8, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    root = tmp_path_factory.mktemp("checked")
    for seed, (split, name, index) in enumerate(np.ndindex(3, 2, 5)):
        (folder := root / ("train", "val", "test")[split] / (HOSTILE, "dog")[name]).mkdir(
            parents=True, exist_ok=True
        )
        picture(seed).save(folder / f"{index}.png")
    shutil.copy(root / "train/dog/0.png", root / "train/dog/copy.png")
    Image.open(root / "train/dog/1.png").resize((120, 90)).save(root / "val/dog/small.png")
    Image.open(root / "val/dog/2.png").save(root / "test/dog/lossy.jpg", quality=60)
    shutil.copy(root / "train/dog/3.png", root / "train" / HOSTILE / "wrong.png")
    Image.fromarray(np.arange(64, dtype=np.uint16).reshape(8, 8) * 64).save(root / "train/dog/deep.png")
    (root / "train/dog/broken.jpg").write_text("no image")
    overrides = [
        "data=folder",
        f"data.root={root}",
        "data.image_size=32",
        "train.batch_size=4",
        "optimizer.lr=1",
    ]
    return root, ampclas("check_data", root.with_name("report"), *overrides)


def test_it_counts_and_finds_what_was_planted(checked):
    root, report = checked
    found = report.json("check_data.json")

    def below(groups):
        return sorted(sorted(path.removeprefix(f"{root}/") for path in group) for group in groups)

    leaks = [["test/dog/lossy.jpg", "val/dog/2.png"], ["train/dog/1.png", "val/dog/small.png"]]
    conflict, copy = (
        [f"train/{HOSTILE}/wrong.png", "train/dog/3.png"],
        ["train/dog/0.png", "train/dog/copy.png"],
    )
    assert (below(found["leaks"]), below(found["conflicts"])) == (leaks, [conflict])
    assert (below(found["duplicates"]), below(found["exact"])) == (
        sorted([*leaks, conflict, copy]),
        [conflict, copy],
    )
    assert found["unreadable"] == [str(root / "train/dog/broken.jpg")]
    assert found["counts"] == {
        "train": {HOSTILE: 6, "dog": 8},
        "val": {HOSTILE: 5, "dog": 6},
        "test": {HOSTILE: 5, "dog": 6},
    }
    assert (found["sizes"]["200x150"], found["bit_depths"]) == (33, {"8-bit RGB": 34, "16-bit grey": 1})


def test_the_page_is_self_contained_and_names_stay_text(checked):
    page = (checked[1].folder / "check_data.html").read_text(encoding="utf-8")
    assert "&lt;img src=x onerror=&#34;alert(1)&#34;&gt;&amp;猫" in page
    assert "<img src=x" not in page
    sources = re.findall(r'<img [^>]*src="([^"]*)"', page)
    sizes = [
        Image.open(io.BytesIO(base64.b64decode(source.partition("base64,")[2]))).size for source in sources
    ]
    assert sizes.count((32, 32)) >= 7 + 9  # two batches, of which one image may be unreadable, and the crops
    assert not re.search("https?:|<script|<link", page)


def test_the_preview_shows_what_the_crop_cuts_off(tmp_path):
    Image.new("RGB", (400, 200), "white").save(tmp_path / "a.png")
    images, wanted = (
        FileImages(str(tmp_path), ["a.png"], np.zeros(1), 3),
        Preprocessing(3, (50, 50), (0,), (1,)),
    )
    whole, given, kept = previews.evaluation_crop(
        images, 0, FolderData(root="", eval_transforms=(CenterCrop(fraction=0.5),)), wanted
    )
    rows, columns = np.nonzero(np.asarray(whole)[..., 1] == 255)
    assert (rows.min(), rows.max(), columns.min(), columns.max()) == pytest.approx((50, 149, 150, 249), abs=1)
    assert (given.size, kept) == ((50, 50), pytest.approx(1 / 8, abs=0.005))


def grouped(images):
    prints = duplicates.Fingerprints(len(images))
    for image in images:
        prints.append(duplicates.fingerprint(image))
    return prints.groups([image.tobytes() for image in images])


def test_a_local_change_another_tint_and_plain_colours_are_no_duplicates():
    marked, grey = picture(0), picture(0).convert("L").convert("RGB")
    marked.paste("black", (80, 60, 100, 80))
    plain = [Image.new("RGB", (9, 9), (level,) * 3) for level in (0, 1, 200, 200)]
    assert grouped([picture(0), marked, grey, *plain]) == [[5, 6]]


def test_a_resized_copy_of_a_small_image_is_found():
    small = [picture(seed, (12, 12)).resize((40, 40), Image.Resampling.NEAREST) for seed in range(3)]
    assert grouped([*small, small[1].resize((24, 24), Image.Resampling.BILINEAR)]) == [[1, 3]]


def test_the_pairs_that_are_compared_grow_in_step_with_the_images():
    prints = duplicates.Fingerprints(4000)
    prints.count = 4000  # All share one hash, which is the worst case.
    assert sum(pairs.shape[1] for pairs in prints._proposed(np.arange(4000))) < 100 * 4000


def test_it_runs_on_images_in_memory(tmp_path):
    found = ampclas("check_data", tmp_path, "data.mix.mixup_alpha=1").json("check_data.json")
    assert (sum(found["counts"]["val"].values()), found["sizes"]) == (359, {"8x8": 1797})
