"""Finds out what a set of weights was trained on, from the library that published or saved it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_type_hints

from trainer.config.model import LibraryModel, ModelConfig, TransformersModel
from trainer.config.schema import convert
from trainer.config.transforms import CenterCrop, EvalSteps, Interpolation, Letterbox, Transform
from trainer.data.images import UNDECIDED, Reading
from trainer.models import hugging_face, image_processors
from trainer.models.fitting import Size
from trainer.models.paddleclas import catalogue
from trainer.runtime import clock
from trainer.runtime.errors import UserError, first_line

Statistics = tuple[tuple[float, ...], tuple[float, ...]]

# timm and transformers save their weights under these names, beside a config.json.
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class Card:
    """What gives a set of weights its meaning. Whatever is not known is None."""

    origin: str
    statistics: Statistics | None = None  # the mean and std
    size: Size | None = None
    channels: int | None = None
    eval_transforms: EvalSteps | None = None
    classes: list[str] | None = None
    model: ModelConfig | None = None
    folder: Path | None = None  # where timm or transformers saved the weights
    is_ours: bool = False  # The weights are those of an ampclas run, or of its export.
    reading: Reading = UNDECIDED
    train_transforms: tuple[Transform, ...] | None = None

    @property
    def file(self) -> Path | None:
        """The file in `folder` that holds all the weights."""
        files = [self.folder / name for name in WEIGHT_FILES] if self.folder else []
        return next(filter(Path.is_file, files), None)


def saved_folder(path: Path) -> Path | None:
    """The folder that timm or transformers saved, if `path` is such a folder or the weights in one."""
    folder = path.parent if path.name in WEIGHT_FILES else path
    is_a_run = (path / "checkpoints").is_dir()
    return folder if not is_a_run and (folder / "config.json").is_file() else None


def of_folder(folder: Path, key: str) -> Card | None:
    """None if the folder's config.json is neither timm's nor transformers'."""
    try:
        saved = json.loads((folder / "config.json").read_bytes())
        if "architecture" in saved and ("pretrained_cfg" in saved or "input_size" in saved):
            return _of_timm_folder(folder, saved)
        if "model_type" in saved:
            return _of_transformers(TransformersModel(name=str(folder)), key)
    except UserError:
        raise
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise UserError(f"{key}: cannot read the settings in {folder} ({first_line(error)}).") from None
    return None


@clock.downloading()
def of_published(config: ModelConfig, key: str) -> Card:
    """The card of the weights that `pretrained=true` stands for. `key` is the model's section."""
    if isinstance(config, TransformersModel):
        return replace(_of_transformers(config, key), model=None)
    if config.source == "paddleclas":
        return Card(config.title, catalogue.statistics(config.title))
    if config.source == "torchvision":
        return _of_torchvision(config.title)
    if not isinstance(config, LibraryModel):
        return Card(config.title)
    if config.name.startswith("local-dir:"):
        card = of_folder(Path(config.name.removeprefix("local-dir:")), f"{key}.name")
        return replace(card, model=None) if card else Card(config.name)
    return _of_timm(f"timm's {config.name}", _timm_settings(config, key))


def of_bare_file(path: Path, config: ModelConfig, key: str) -> Card:
    """A file says nothing of its weights, so they are taken to be normalised as the published ones are."""
    if isinstance(config, TransformersModel):
        processor = hugging_face.processor_of(config)
        return Card(str(path), image_processors.statistics(processor) if processor else None)
    published = of_published(config, key)
    # A name with a tag, such as resnet18.a1_in1k, says which published weights the file holds.
    if config.source == "timm" and "." in config.title and ":" not in config.title:
        return replace(published, origin=str(path))
    return Card(str(path), published.statistics)


def _timm_settings(config: LibraryModel, key: str) -> dict[str, Any]:
    from timm import models

    try:
        source, name = models.parse_model_name(config.name)
        if source == "hf-hub":
            settings = models.load_model_config_from_hf(name, config.args.get("cache_dir"))[0]
        else:
            current = models.get_deprecated_models().get(name) or name
            settings = (models.get_pretrained_cfg(current) or models.PretrainedCfg()).to_dict()
    except Exception as error:  # The hub's client has errors of its own.
        raise UserError(
            f"{key}.name: timm cannot read {config.name} ({hugging_face.why_not_fetched(error)}). A model "
            "that transformers saved needs model=transformers, and no prefix."
        ) from None
    return settings | config.args.get("pretrained_cfg_overlay", {})


def _of_timm(origin: str, settings: Mapping[str, Any]) -> Card:
    from timm.models import PretrainedCfg

    settings = PretrainedCfg().to_dict() | {name: value for name, value in settings.items() if value}
    channels, height, width = settings["input_size"]
    interpolation = convert(Interpolation, settings["interpolation"], f"{origin}: interpolation")
    fraction, mode = min(1.0, settings["crop_pct"]), settings["crop_mode"]
    steps: EvalSteps = image_processors.evaluation_steps(fraction, interpolation, mode == "squash")
    if mode == "border" and fraction == 1:
        steps = (Letterbox(interpolation=interpolation),)
    names = settings.get("label_names")
    if isinstance(names, dict):
        names = [names[index] for index in sorted(names, key=int)]
    return Card(
        origin,
        (tuple(settings["mean"]), tuple(settings["std"])),
        (height, width),
        channels,
        steps,
        list(map(str, names)) if names else None,
    )


def _of_timm_folder(folder: Path, saved: dict[str, Any]) -> Card:
    settings = saved.get("pretrained_cfg", saved)
    names = saved.get("label_names") or settings.get("label_names") or settings.get("labels")
    model = LibraryModel(source="timm", name=saved["architecture"], args=saved.get("model_args") or {})
    card = replace(_of_timm(str(folder), settings | {"label_names": names}), model=model, folder=folder)
    card = replace(card, channels=model.args.get("in_chans", card.channels))
    # Our own export also describes what timm's card has no place for.
    path = folder / "model.json"
    described = json.loads(path.read_bytes()) if path.is_file() else {}
    if "preprocessing" not in described:
        return card
    ours = described["preprocessing"]
    return replace(
        card,
        is_ours=True,
        eval_transforms=convert(EvalSteps, ours["transforms"], str(path)),
        reading=_reading_in(ours, str(path)),
    )


def _reading_in(preprocessing: dict[str, Any], origin: str) -> Reading:
    """An export of an earlier release records only the range."""
    earlier = {"intensity_range": preprocessing.get("intensity_range"), "decoding": "pillow"}
    saved, kinds = preprocessing.get("reading", earlier), get_type_hints(Reading)
    return Reading(**{key: convert(kind, saved.get(key), origin) for key, kind in kinds.items()})


def _of_torchvision(name: str) -> Card:
    from torchvision import models

    transform = models.get_model_weights(name).DEFAULT.transforms()
    statistics = tuple(transform.mean), tuple(transform.std)
    if name in ("googlenet", "inception_v3"):
        # These two convert their input to this normalisation only with `transform_input`, which is off.
        statistics = (0.5,) * 3, (0.5,) * 3
    side = transform.crop_size[0]
    crop = CenterCrop(fraction=side / transform.resize_size[0], interpolation=transform.interpolation.value)
    return Card(f"torchvision's {name}", statistics, (side, side), 3, (crop,))


def _of_transformers(config: TransformersModel, key: str) -> Card:
    folder = Path(config.name).expanduser()
    card = Card(
        config.name,
        classes=hugging_face.class_names(config, key),
        model=config,
        folder=folder if folder.is_dir() else None,
    )
    if (processor := hugging_face.processor_of(config)) is None:
        return card
    size, steps = image_processors.geometry(processor)
    return replace(card, statistics=image_processors.statistics(processor), size=size, eval_transforms=steps)
