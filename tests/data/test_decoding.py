"""Each file gives the pixels that its format's specification does."""

import itertools
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from trainer.data.images import Reading, as_shown, find_images, read_image
from trainer.runtime.errors import UserError

LEVELS = np.random.default_rng(0).integers(256, size=(6, 10, 5), dtype=np.uint8)
GREY = LEVELS[..., 0]
COLOUR = LEVELS[..., :3]


def read(path, channels=3, **keys):
    return np.asarray(read_image(str(path), channels, None, Reading(**keys)))


@pytest.fixture
def tiff(tmp_path):
    def written(values, **tags):
        tifffile.imwrite(tmp_path / "a.tif", values, append=True, **tags)
        return tmp_path / "a.tif"

    return written


@pytest.mark.parametrize("suffix", ["tga", "jp2", "pcx", "qoi", "sgi", "dds", "dib"])
def test_what_pillow_writes_is_found_and_read(tmp_path, suffix):
    Image.fromarray(COLOUR).save(tmp_path / f"a.{suffix}")
    (path,) = find_images(tmp_path)
    assert np.array_equal(read(path), COLOUR)


def test_a_phones_photo_is_turned_once():
    """It is stored 96 pixels wide, red on the left and blue on the right, and tagged to turn right."""
    (path,) = (each for each in find_images(Path(__file__).parent) if each.endswith("turned.heic"))
    pixels = read(path).astype(int)
    assert pixels.shape == (96, 64, 3)
    assert np.abs(pixels[[8, -8], 32] - [(200, 30, 30), (30, 30, 200)]).max() < 8


@pytest.mark.parametrize("dtype", ["i1", "u2", "i2", "i4", "u4", "f2", "f4", "f8"])
def test_every_sample_format_in_every_layout(tmp_path, dtype):
    black = 0 if dtype[0] == "u" else -128
    values, path = (COLOUR.astype(int) + black).astype(dtype), tmp_path / "a.tif"
    for order, compression, planar in itertools.product("<>", (None, "lzw"), ("contig", "separate")):
        stored = values if planar == "contig" else values.transpose(2, 0, 1)
        tags = {"byteorder": order, "compression": compression}
        tifffile.imwrite(path, stored, photometric="rgb", planarconfig=planar, **tags)
        assert np.array_equal(read(path, intensity_range=(black, black + 255)), COLOUR)
        tifffile.imwrite(path, values[..., 0], **tags)
        assert np.array_equal(read(path, 1, intensity_range=(black, black + 255)), GREY)


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "CMYK", "1"])
def test_a_tiff_is_turned_as_a_png_is(tmp_path, mode):
    image, exif = Image.fromarray(COLOUR).convert(mode), Image.Exif()
    for exif[274] in range(1, 9):
        image.save(tmp_path / "a.tif", exif=exif)
        image.convert("RGB").save(tmp_path / "a.png", exif=exif)
        with Image.open(tmp_path / "a.png") as png:
            assert np.array_equal(read(tmp_path / "a.tif"), ImageOps.exif_transpose(png))


@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("u2", 65535), ("f4", 1)])
def test_white_is_zero(tiff, dtype, white):
    path = tiff(((255 - GREY) * (white / 255)).astype(dtype), photometric="miniswhite")
    assert np.array_equal(read(path, 1), GREY)
    assert np.array_equal(read(path, 1, intensity_range=(0, white)), GREY)
    with Image.open(path) as opened:
        assert np.array_equal(as_shown(opened, 1), GREY)


def test_an_image_that_was_drawn_on_is_not_read_from_its_file_again(tiff):
    with Image.open(tiff(GREY)) as opened:
        opened.paste(7, (0, 0, 10, 6))
        assert np.unique(as_shown(opened, 1)).tolist() == [7]


@pytest.mark.parametrize(("dtype", "marker"), [("u2", 65535), ("f4", 1e20), ("i2", 9999)])
def test_declared_no_data_is_black(tiff, dtype, marker):
    path = tiff(
        np.where(GREY < 99, marker, GREY.astype(int)).astype(dtype), extratags=[(42113, "s", 0, str(marker))]
    )
    assert np.array_equal(read(path, 1, intensity_range=(0, 255)), np.where(GREY < 99, 0, GREY))


def test_extra_bands_leave_the_colours_alone_and_can_be_chosen(tiff):
    path = tiff(LEVELS, photometric="rgb", extrasamples=["unspecified"] * 2)
    assert np.array_equal(read(path), COLOUR)
    assert np.array_equal(read(path, bands=(4, 0, 1)), LEVELS[..., [4, 0, 1]])
    with pytest.raises(UserError, match=r"names band 5.* it has 5"):
        read(path, bands=(5,))


def test_bands_without_colours_need_a_choice(tiff):
    path = tiff(LEVELS, photometric="minisblack", planarconfig="contig")
    with pytest.raises(UserError, match=r"5 bands.*data\.bands=\[0,1,2\]"):
        read(path)
    assert np.array_equal(read(path, 1, bands=(3,)), LEVELS[..., 3])


@pytest.mark.parametrize(
    ("kind", "red", "alpha", "expected"),
    [
        ("unassalpha", 100, [255, 51, 0], [100, 224, 255]),
        ("assocalpha", [100, 20, 0], [255, 51, 0], [100, 224, 255]),
        ("unassalpha", 100, [200, 51, 9], [100, 100, 100]),  # infrared
        ("unassalpha", 0, [204, 51, 102], [51, 204, 153]),  # faint ink
    ],
)
def test_alpha_is_transparency_unless_nothing_is_opaque(tiff, kind, red, alpha, expected):
    values = np.zeros((1, 3, 4), np.uint8)
    values[..., 0], values[..., 3] = red, alpha
    assert read(tiff(values, photometric="rgb", extrasamples=[kind]))[0, :, 0].tolist() == expected


def test_pages_need_a_choice_and_thumbnails_are_not_counted(tiff):
    tiff(GREY[:2, :2], subfiletype=1)
    tiff(GREY)
    assert np.array_equal(read(tiff(GREY[::2, ::2]), 1), GREY)
    path = tiff(255 - GREY)
    with pytest.raises(UserError, match=r"several pages.*data\.page"):
        read(path)
    assert np.array_equal(read(path, 1, page=1), 255 - GREY)
    with pytest.raises(UserError, match="pages are 0 to 1"):
        read(path, page=2)


@pytest.mark.parametrize("compression", [None, "lzw", "zlib", "packbits"])
def test_a_tiff_that_is_cut_short_is_an_error(tiff, compression):
    path = tiff(np.tile(LEVELS[..., :3], (4, 4, 1)), compression=compression, rowsperstrip=4)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match="cannot read"):
        read(path)


@pytest.mark.parametrize("kind", ["binary", "text", "jpeg 2000"])
def test_all_16_bits_of_colour_are_read(tmp_path, kind):
    values = COLOUR.astype(np.uint16) + 1000
    contents = {
        "binary": b"P6 10 6 65535\n" + values.astype(">u2").tobytes(),
        "text": b"P3 10 6 65535\n# a remark\n" + " ".join(map(str, values.ravel())).encode(),
        "jpeg 2000": imagecodecs.jpeg2k_encode(values, reversible=True),
    }
    (tmp_path / "a").write_bytes(contents[kind])
    assert np.array_equal(read(tmp_path / "a", intensity_range=(1000, 1255)), COLOUR)


def test_the_earlier_decoding_gives_what_pillow_does(tiff):
    tiff(GREY.astype(np.uint16) * 257, photometric="miniswhite")
    assert np.array_equal(read(tiff(LEVELS[..., 1]), 1, decoding="pillow"), GREY)


def test_a_stack_behind_a_single_page_is_not_taken_for_one_image(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.stack([GREY, 255 - GREY]), imagej=True, truncate=True)
    with pytest.raises(UserError, match="stack of 2 slices"):
        read(tmp_path / "a.tif", 1)
    assert np.array_equal(read(tmp_path / "a.tif", 1, page=0), GREY)
    tifffile.imwrite(tmp_path / "b.tif", COLOUR, imagej=True)
    assert np.array_equal(read(tmp_path / "b.tif"), COLOUR)
