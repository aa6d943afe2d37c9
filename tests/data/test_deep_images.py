import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.support import ampclas, assert_identical, refusal
from trainer.config.data import FolderData
from trainer.data.images import Reading, read_image
from trainer.inference import description
from trainer.runs import run_data
from trainer.runs.opening import open_run
from trainer.runtime.errors import UserError

TINY = ["data=folder", "data.image_size=8", "model.width=2", "train.max_steps=2", "device=cpu"]


def save_colour_png(values, path):
    """Pillow cannot write 16-bit colour."""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    kind = {2: 4, 3: 2, 4: 6}[values.shape[2]]
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", *values.shape[1::-1], 16, kind, 0, 0, 0),
        b"IDAT" + zlib.compress(rows),
        b"IEND",
    )
    framed = (
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks
    )
    path.with_suffix(".png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def grey(convert, suffix):
    return lambda levels, path: Image.fromarray(convert(levels)).save(path.with_suffix(suffix))


def twelve_bits(levels):
    return (levels / 255 * 4095).round().astype(np.uint16)


def in_colour(*alpha, channels=3):
    return lambda levels, path: save_colour_png(
        np.dstack([twelve_bits(levels)] * channels + [np.full_like(levels, each) for each in alpha]), path
    )


WAYS = {
    "8 bits": grey(lambda levels: levels.astype(np.uint8), ".png"),
    "12 bits": grey(twelve_bits, ".png"),
    "int32": grey(lambda levels: levels.astype(np.int32), ".tif"),
    "just over 1": grey(lambda levels: (levels / 255 * 1.002).astype(np.float32), ".tif"),
    "negative": grey(lambda levels: (levels * 8 - 1000).astype(np.float32), ".tif"),
    "12-bit colour": in_colour(),
    "with alpha": in_colour(65535),
    "grey with alpha": in_colour(65535, channels=1),
}


def saved(root, way):
    """The first class is dark, which a scale for each image would hide."""
    generator = np.random.default_rng(0)
    for split, name, index in np.ndindex(2, 2, 3):
        levels = generator.integers((60, 256)[name], size=(12, 12))
        levels[0, :2] = 0, (59, 255)[name]
        (folder := root / ("train", "val")[split] / str(name)).mkdir(parents=True, exist_ok=True)
        WAYS[way](levels, folder / str(index))
    return root


@pytest.mark.parametrize("way", list(WAYS)[1:])
def test_deep_images_look_as_their_8_bit_copies(tmp_path, way):
    deep, plain = (
        run_data.for_training(FolderData(root=str(saved(tmp_path / each, each))), None)
        for each in (way, "8 bits")
    )
    assert (deep[1].intensity_range is None, plain[1].intensity_range is None) == (False, True)
    for index in range(6):
        assert np.array_equal(deep[0].val.image(index), plain[0].val.image(index))


def test_the_range_is_saved_and_used_by_every_command(tmp_path):
    roots = [saved(tmp_path / way, way) for way in ("12 bits", "8 bits")]
    deep, plain = (
        ampclas("train", root / "run", *TINY, f"data.root={root}", f"data.cache={tmp_path}/cache")
        for root in roots
    )
    assert "data.intensity_range=[0,4095]" in deep.log
    assert_identical(deep.tensors(), plain.tensors())
    assert ampclas("eval", tmp_path / "eval", f"checkpoint={deep}").summary["val"] == plain.summary["val"]
    scores = [
        ampclas("infer", tmp_path, f"checkpoint={run}", f"input={root}/val/0/0.png").lines(
            "predictions.jsonl"
        )[0]["scores"]
        for run, root in zip((deep, plain), roots, strict=True)
    ]
    assert scores[0] == scores[1]
    assert description.describe(open_run(str(deep), "run"))["preprocessing"]["intensity_range"] == (0, 4095)
    other = [f"resume={deep}", "data.intensity_range=[0,255]"]
    assert "data.intensity_range was" in refusal("train", tmp_path / "more", *other)


def test_a_run_that_saved_no_range_reads_images_as_it_did(tmp_path):
    root = saved(tmp_path / "data", "12 bits")
    run = ampclas("train", tmp_path / "run", *TINY, f"data.root={root}", "data.intensity_range=[0,65535]")
    old = open_run(run.folder, "checkpoint", sections=("split",)).saved
    object.__setattr__(old.config.data, "intensity_range", None)
    data, config, _ = run_data.for_training(old.config.data, old)
    assert (config.intensity_range, np.max(data.val.image(5))) == (None, 16)


def deep_set(root, make, count=8):
    """Two classes of TIFF files. `make` gives the values for a class and an image's number."""
    for label, index in np.ndindex(2, count):
        (root / str(label)).mkdir(exist_ok=True)
        Image.fromarray(make(label, index)).save(root / f"{label}/{index}.tif")
    return run_data.for_training(FolderData(root=str(root)), None)


def thermal(label, index):
    return np.random.default_rng(index).integers(7700, 7750, (40, 40)).astype(np.uint16) + np.uint16(
        50 * label
    )


def with_values(make, where, *marks, every=1):
    def marked(label, index):
        values = make(label, index)
        if index % every == 0:
            values[where] = marks[index // every % len(marks)]
        return values

    return marked


def reflectance(label, index):
    return ((thermal(label, index) - 7700) * 0.006 + 0.2).astype(np.float32)


@pytest.mark.parametrize(
    "make",
    [
        thermal,
        with_values(thermal, np.s_[:, :4], 0, 65535),
        with_values(thermal, np.s_[3, 3], *range(20_000, 60_000, 5000)),
        lambda label, index: thermal(label, index) + np.uint16(20_000 if (label, index) == (1, 2) else 0),
        with_values(reflectance, np.s_[:, :2], -9999, every=4),
        with_values(reflectance, np.s_[:, :20], np.finfo("f").min, -32768, np.nan, 9999),
        lambda label, index: (thermal(label, index) / 100 + 200).astype(np.float32),
        lambda label, index: thermal(label, index).astype(np.int32) - 20_000,
    ],
    ids=["thermal", "dead columns", "hot pixels", "odd frame", "no data", "markers", "kelvin", "negative"],
)
def test_the_measured_range_keeps_the_classes_apart(tmp_path, make):
    reading = Reading(deep_set(tmp_path, make).config.intensity_range)
    dark, light = (np.asarray(read_image(str(tmp_path / f"{n}/1.tif"), 1, None, reading)) for n in (0, 1))
    assert light[30:, 30:].mean() - dark[30:, 30:].mean() > 32


def test_patches_far_above_a_narrow_band_need_a_choice(tmp_path):
    with pytest.raises(UserError, match=r"patches, add .*7700,.*rest, add .*\[77\d\d,77\d\d\]"):
        deep_set(tmp_path, with_values(thermal, np.s_[:3, :3], *range(20_000, 60_000, 5000)))


def test_fractions_beside_counts_are_refused(tmp_path):
    with pytest.raises(UserError, match="fractions from 0 to 1"):
        deep_set(tmp_path, lambda label, index: (reflectance, thermal)[index % 2](label, index))


def test_a_range_that_flattens_the_images_is_refused_and_one_may_invert(tmp_path):
    deep_set(tmp_path, thermal)
    with pytest.raises(UserError, match=r"all of one colour.* from 7700 to 7799"):
        run_data.for_training(FolderData(root=str(tmp_path), intensity_range=(0, 65535)), None)
    inverted = read_image(str(tmp_path / "0/0.tif"), 1, None, Reading((7755, 7700)))
    assert np.abs(np.asarray(inverted) - (7755 - thermal(0, 0)) * (255 / 55)).max() <= 0.5001
