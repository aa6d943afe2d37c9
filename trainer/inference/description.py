"""What an exported model comes with: model.json, which fixes its input to the pixel, and predict.py."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainer.config.schema import to_plain
from trainer.config.train import TrainConfig
from trainer.config.transforms import CenterCrop, CustomTransform, Letterbox, Resize
from trainer.data.decoding import files, headers, pixels, tiff
from trainer.data.images import reading_of
from trainer.data.transforms.image_steps import LONGEST_ASPECT, Steps, size_before_crop
from trainer.data.transforms.pipeline import Preprocessing, ending_at_size
from trainer.evaluation.thresholds import Thresholds
from trainer.inference.predictions import default_limits
from trainer.runs import withheld
from trainer.runs.opening import SavedRun
from trainer.runtime.files import replacing

_OWN_IMPORTS = re.compile(r"(?m)(?:^from trainer\.\S+ import (?:\([^)]*\)|.*)\n)+")
_CENTRED = "left = round((W - width) / 2) and top = round((H - height) / 2), where a half rounds to even"
_LETTERBOXED = (
    "with f = max(H / height, W / width), resize to h = max(1, round(H / f)) rows and "
    "w = max(1, round(W / f)) columns, where a half rounds to even. Put that on the colour `fill`, "
    "at left = floor((width - w) / 2) and top = floor((height - h) / 2)"
)


def describe(run: SavedRun, thresholds: Thresholds | None = None) -> dict[str, Any]:
    about = of_model(withheld.as_shipped(run.config), run.preprocessing, run.classes, thresholds)
    about |= {"temperature": run.calibration["temperature"]} if run.calibration else {}
    return about | ({"ensemble_of": len(run.saved.members)} if run.saved.members else {})


def of_model(
    config: TrainConfig, wanted: Preprocessing, classes: list[str], thresholds: Thresholds | None = None
) -> dict[str, Any]:
    top_k, threshold = default_limits(config, len(classes))
    reading = reading_of(config.data)
    return {
        "classes": classes,
        "multilabel": config.multilabel,
        "activation": None if config.outputs_probabilities else config.activation,
        "top_k": top_k,
        "threshold": threshold,
        "thresholds": thresholds and thresholds.values,
        "positive_class": thresholds and thresholds.positive_index,
        "preprocessing": {
            **to_plain(wanted),
            "scale": 1 / 255,
            "intensity_range": config.data.intensity_range,
            "layout": "NCHW",
            "transforms": to_plain(config.data.eval_transforms or (Resize(),)),
            "channel_order": "L" if wanted.channels == 1 else "RGB",
            "reading": reading._asdict(),
            "decoding": _decoding(reading),
            "steps": list(_steps(config, wanted)),
            "normalization": "(pixel * scale - mean) / std, in float32",
        },
    }


def _decoding(reading: pixels.Reading) -> dict[str, str]:
    """The reading in words, for someone who repeats it in another language."""
    deep = "round(255 * (value - black) / (white - black)), clipped to 0..255, with NaN as black"
    if reading.intensity_range is None:
        deep += ". Black is 0 and white 65535, or for floats the first of 1, 255, 65535 that none exceeds"
        deep += "" if reading.follows_tags else ". 16-bit colour keeps its upper 8 bits"
    tiff_tags = "WhiteIsZero is inverted, and GDAL_NODATA is black"
    page = f"page {reading.page}, counted from 0" if reading.page else "the first"
    background = "white" if reading.background in (None, 255) else f"the grey level {reading.background}"
    return {
        "page": f"{page}, at full size, with no colour profile applied",
        "exif_orientation": "applied",
        "tiff": tiff_tags if reading.follows_tags else "as Pillow reads it",
        "bands": f"{list(reading.bands)}, counted from 0" if reading.bands else "the declared colours",
        "deeper_than_8_bits": f"with intensity_range as [black, white]: {deep}",
        "transparency": "ignored" if reading.bands else f"composited on {background}",
        "grey_from_colour": "(19595 * R + 38470 * G + 7471 * B + 32768) >> 16",
        "colour_from_grey": "repeated in each channel",
    }


def _steps(config: TrainConfig, wanted: Preprocessing) -> Iterator[dict[str, Any]]:
    """Each acts on 8-bit pixels. `size` is [height, width], and H and W are those of the step's input."""
    size = wanted.size
    for step in ending_at_size(config.data.eval_transforms):
        if isinstance(step, CustomTransform):
            yield {"op": "custom", "_target_": step._target_, "args": to_plain(step.args)}
            continue
        assert isinstance(step, Resize | Letterbox | CenterCrop)
        resampling = {
            "filter": step.interpolation,
            "antialias": step.interpolation != "nearest",
            "as_in": "Pillow's Image.resize, on 8-bit pixels",
        }
        if isinstance(step, Resize):
            yield {"op": "resize", "size": size, **resampling}
            continue
        if isinstance(step, Letterbox):
            fill = Steps(size, wanted.mean).fill
            yield {"op": "letterbox", "size": size, "fill": fill, "rule": _LETTERBOXED, **resampling}
            continue
        yield {
            "op": "limit_aspect_ratio",
            "most": LONGEST_ASPECT,
            "rule": f"crop the longer side to at most `most` times the shorter: {_CENTRED}",
        }
        yield {
            "op": "resize_to_cover",
            "size": size_before_crop(size, step.fraction),
            "rounding": "floor",
            "rule": "to max(height, floor(width * H / W)) rows and max(width, floor(height * W / H)) columns",
            **resampling,
        }
        yield {"op": "center_crop", "size": size, "rounding": "half_to_even", "rule": _CENTRED}


def write_script(path: Path) -> None:
    """standalone.py, with the source of the decoding modules in the place of its imports of them."""
    sources = (inspect.getsource(module) for module in (pixels, headers, tiff, files))
    decoding = "\n\n".join(_OWN_IMPORTS.sub("", source) for source in sources)
    start, end = _OWN_IMPORTS.split(Path(__file__).with_name("standalone.py").read_text("utf-8"))
    with replacing(path) as scratch:
        scratch.write_bytes(f"{start}{decoding}\n{end}".encode())
