"""Classifies images with the model.onnx and model.json beside it. Needs onnxruntime, numpy and Pillow.

python predict.py IMAGE_OR_FOLDER ...    prints a line of JSON for each image
from predict import Model; Model().predict(["a.jpg"])
"""

import contextlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

# If model.json has a custom step, add it here: {"pkg.f": pkg.f}. pkg.f(**args) must return the step.
CUSTOM_STEPS: dict[str, Callable[..., Callable[[Image.Image], Image.Image]]] = {}
EXTENSIONS = ".jpg .jpeg .jpe .jfif .png .bmp .gif .webp .avif .tif .tiff .ppm .pgm .pbm .pnm".split()


class Model:
    def __init__(self, folder: str | Path = Path(__file__).parent) -> None:
        self.about = json.loads(Path(folder, "model.json").read_text("utf-8"))
        self.wanted = self.about["preprocessing"]
        steps = [step for step in self.wanted["steps"] if step["op"] == "custom"]
        if missing := [step["_target_"] for step in steps if step["_target_"] not in CUSTOM_STEPS]:
            raise SystemExit(f"This model needs {', '.join(missing)}. Add it to CUSTOM_STEPS in {__file__}.")
        graph = Path(folder, "model.onnx")
        self.session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])

    def preprocess(self, path: str | Path) -> np.ndarray:
        """Normalised float32 [channels, height, width]."""
        image = read(path, self.wanted["channel_order"], self.wanted["intensity_range"])
        for step in self.wanted["steps"]:
            image = apply(step, image)
        mean, std = (np.array(self.wanted[key], np.float32) for key in ("mean", "std"))
        return ((np.atleast_3d(np.asarray(image, np.float32)) / 255 - mean) / std).transpose(2, 0, 1)

    def scores(self, path: str | Path) -> np.ndarray:
        """The image's score for each class, in class order."""
        output = self.session.run(None, {"images": self.preprocess(path)[None]})[0][0].astype(np.float64)
        if self.about["activation"] == "softmax":
            return np.exp(output - np.logaddexp.reduce(output))
        return np.exp(-np.logaddexp(0, -output)) if self.about["activation"] == "sigmoid" else output

    def labels_of(self, scores: np.ndarray) -> list[int]:
        """The predicted classes, best first."""
        kept = scores >= (self.about["thresholds"] or self.about["threshold"])
        if (positive := self.about["positive_class"]) is not None:  # Of two classes, this one decides.
            kept[1 - positive] = not kept[positive]
        best = np.argsort(-scores, kind="stable")
        return best[kept[best]][: self.about["top_k"]].tolist()

    def predict(self, paths: Iterable[str | Path]) -> list[dict[str, Any]]:
        records = []
        for path in paths:
            if np.isnan(scores := self.scores(path)).any():
                raise ValueError("the model's output overflowed")
            labels = self.labels_of(scores)
            names = [self.about["classes"][label] for label in labels]
            records.append({"path": str(path), "labels": names, "scores": scores[labels].tolist()})
        return records


def read(path: str | Path, mode: str, intensities: list[float] | None) -> Image.Image:
    """The picture as a viewer shows it: upright, in 8 bits, and on white where it is transparent."""
    Image.init()
    image: Any
    # EPS is a program, which Pillow would hand to Ghostscript.
    with Image.open(path, formats=[name for name in Image.ID if name != "EPS"]) as image:
        tags = getattr(image, "tag_v2", {})  # In a TIFF, 284 is the layout and 258 the bits of each channel.
        if image.mode in ("RGB", "RGBA") and tags.get(284) == 2 and 16 in tags.get(258, ()):
            raise ValueError("its 16-bit colour is stored plane by plane, which Pillow misreads")
        raw = image.tile[0][3] if image.tile and image.mode in ("RGB", "RGBA") else ""
        raw = str(raw[0] if isinstance(raw, tuple) else raw)
        if intensities and raw.endswith((";16B", ";16L", ";16N")):
            values = lower_bytes(path, raw) | np.asarray(image).astype(np.uint16) << 8
            require_same_scale(values, *intensities)
            exif, image = image.getexif(), scaled(values, *intensities)
            image.getexif().update(exif)
        image.load()
        with contextlib.suppress(Exception):  # Damaged EXIF data does not spoil the picture.
            ImageOps.exif_transpose(image, in_place=True)
    if image.mode[0] in "IF":
        values = np.asarray(image)
        if intensities:
            require_same_scale(values, *intensities)
        tops = [top for top in (1, 255) if image.mode == "F" and np.nan_to_num(values).max() <= top]
        image = scaled(values, *(intensities or (0, min([*tops, 65535]))))
    return opaque(image, mode)


def lower_bytes(path: str | Path, raw: str) -> np.ndarray:
    """Pillow keeps the upper byte of 16-bit colour. Told the other byte order, it keeps the lower."""
    swapped = "RGBA" if raw.startswith("LA") else raw[:-1] + ("L" if raw[-1] == "B" else "B")
    image: Any
    with Image.open(path) as image:
        for index, tile in enumerate(image.tile):
            changed = (*tile[:3], (swapped, *tile[3][1:]) if isinstance(tile[3], tuple) else swapped)
            image.tile[index] = getattr(tile, "_make", tuple)(changed)
        return np.asarray(image)[..., [1, 1, 1, 3]] if raw.startswith("LA") else np.asarray(image)


def require_same_scale(values: np.ndarray, black: float, white: float) -> None:
    """Refuses fractions where the model was trained on a sensor's counts, and the reverse."""
    finite = values[np.isfinite(values)].astype(np.float64)
    reach, expected = np.abs(finite).max(initial=0), max(abs(black), abs(white))
    if expected >= 64 and values.dtype.kind == "f" and reach < 4:
        differs = 0 < reach <= 1 or (finite % 1).any()
    else:
        differs = expected < 4 and finite.max(initial=0) >= 64 and not (finite % 1).any()
    if differs:
        raise ValueError(
            f"its values run from {finite.min():g} to {finite.max():g}, but the model needs values on the "
            f"scale of [{black:g}, {white:g}]"
        )


def scaled(values: np.ndarray, black: float, white: float) -> Image.Image:
    levels = (np.nan_to_num(values.astype(np.float32), nan=black) - black) / ((white - black) / 255)
    if values.shape[2:] == (4,):
        levels[..., 3] = values[..., 3] / 257
    return Image.fromarray(levels.clip(0, 255).round().astype(np.uint8))


def opaque(image: Image.Image, mode: str) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)


def from_environment(value: Any) -> Any:
    """A custom step's arguments, with a variable's value where model.json has <env ${oc.env:NAME}>."""
    if isinstance(value, dict):
        return {name: from_environment(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(from_environment, value))
    if isinstance(value, str) and value.startswith("<env "):
        return re.sub(r"\$\{oc\.env:(\w+)[^}]*\}", lambda found: os.environ[found[1]], value[5:-1])
    return value


def apply(step: dict[str, Any], image: Image.Image) -> Image.Image:
    if step["op"] == "custom":
        result = CUSTOM_STEPS[step["_target_"]](**from_environment(step["args"]))(image)
        return result if result.mode == image.mode else opaque(result, image.mode)
    if step["op"] == "limit_aspect_ratio":
        height, width = (min(side, step["most"] * min(image.size)) for side in image.size[::-1])
    else:
        height, width = step["size"]
    if step["op"] in ("limit_aspect_ratio", "center_crop"):
        left = round((image.width - width) / 2)  # A half rounds to the even number.
        top = round((image.height - height) / 2)
        return image.crop((left, top, left + width, top + height))
    if step["op"] == "resize_to_cover":
        width, height = (
            max(width, height * image.width // image.height),
            max(height, width * image.height // image.width),
        )
    return image.resize((width, height), Image.Resampling[step["filter"].upper()])


def main(arguments: list[str]) -> int:
    model, failed = Model(), False
    for given in map(Path, arguments):
        below = (path for path in given.rglob("*") if path.suffix.lower() in EXTENSIONS)
        found = (path for path in below if "/." not in f"/{path.relative_to(given).as_posix()}")  # not hidden
        for path in sorted(found) if given.is_dir() else [given]:
            try:
                (record,) = model.predict([path])
            except Exception as error:  # One bad file should cost the rest nothing.
                record, failed = {"path": str(path), "labels": [], "scores": [], "error": str(error)}, True
            print(json.dumps(record))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if sys.argv[1:] else __doc__)
