"""Converts one model of the Arch section."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainer.config.schema import Count
from trainer.models.paddleclas import catalogue
from trainer.paddleclas import weights
from trainer.paddleclas.architecture_options import translate_option
from trainer.paddleclas.draft import Draft, group_option
from trainer.paddleclas.ledger import Section
from trainer.paddleclas.source import literal
from trainer.runtime.errors import UserError, suggest

_LIBRARIES = ("timm", "torchvision")
_NAMED = (*_LIBRARIES, "paddleclas")
_NO_EFFECT = {
    "data_format": "train.channels_last chooses the layout",
    "infer_add_softmax": "infer gives probabilities, and export logits",
    "infer_output_key": "the model has one output",
}


@dataclass(frozen=True)
class Replacement:
    """A model that the user names. With `only_if_missing`, it is used only where there is no counterpart."""

    source: str
    name: str
    only_if_missing: bool = False


@dataclass
class Model:
    """The model that the converted config will name."""

    architecture: str = ""  # PaddleClas's name, or empty if the user's replacement is used
    source: str = "timm"
    name: str = "unknown"
    matching_args: dict[str, Any] = field(default_factory=dict)  # make the library's model PaddleClas's
    no_l2: Sequence[str] = ()  # Optimizer.regularizer skips these parameters. AdamW's decay does not.
    args: dict[str, Any] = field(default_factory=dict)  # come from the config's Arch section
    lr_multipliers: tuple[tuple[str, float], ...] = ()
    classes: int | None = None
    weights: str | bool = False  # the value of model.pretrained
    legacy_norm: bool = False  # The config's architecture has Paddle's older kind of batch norm.


def replacement_named(text: str, config_dir: Path, only_if_missing: bool) -> Replacement:
    """`text` is timm:NAME, torchvision:NAME, a preset of `model=`, or a name in either library."""
    presets = {path.stem for path in (config_dir / "model").glob("[!_]*.yaml")}
    presets -= {*_NAMED, "transformers", "custom"}
    if text in presets:
        preset = group_option(config_dir, "model", text)
        return Replacement(preset["source"], preset.get("name", text), only_if_missing)
    source, _, name = text.rpartition(":")
    if source == "paddleclas":
        catalogue.require_exact(name, "model")
        return Replacement(source, name, only_if_missing)
    if source not in ("", *_LIBRARIES):
        raise UserError(f"model: expected timm:NAME, torchvision:NAME or paddleclas:NAME, got {text!r}.")
    known: list[str] = []
    for library in [source] if source else _LIBRARIES:
        known += _model_names(library)
        if name.partition(".")[0] in known:
            return Replacement(library, name, only_if_missing)
    raise UserError(
        f"model: {name!r} is not in {source or 'timm or torchvision'}.{suggest(name, set(known))}"
    )


def _model_names(library: str) -> list[str]:
    import timm
    from torchvision import models

    return timm.list_models() if library == "timm" else models.list_models(models)


def convert_model(section: Section, replacement: Replacement | None, with_weights: bool = True) -> Model:
    """The model that a section names. Without `with_weights`, the caller must deal with `pretrained`."""
    name = section.need("name", str, "")
    if name == "RecModel" or "Head" in section:
        note = "a backbone with a neck and head is a model for retrieval or recognition, not a classifier"
        section.refuse(None, f"{name}: {note}", cause="a retrieval or recognition model")
        return Model()
    counterpart = catalogue.rows().get(name)
    if replacement and not (counterpart and replacement.only_if_missing):
        model = Model("", replacement.source, replacement.name)
        section.approximate("name", f"{replacement.name} replaces {name}, as you asked")
    elif counterpart:
        model = Model(name, counterpart.source, counterpart.library_name, dict(counterpart.args))
        model.no_l2, model.lr_multipliers = counterpart.no_l2, tuple(counterpart.lr_multipliers.items())
        # Without timm's zeros, the first steps at a recipe's full rate overflow float16 on small batches.
        if model.matching_args.pop("zero_init_last", True) is False and with_weights:
            note = "timm starts residual branches at zero; +model.args.zero_init_last=false undoes that"
            section.approximate("name", note)
        if catalogue.is_exact(name):
            model.source, model.name, model.matching_args = "paddleclas", name, {}
        elif counterpart.difference:
            near = f"{counterpart.source}'s {counterpart.library_name} is a near match for {name}"
            section.approximate("name", f"{near}. {counterpart.difference.removesuffix('.')}")
    else:
        model = Model()
        if name:
            # Names that differ by a digit are other models, so only a change of case counts as a typo.
            typo = suggest(name, (each for each in catalogue.rows() if each.lower() == name.lower()), 0)
            way_out = f"{typo} Name a replacement, such as model=timm:resnet50"
            note = f"{name} has no counterpart in timm or torchvision.{way_out}"
            section.refuse("name", note, cause="an architecture with no counterpart")
    model.classes = section.get("class_num", Count)
    model.legacy_norm = counterpart is not None and counterpart.legacy_norm
    given = weights.named_by(section, name)
    if with_weights and given is not None:
        model.weights = carried_weights(section, "pretrained", given, model)
    if section.get("input_image_channel", Count, 3) != 3:
        note = "images have three channels here; PaddleClas pads them with a fourth of zeros, for speed"
        section.no_effect("input_image_channel", note)
    for key, note in _NO_EFFECT.items():
        section.no_effect(key, note)
    _options(section, name, model)
    return model


def _options(section: Section, name: str, model: Model) -> None:
    for key in section.unread():
        if key == "use_ml_decoder":
            if section.get(key, bool):
                section.refuse(key, "the ML-Decoder head has no counterpart")
        elif not model.architecture:
            section.approximate(key, f"it is an option of {name}; +model.args.KEY=VALUE sets the new model's")
        else:
            option = translate_option(name, str(key), literal(section.values[key]))
            model.args |= option.args
            model.lr_multipliers += option.lr_multipliers
            note = option.note.removesuffix(".")
            match option.fate:
                case "converted":
                    section.get(key, Any)
                case "approximated":
                    section.approximate(key, note)
                case "no_effect":
                    section.no_effect(key, note)
                case "refused":
                    section.refuse(key, note)


def carried_weights(section: Section, key: str, given: str, model: Model) -> str | bool:
    """The value of `model.pretrained`. Without such weights at hand, it is one at which training stops."""
    way_out = "add model.pretrained=FILE"
    if model.source != "paddleclas":
        which = f" ({given})" if given else ""
        cause = f"Paddle weights{which} do not load into {model.name}, which is not PaddleClas's own model"
        if _has_library_weights(model):
            if literal(section.values.get(key)) is True:
                section.approximate(key, f"{cause}, so {model.source}'s published weights are taken")
                return True
            way_out = f"add model.pretrained=true for {model.source}'s weights, or model.pretrained=FILE"
    elif not given:
        cause = f"PaddleClas publishes no weights for {model.name}"
    elif path := weights.local_file(section, key, given):
        return path
    else:
        cause = "weights are not fetched for you"
        way_out = f"download {given} and add model.pretrained={weights.file_name(given)}"
    section.approximate(key, f"{cause}. Before you train, {way_out}. For none, add model.pretrained=false")
    return weights.with_suffix(given) if given else True


def _has_library_weights(model: Model) -> bool:
    if {"layers", "cardinality"} & set(model.matching_args):
        return False  # These arguments change the shapes, so the library's weights no longer fit.
    if model.source != "timm" or model.name == "unknown":
        return model.source == "torchvision"
    import timm

    return timm.is_model_pretrained(model.name)


def write_model(model: Model, draft: Draft) -> None:
    draft.choose("model", model.source)
    draft.set("model", pretrained=model.weights)
    if model.source in _NAMED:
        draft.set("model", name=model.name, args=model.args)
        if matching := {key: value for key, value in model.matching_args.items() if key not in model.args}:
            draft.set("model", args_for={model.name: matching})


def takes_one_size(model: Model) -> bool:
    if model.source == "paddleclas":
        return catalogue.families()[catalogue.rows()[model.name].family].one_size
    if model.source != "timm":
        return model.name.startswith(("vit_", "maxvit"))
    import timm

    card = timm.get_pretrained_cfg(model.name.partition(".")[0]) if model.name != "unknown" else None
    return bool(card and card.fixed_input_size)
