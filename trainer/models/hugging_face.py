"""Image models of Hugging Face's transformers, by name or folder. Code in a repository is never run."""

import contextlib
import copy
import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainer.config.model import TransformersModel
from trainer.models import image_processors
from trainer.runtime import clock
from trainer.runtime.errors import UserError, first_line, require_extra, suggest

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


def under_current_names(model: nn.Module, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """`weights` for any model, with those of its transformers models named as the installed version does."""
    for prefix, part in _models_within(model, ""):
        inner = {name.removeprefix(prefix): weights[name] for name in weights if name.startswith(prefix)}
        outer = {name: value for name, value in weights.items() if not name.startswith(prefix)}
        weights = outer | {prefix + name: value for name, value in _as_loaded(part, inner).items()}
    return weights


def _models_within(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """The outermost models of transformers, with their prefixes. A model without one does not import it."""
    if type(module).__module__.startswith("transformers."):
        from transformers import PreTrainedModel

        if isinstance(module, PreTrainedModel):
            yield prefix, module
            return
    for name, child in module.named_children():
        yield from _models_within(child, f"{prefix}{name}.")


def _as_loaded(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """`weights`, renamed and rearranged as transformers does when it loads a file into this model."""
    own = model.state_dict()
    if weights.keys() <= own.keys() or own.keys() <= weights.keys():
        return weights
    with _quiet(), torch.random.fork_rng(devices=[]):
        loaded, report = type(model).from_pretrained(
            None,
            config=copy.deepcopy(model.config),
            state_dict=dict(weights),
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    misfits = {name for name, *_ in report["mismatched_keys"]}
    fresh = misfits | set(report["missing_keys"])
    renamed = {name: value for name, value in loaded.state_dict().items() if name not in fresh}
    # What transformers could not place stays, since it may be a head or a table that can still be fitted.
    inner = f"{model.base_model_prefix}."
    left = {inner + name if inner + name in misfits else name: value for name, value in weights.items()}
    return renamed | {name: left[name] for name in left if name in misfits | set(report["unexpected_keys"])}


def new_names(model: nn.Module, weights: dict[str, Tensor]) -> dict[str, str | None]:
    """The model's name for each of `weights` that an earlier transformers named otherwise.

    It is None for a tensor that has since been split up or joined with others.
    """
    if not any(_models_within(model, "")) or weights.keys() <= (own := model.state_dict()).keys():
        return {}
    # Each tensor is filled with its own number, which shows where it ends up.
    names = list(weights)
    marked = {name: torch.full_like(weights[name], number) for number, name in enumerate(names)}
    found: dict[str, str | None] = dict.fromkeys(names)
    for name, value in under_current_names(model, marked).items():
        old = names[int(value.max())]
        if name in own and value.shape == weights[old].shape:
            found[old] = name
    return {old: name for old, name in found.items() if old != name and old not in own}


def definition_of(config: TransformersModel, key: str) -> dict[str, Any]:
    """The model's config.json."""
    require_extra("transformers", f"{key}.source=transformers", "transformers")
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

    if (definition := config.definition.get(config.name)) is None:
        definition = _architecture(_settings(config, key))
        processor = processor_of(config)
        definition["reads_bgr"] = processor is not None and image_processors.reads_bgr(processor)
    if (kind := definition.get("model_type")) == "timm_wrapper":
        prefix = "local-dir" if Path(_location(config)).is_dir() else "hf-hub"
        raise UserError(f"{key}.name: that is a timm model. Use model=timm model.name={prefix}:{config.name}")
    if kind not in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES:
        raise UserError(
            f"{key}.name: {config.name} is a {kind} model, which transformers has no image classifier for."
        )
    return definition


@clock.downloading()
def _settings(config: TransformersModel, key: str) -> dict[str, Any]:
    require_extra("transformers", f"{key}.source=transformers", "transformers")
    from transformers import AutoConfig

    try:
        found = AutoConfig.from_pretrained(_location(config), trust_remote_code=False)
    except Exception as error:  # The hub's client has errors of its own.
        raise UserError(
            f"{key}.name: transformers cannot read {config.name!r} ({why_not_fetched(error)}). Give a name "
            "such as facebook/dinov2-small, or a folder that holds a config.json."
        ) from None
    return json.loads(found.to_json_string(use_diff=False))


def class_names(config: TransformersModel, key: str) -> list[str] | None:
    """The classes of the model's head, or None if they have only transformers' stand-in names."""
    labels = _settings(config, key).get("id2label") or {}
    names = [str(labels[index]) for index in sorted(labels, key=int)]
    return None if all(name.startswith("LABEL_") for name in names) else names


def why_not_fetched(error: BaseException) -> str:
    """The cause of a failed download, and what to do if the hub has denied access."""
    from huggingface_hub.errors import GatedRepoError, HfHubHTTPError

    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    cause: BaseException | None = error
    while cause:  # timm and transformers wrap the hub's errors in their own.
        if isinstance(cause, GatedRepoError):
            return f"the model is gated: accept its terms on its page on Hugging Face, and then {log_in}"
        if isinstance(cause, HfHubHTTPError) and cause.response.status_code in (401, 403):
            return f"the hub denies access: check the name, and for a private or gated model {log_in}"
        cause = cause.__cause__ or cause.__context__
    return first_line(error)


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

    if _settings(config, "model").get("quantization_config"):
        raise ValueError("they are quantised, and only floating-point weights can be trained")
    with _quiet():
        model, report = AutoModelForImageClassification.from_pretrained(
            _location(config), dtype=torch.float32, output_loading_info=True, trust_remote_code=False
        )
    return {name: value for name, value in model.state_dict().items() if name not in report["missing_keys"]}


def processor_of(config: TransformersModel) -> Any:
    """The model's image processor, or None."""
    from transformers import AutoImageProcessor

    try:
        with _quiet():
            return AutoImageProcessor.from_pretrained(_location(config), trust_remote_code=False)
    except (OSError, ValueError):
        return None


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silences transformers' progress bars and warnings. `load_matching` reports what was loaded."""
    from transformers.utils import logging

    verbosity, shows_progress = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if shows_progress:
            logging.enable_progress_bar()
