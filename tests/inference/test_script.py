import dataclasses
import json
import shutil
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import ampclas
from tests import own_parts, support
from trainer.config.after_training import overridden
from trainer.data.images import read_image, reading_of
from trainer.data.transforms.pipeline import Pipeline
from trainer.inference import description, standalone
from trainer.runs import checkpoint

WITHOUT_TORCH = """
import runpy, sys
sys.modules.update(dict.fromkeys(["torch", "torchvision", "timm", "onnx", "trainer", "ampclas"]))
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def write_deep_png(path, values):
    """Pillow writes no 16-bit colour."""
    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    framed = (
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks
    )
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    root, generator = tmp_path_factory.mktemp("awkward"), np.random.default_rng(0)

    def noise(*shape):
        return Image.fromarray(generator.integers(256, size=shape, dtype=np.uint8))

    for width in (*range(20, 44), 7, 9000):  # Every rounding of a size and of an offset.
        noise(23, width, 3).save(root / f"{width}.png")
    noise(2301, 3, 3).save(root / "tall.png")
    for orientation in range(2, 9):
        exif = Image.Exif()
        exif[274] = orientation
        noise(20, 31, 3).save(root / f"turned{orientation}.{'jpg' if orientation % 2 else 'tif'}", exif=exif)
    for mode, suffix in {"RGBA": "png", "LA": "png", "1": "png", "CMYK": "jpg"}.items():
        noise(20, 31, 4).convert(mode).save(root / f"{mode}.{suffix}")
    noise(20, 31, 3).quantize(4).save(root / "palette.gif", transparency=1)
    deep = generator.integers(4096, size=(20, 31, 4)).astype(np.uint16)
    Image.fromarray(deep[..., 0]).save(root / "deep.png")
    Image.fromarray(np.where(deep[..., 0] < 99, np.nan, deep[..., 0] / 20).astype("f")).save(
        root / "float.tif"
    )
    for channels in (2, 3, 4):
        write_deep_png(root / f"deep{channels}.png", deep[..., :channels])
    tifffile.imwrite(root / "planes.tif", deep.transpose(2, 0, 1)[:3], photometric="rgb", compression="lzw")
    shutil.copy(Path(__file__).parents[1] / "data/turned.heic", root)
    return root


@pytest.mark.parametrize(
    ("channels", "size", "intensities", "steps"),
    [
        (3, (16, 16), None, [{"name": "center_crop"}]),
        (3, (14, 19), [100, 4000], [{"name": "center_crop", "fraction": 0.7, "interpolation": "bicubic"}]),
        (1, (16, 16), [4095, 0], []),
        (3, (14, 19), None, [{"name": "letterbox", "interpolation": "bicubic"}]),
        (1, (9, 8), None, [{"name": "resize", "interpolation": "nearest"}, {"name": "center_crop"}]),
        (3, (8, 8), None, [{"name": "custom", "_target_": "tests.own_parts.inverted"}]),
    ],
)
def test_model_json_fixes_every_pixel(colour_run, awkward, monkeypatch, channels, size, intensities, steps):
    monkeypatch.setitem(standalone.CUSTOM_STEPS, "tests.own_parts.inverted", own_parts.inverted)
    run = checkpoint.load(str(colour_run), "run")
    run.config = overridden(run.config, data={"eval_transforms": steps, "intensity_range": intensities})
    run.preprocessing = dataclasses.replace(run.preprocessing, channels=channels, size=size)
    wanted = json.loads(json.dumps(description.of_model(run.config, run.preprocessing, run.classes)))[
        "preprocessing"
    ]
    pipeline = Pipeline(run.config.data.eval_transforms, run.preprocessing)
    for path in awkward.iterdir():
        image = standalone.read(path, wanted)
        for step in wanted["steps"]:
            image = standalone.apply(step, image)
        expected = pipeline.transform(read_image(str(path), channels, reading=reading_of(run.config.data)))
        assert np.array_equal(image, expected), path.name


@pytest.mark.parametrize("name", ["colour_run", "tagging_run"])
def test_the_script_agrees_with_infer_where_torch_cannot_be_imported(request, awkward, tmp_path, name):
    run = request.getfixturevalue(name)
    support.ampclas("export", tmp_path, f"checkpoint={run}")
    expected = support.ampclas("infer", tmp_path, f"checkpoint={run}", f"input={awkward}")
    command = [sys.executable, "-I", "-c", WITHOUT_TORCH, tmp_path / "predict.py", awkward, "absent.png"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=awkward)
    *records, absent = map(json.loads, done.stdout.splitlines())
    assert (done.returncode, absent["labels"], "error" in absent) == (1, [], True)
    for ours, theirs in zip(records, expected.lines("predictions.jsonl"), strict=True):
        assert ours == theirs | {"scores": pytest.approx(theirs["scores"], abs=1e-5)}


def test_the_script_does_not_pass_over_a_custom_step(tmp_path):
    steps = [{"op": "custom", "_target_": "pkg.f", "args": {}}]
    (tmp_path / "model.json").write_text(json.dumps({"preprocessing": {"steps": steps}}))
    with pytest.raises(SystemExit, match=r"needs pkg\.f"):
        standalone.Model(tmp_path)


def test_deep_colour_that_pillow_has_cut_is_not_classified(colour_run, awkward):
    with pytest.raises(ampclas.UserError, match="Give the path"):
        ampclas.load(colour_run.folder).scores(Image.open(awkward / "deep3.png"))
