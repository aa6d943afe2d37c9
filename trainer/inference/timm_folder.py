"""Writes a model as a folder that timm loads by itself, and keeps it only if timm then agrees."""

import logging
import math
from pathlib import Path
from typing import Any

import numpy as np
import timm
import timm.data
import torch

from trainer.config.model import LibraryModel
from trainer.config.registry import Target, within
from trainer.config.schema import to_plain
from trainer.config.transforms import CenterCrop, Letterbox, Resize
from trainer.data.images import from_pixels
from trainer.data.transforms.image_steps import size_before_crop
from trainer.data.transforms.pipeline import Pipeline, ending_at_size
from trainer.inference.exporting import compare
from trainer.models.classifier import Classifier
from trainer.models.factory import logits_of
from trainer.models.libraries import args_to_save
from trainer.runs import withheld
from trainer.runs.checkpoint import save_tensors
from trainer.runs.opening import SavedRun
from trainer.runtime.errors import UserError, first_line
from trainer.runtime.files import replacing_in, write_json

log = logging.getLogger(__name__)

# The others describe the published weights, or where to fetch them.
_OF_THE_ARCHITECTURE = ("fixed_input_size", "first_conv", "classifier", "license")
_CROP_MODES = {"resize": "squash", "letterbox": "border", "center_crop": "center"}


@torch.no_grad()
def export(classifier: Classifier, run: SavedRun, folder: Path) -> None:
    """Writes config.json and model.safetensors."""
    model: Any = classifier.model
    wanted, card, weights = run.preprocessing, model.pretrained_cfg, model.state_dict()
    if run.calibration:  # timm has no temperature, so it goes into the head.
        weights |= {name: value / run.calibration["temperature"] for name, value in classifier.head().items()}
    shipped = withheld.as_shipped(run.config).model
    assert isinstance(shipped, LibraryModel)
    if shipped.args.get("pooled_blocks"):
        raise UserError("format=timm: timm has no head for model.args.pooled_blocks. Use format=onnx or pt2.")
    config = {
        "architecture": card["architecture"],
        "num_classes": len(run.classes),
        "num_features": model.num_features,
        "label_names": run.classes,
        "model_args": {"in_chans": wanted.channels, **to_plain(args_to_save(shipped, model))},
        "pretrained_cfg": {key: card[key] for key in _OF_THE_ARCHITECTURE if key in card}
        | _preprocessing(run),
    }
    images = torch.randn(2, wanted.channels, *wanted.size, generator=torch.Generator().manual_seed(0))
    with replacing_in(folder) as scratch:
        write_json(scratch / "config.json", config)
        save_tensors(weights, scratch / "model.safetensors")
        try:
            loaded = timm.create_model(f"local-dir:{scratch}", pretrained=True).eval()
            output = logits_of(loaded(images))
        except Exception as error:  # Each architecture adapts its weights in its own way.
            raise UserError(
                f"format=timm: timm cannot load this model again ({first_line(error)})."
            ) from None
        compare(output, logits_of(model(images)))
    if not _prepares_alike(loaded, run):
        log.warning("timm's transform cannot repeat this run's preprocessing exactly. Follow model.json.")


def _preprocessing(run: SavedRun) -> dict[str, Any]:
    wanted, last = run.preprocessing, ending_at_size(run.config.data.eval_transforms)[-1]
    assert isinstance(last, Resize | Letterbox | CenterCrop)
    fraction = last.fraction if isinstance(last, CenterCrop) else 1.0
    if [math.floor(side / fraction) for side in wanted.size] != size_before_crop(wanted.size, fraction):
        fraction = min(wanted.size) / (min(wanted.size) / fraction + 1e-3)  # timm floors with no margin.
    return {
        "input_size": [wanted.channels, *wanted.size],
        "interpolation": last.interpolation,
        "crop_pct": fraction,
        "crop_mode": _CROP_MODES[last.name],
        "mean": wanted.mean,
        "std": wanted.std,
    }


def _prepares_alike(loaded: Any, run: SavedRun) -> bool:
    steps, wanted = run.config.data.eval_transforms, run.preprocessing
    if any(within(steps, Target)):
        return False
    theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(loaded), normalize=False)
    ours, generator = Pipeline(steps, wanted), np.random.default_rng(0)
    for size in ((375, 500), (499, 333), (97, 98)):
        image = from_pixels(generator.integers(256, size=(*size, wanted.channels), dtype=np.uint8))
        expected = np.atleast_3d(np.asarray(ours.transform(image)))
        if not np.array_equal(theirs(image).permute(1, 2, 0), expected):
            return False
    return True
