"""Image models of Hugging Face's transformers, by name or folder. Code in a repository is never run."""

import contextlib
import inspect
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from trainer.config.model import TransformersModel
from trainer.runtime.errors import UserError, first_line, require_extra, suggest

log = logging.getLogger(__name__)

_LABELS = ("id2label", "label2id", "num_labels")
# These settings choose how a model is loaded or run, and some would make transformers download code.
_NOT_ARCHITECTURE = ("auto_map", "quantization_config", "dtype", "torch_dtype", "return_dict", *_LABELS)


def transformers_model(config: TransformersModel, classes: int) -> nn.Module:
    """A model with fresh weights. A checkpoint keeps the model's `definition`, to build it again."""
    definition = definition_of(config, "model")
    import transformers

    try:
        settings = transformers.AutoConfig.for_model(**_architecture(definition), num_labels=classes)
        for name, value in config.args.items():
            if name not in (known := _architecture(settings.to_dict())):
                raise UserError(
                    f"model.args.{name}: {config.name} has no such setting.{suggest(name, known)}"
                )
            setattr(settings, name, value)
        settings.architectures = settings.architectures or []  # DeiT and LeViT fail if this is None.
        model = transformers.AutoModelForImageClassification.from_config(settings, trust_remote_code=False)
    except UserError:
        raise
    except Exception as error:  # Each model checks its settings in a way of its own.
        raise UserError(f"model: transformers cannot build {config.name} ({first_line(error)}).") from None
    model.definition = definition
    model.resamples_on_request = any(
        "interpolate_pos_encoding" in inspect.signature(kind.forward).parameters
        for kind in {type(module) for module in model.modules()}
    )
    model.register_forward_pre_hook(_as_it_takes_them, with_kwargs=True)
    return model


def _as_it_takes_them(model: Any, args: tuple[Tensor, ...], options: dict[str, Any]) -> Any:
    """A hook that lets the model take grey or RGB images of any size. Pickled models name this function."""
    images = args[0] if args else options.pop("pixel_values")
    settings = getattr(model.config, "vision_config", model.config)
    if images.shape[1] == 1:
        images = images.expand(-1, getattr(settings, "num_channels", 3), -1, -1)
    if getattr(model.config, "reads_bgr", False):
        images = images.flip(1)
    side = getattr(settings, "image_size", None)
    if tuple(images.shape[2:]) != (side, side) and model.resamples_on_request:
        options = {**options, "interpolate_pos_encoding": True}
    return (images, *args[1:]), options


def definition_of(config: TransformersModel, key: str) -> dict[str, Any]:
    """The model's config.json."""
    require_extra("transformers", f"{key}.source=transformers", "transformers")
    from transformers import AutoConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

    if (definition := config.definition.get(config.name)) is None:
        try:
            found = AutoConfig.from_pretrained(_location(config), trust_remote_code=False)
        except Exception as error:  # The hub's client has errors of its own.
            raise UserError(
                f"{key}.name: transformers cannot read {config.name!r} ({first_line(error)}). Give a name "
                "such as facebook/dinov2-small, or a folder that holds a config.json."
            ) from None
        definition = _architecture(json.loads(found.to_json_string(use_diff=False)))
        definition["reads_bgr"] = _is_bgr(_processed_colours(config))
    if (kind := definition.get("model_type")) == "timm_wrapper":
        prefix = "local-dir" if Path(_location(config)).is_dir() else "hf-hub"
        raise UserError(f"{key}.name: that is a timm model. Use model=timm model.name={prefix}:{config.name}")
    if kind not in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES:
        raise UserError(
            f"{key}.name: {config.name} is a {kind} model, which transformers has no image classifier for."
        )
    return definition


def _architecture(values: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _architecture(value) if isinstance(value, dict) else value
        for name, value in values.items()
        if not name.startswith("_") and not name.endswith("_implementation") and name not in _NOT_ARCHITECTURE
    }


def _location(config: TransformersModel) -> str:
    return str(Path(config.name).expanduser()) if config.name.startswith("~") else config.name


def published_weights(config: TransformersModel) -> dict[str, Tensor]:
    from transformers import AutoModelForImageClassification

    with _quiet():
        model, report = AutoModelForImageClassification.from_pretrained(
            _location(config), dtype=torch.float32, output_loading_info=True, trust_remote_code=False
        )
    return {name: value for name, value in model.state_dict().items() if name not in report["missing_keys"]}


def statistics(config: TransformersModel) -> tuple[tuple[float, ...], tuple[float, ...]] | None:
    """The mean and std of the model's image processor, in RGB order."""
    if (colours := _processed_colours(config)) is None:
        log.warning(
            f"{config.name} has no image processor to give a normalisation. Set data.mean and data.std."
        )
        return None
    black, white, _ = colours.flip(1) if _is_bgr(colours) else colours
    std = 1 / (white - black)
    return _rounded(-black * std), _rounded(std)


def _processed_colours(config: TransformersModel) -> Tensor | None:
    """The image processor's output for a black, a white and a red image, or None if there is no processor.

    Running the processor is more reliable than reading its settings, which combine in many ways.
    """
    from transformers import AutoImageProcessor

    try:
        with _quiet():
            processor = AutoImageProcessor.from_pretrained(_location(config), trust_remote_code=False)
    except (OSError, ValueError):
        return None
    plain = [Image.new("RGB", (256, 256), colour) for colour in ("black", "white", "red")]
    pixels = processor(plain, return_tensors="pt")["pixel_values"].double()
    return pixels[:, :, pixels.shape[2] // 2, pixels.shape[3] // 2]


def _is_bgr(colours: Tensor | None) -> bool:
    return colours is not None and int((colours[2] - colours[0]).argmax()) == 2


def _rounded(values: Tensor) -> tuple[float, ...]:
    return tuple(round(value, 6) + 0.0 for value in values.tolist())


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silences transformers' warning about a new head. `load_matching` reports what was loaded."""
    from transformers.utils import logging as transformers_logging

    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
