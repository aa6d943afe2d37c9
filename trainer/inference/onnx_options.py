"""`opset` and `input=image`: each changes a written ONNX file, which is then checked again."""

import contextlib
import copy
import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.version_converter
import torch
from PIL import Image

from trainer.config.after_training import ExportConfig
from trainer.config.train import TrainConfig
from trainer.data.images import from_pixels, mode_for
from trainer.data.sources import sample_of
from trainer.data.transforms.pipeline import Pipeline
from trainer.evaluation.tally import probabilities
from trainer.inference import description, exporting, image_input
from trainer.inference.sessions import open_session
from trainer.models.classifier import Classifier
from trainer.runs.opening import SavedRun
from trainer.runtime.errors import UserError, first_line

log = logging.getLogger(__name__)

_OLDEST_OPSET = 7  # that onnxruntime runs
# torch sets these attributes, which came in opset 14. Neither matters in evaluation.
_NEEDLESS = ("allowzero", "training_mode")
_HIDDEN = "hidden"  # a domain, whose operators the converter leaves alone
_EXAMPLES = 16
_LARGEST_DIFFERENCE = 0.02  # between two scores


class Example(NamedTuple):
    pixels: np.ndarray  # [row, column, channel]
    prepared: np.ndarray  # as the network takes it
    scores: np.ndarray  # the predictor's


def require_possible(request: ExportConfig, run: SavedRun) -> None:
    newest = onnx.defs.onnx_opset_version()
    if request.opset and not _OLDEST_OPSET <= request.opset <= newest:
        raise UserError(f"opset: expected a number from {_OLDEST_OPSET} to {newest}, got {request.opset}.")
    if request.input == "image":
        image_input.require_standard(description.describe(run)["preprocessing"]["steps"], request.opset)
        if span := run.config.data.intensity_range:
            log.warning(
                f"input=image takes 8-bit pixels, so map deep images from {list(span)} to 0..255 first. "
                "predict.py does that."
            )


@torch.no_grad()
def examples(run: SavedRun, classifier: Classifier) -> list[Example]:
    pipeline, found = Pipeline(run.config.data.eval_transforms, run.preprocessing), []
    for image in _validation_images(run) or _made_up_images(run.preprocessing.channels):
        pixels = torch.from_numpy(np.atleast_3d(np.array(pipeline.transform(image)))).permute(2, 0, 1)[None]
        scores = probabilities(classifier(pixels), run.config)[0].numpy()
        found.append(Example(np.atleast_3d(np.asarray(image)), classifier.normalize(pixels).numpy(), scores))
    return found


def _validation_images(run: SavedRun) -> list[Image.Image]:
    found, mode = [], mode_for(run.preprocessing.channels)
    with contextlib.suppress(UserError):  # An export does not need the run's data.
        images = run.images("val")
        found = [images.image(index).convert(mode) for index in sample_of(len(images), _EXAMPLES)]
    if not found:
        log.info("The run's images are not at hand, so input=image is checked on made-up ones.")
    return found


def _made_up_images(channels: int) -> list[Image.Image]:
    """Smooth blots of several sizes and shapes."""
    generator = np.random.default_rng(0)
    blots = (from_pixels(generator.integers(256, size=(12, 12, channels), dtype=np.uint8)) for _ in range(4))
    sizes = ((500, 375), (333, 499), (97, 98), (1200, 300))
    return [each.resize(size, Image.Resampling.BICUBIC) for each, size in zip(blots, sizes, strict=True)]


def apply(
    path: Path, request: ExportConfig, config: TrainConfig, about: dict[str, Any], checked: list[Example]
) -> dict[str, Any]:
    """Rewrites the file, whose model.json is `about`. Returns what to add to that."""
    if request.opset:
        _convert(path, request.opset, about["preprocessing"])
    if request.input != "image":
        return {}
    is_exact = not request.quantize and about["amp"]["level"] == "O0"
    # Fewer bits have their own budget, so the network that has them is what the whole file must agree with.
    expected = [each.scores for each in checked] if is_exact else _scores_of(path, checked, config)
    model = onnx.load(path, load_external_data=False)
    image_input.wrap(model, about)
    _save(model, path)
    session = open_session(path)
    actual = [session.run(["scores"], {"image": each.pixels})[0] for each in checked]
    difference, other = (
        float(np.abs(np.subtract(actual, expected)).max()),
        "predictor" if is_exact else "network",
    )
    if not difference <= _LARGEST_DIFFERENCE:
        raise UserError(
            f"input=image: a score differs from the {other}'s by {difference:.3g}, so the file was not kept. "
            "This model reacts to the rounding of single pixels. Leave out input=image, and use predict.py."
        )
    log.info(
        f"On {len(checked)} whole images, the file's scores are within {difference:.1e} of the {other}'s."
    )
    return {"image_input": {"checked_images": len(checked), "largest_difference": difference}}


def _scores_of(path: Path, checked: list[Example], config: TrainConfig) -> list[np.ndarray]:
    session = open_session(path)
    outputs = np.concatenate([session.run(None, {"images": each.prepared})[0] for each in checked])
    return list(probabilities(torch.from_numpy(outputs), config).numpy())


def _convert(path: Path, opset: int, wanted: dict[str, Any]) -> None:
    images = {
        "images": np.random.default_rng(0).standard_normal((2, wanted["channels"], *wanted["size"]), "f")
    }
    expected = open_session(path).run(None, images)[0]
    model = onnx.load(path, load_external_data=False)
    try:
        model = _converted(model, opset)
    except RuntimeError as error:
        raise UserError(f"opset={opset}: {_what_is_newer(model, opset, error)}") from None
    model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    try:
        _save(model, path)
        actual = open_session(path).run(None, images)[0]
    except Exception as error:  # The checker and the runtime each have errors of their own.
        raise UserError(f"opset={opset}: this model does not run with it ({first_line(error)}).") from None
    exporting.compare(torch.from_numpy(actual), torch.from_numpy(expected))


def _converted(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    if _opset_of(model) == opset:
        return model
    model = copy.deepcopy(model)
    model.opset_import.append(onnx.helper.make_opsetid(_HIDDEN, 1))
    for node in model.graph.node:
        for attribute in [each for each in node.attribute if each.name in _NEEDLESS]:
            node.attribute.remove(attribute)
        # The converter has no rule for this one, although its later versions only allow more dtypes.
        if node.op_type == "BatchNormalization":
            node.domain = _HIDDEN
    model = onnx.version_converter.convert_version(model, opset)
    model.opset_import.remove(onnx.helper.make_opsetid(_HIDDEN, 1))
    for node in model.graph.node:
        node.domain = node.domain.removeprefix(_HIDDEN)
    return model


def _opset_of(model: onnx.ModelProto) -> int:
    return next(each.version for each in model.opset_import if not each.domain)


def _what_is_newer(model: onnx.ModelProto, opset: int, error: Exception) -> str:
    named = sorted({node.op_type for node in model.graph.node if node.op_type in str(error)}, key=len)
    for newer in range(opset + 1, _opset_of(model) + 1) if named else ():
        with contextlib.suppress(RuntimeError):
            _converted(model, newer)
            return f"that is too old for this model's {named[-1]}. The model needs opset {newer} or newer."
    return f"this model cannot be converted to it ({first_line(error)})."


def _save(model: onnx.ModelProto, path: Path) -> None:
    path.write_bytes(model.SerializeToString())
    onnx.checker.check_model(path, full_check=True)
