import struct
import zlib

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from tests.support import ampclas, assert_identical, refusal
from trainer.config.data import FolderData
from trainer.data.images import read_image
from trainer.inference import description
from trainer.runs import checkpoint, run_data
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
    old = checkpoint.load(str(run), "checkpoint")
    object.__setattr__(old.config.data, "intensity_range", None)
    data, config = run_data.for_training(old.config.data, old)
    assert (config.intensity_range, np.max(data.val.image(5))) == (None, 16)


def test_a_narrow_band_is_pointed_out_and_a_range_may_invert(tmp_path, caplog):
    for name, index in np.ndindex(2, 2):
        (tmp_path / str(name)).mkdir(exist_ok=True)
        Image.fromarray(np.arange(29000, 29100, dtype=np.uint16).reshape(10, 10)).save(
            tmp_path / f"{name}/{index}.png"
        )
    run_data.for_training(FolderData(root=str(tmp_path)), None)
    assert "Consider data.intensity_range=[29001,29098]" in caplog.text
    assert np.asarray(read_image(str(tmp_path / "0/0.png"), 1, None, (29099, 29000)))[
        [0, -1], [0, -1]
    ].tolist() == [255, 0]


def test_deep_colour_in_separate_planes_is_refused_rather_than_misread(tmp_path):
    # Width, height, bits, RGB, where each plane starts, channels, each plane's bytes, and separate planes.
    tags = {256: [1], 257: [1], 258: [16] * 3, 262: [2], 273: [0, 2, 4], 277: [3], 279: [2] * 3, 284: [2]}
    directory = TiffImagePlugin.ImageFileDirectory_v2()
    directory.update({tag: tuple(values) for tag, values in tags.items()})
    (tmp_path / "a.tif").write_bytes(b"II*\0\x08\0\0\0" + directory.tobytes(8) + bytes(range(99)))
    with pytest.raises(UserError, match="plane by plane"):
        read_image(str(tmp_path / "a.tif"), 3)
