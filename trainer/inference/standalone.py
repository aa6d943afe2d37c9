"""Classifies images with the model.onnx and model.json beside it. Needs onnxruntime, numpy and Pillow.

TIFF files and 16-bit colour also need tifffile and imagecodecs, and HEIC files pi-heif.

python predict.py IMAGE_OR_FOLDER ...    prints a line of JSON for each image
from predict import Model; Model().predict(["a.jpg"])
"""

import json
import os
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image

from trainer.data.decoding.files import EXTENSIONS, decode
from trainer.data.decoding.pixels import Reading, shown

# If model.json has a custom step, add it here: {"pkg.f": pkg.f}. pkg.f(**args) must return the step.
CUSTOM_STEPS: dict[str, Callable[..., Callable[[Image.Image], Image.Image]]] = {}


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
        image = read(path, self.wanted)
        for step in self.wanted["steps"]:
            image = apply(step, image)
        mean, std = (np.array(self.wanted[key], np.float32) for key in ("mean", "std"))
        return ((np.atleast_3d(np.asarray(image, np.float32)) / 255 - mean) / std).transpose(2, 0, 1)

    def scores(self, path: str | Path) -> np.ndarray:
        """The image's score for each class, in class order."""
        return self._run(path)[0]

    def _run(self, path: str | Path) -> tuple[np.ndarray, dict[str, Any]]:
        """The scores, and from `export unknown=true` the `novelty` and whether the image is `unknown`."""
        # A file from `export input=image` holds the preprocessing and the activation.
        takes_pixels = self.session.get_inputs()[0].name == "image"
        if takes_pixels:
            given = {"image": np.atleast_3d(np.asarray(read(path, self.wanted)))}
        else:
            given = {"images": self.preprocess(path)[None]}
        output, *others = self.session.run(None, given)
        scores = output.reshape(-1).astype(np.float64)
        if not takes_pixels and self.about["activation"] == "softmax":
            scores = np.exp(scores - np.logaddexp.reduce(scores))
        elif not takes_pixels and self.about["activation"] == "sigmoid":
            scores = np.exp(-np.logaddexp(0, -scores))
        return scores, {name: each.item() for name, each in zip(("novelty", "unknown"), others, strict=False)}

    def labels_of(self, scores: np.ndarray) -> list[int]:
        """The predicted classes, best first."""
        kept = scores >= (self.about["thresholds"] or self.about["threshold"])
        best = np.argsort(-scores, kind="stable")
        if (positive := self.about["positive_class"]) is not None:  # This class's threshold alone decides.
            return [positive] if kept[positive] else best[best != positive][:1].tolist()
        return best[kept[best]][: self.about["top_k"]].tolist()

    def predict(self, paths: Iterable[str | Path]) -> list[dict[str, Any]]:
        records = []
        for path in paths:
            scores, novelty = self._run(path)
            if np.isnan(scores).any():
                raise ValueError("the model's output overflowed")
            labels = self.labels_of(scores)
            names = [self.about["classes"][label] for label in labels]
            records.append({"path": str(path), "labels": names, "scores": scores[labels].tolist(), **novelty})
        return records


def read(path: str | Path, wanted: dict[str, Any]) -> Image.Image:
    """The picture as the run read its own. `wanted` is the `preprocessing` of model.json."""
    reading = Reading(**wanted["reading"])
    return shown(decode(str(path), reading), wanted["channel_order"], reading, strict=True)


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
        return result if result.mode == image.mode else shown(result, image.mode, Reading())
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
    resampling = Image.Resampling[step["filter"].upper()]
    if step["op"] == "letterbox":
        factor = max(image.height / height, image.width / width)
        columns, rows = (max(1, round(side / factor)) for side in image.size)
        result = Image.new(image.mode, (width, height), tuple(step["fill"]))
        corner = (width - columns) // 2, (height - rows) // 2
        result.paste(image.resize((columns, rows), resampling), corner)
        return result
    return image.resize((width, height), resampling)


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
