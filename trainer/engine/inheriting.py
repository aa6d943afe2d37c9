"""Gives a new run the settings that its pretrained weights were made with, where the user chose none."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from trainer.config.model import LibraryModel, ModelConfig
from trainer.config.registry import Target, within
from trainer.config.schema import flattened, parse, to_plain
from trainer.config.train import TrainConfig
from trainer.config.transforms import CenterCrop
from trainer.config.trust import Trust
from trainer.data import intensities, reading
from trainer.data.decoding.pixels import FEWEST_LEVELS
from trainer.data.images import Reading, reading_of
from trainer.data.sources import Images, sample_of
from trainer.data.transforms.pipeline import Preprocessing
from trainer.models import cards, pretrained
from trainer.models.cards import Card
from trainer.models.factory import require_known
from trainer.runs import migrations, withheld
from trainer.runs.checkpoint import is_checkpoint
from trainer.runs.opening import SavedRun, open_run
from trainer.runtime.errors import UserError

log = logging.getLogger(__name__)

Settings = dict[str, Any]  # plain values, by dotted key
IsChosen = Callable[[str], bool]  # whether the user has set a key

_NOT_ARCHITECTURE = ("pretrained", "freeze", "trial")
# The data decides the first two. The others would have a file fetched or unpickled.
_ARGS_NOT_TAKEN = ("num_classes", "in_chans", "pretrained", "checkpoint_path", "pretrained_cfg_overlay")
_SIZE_ARGS = ("img_size", "image_size", "input_size")
_IMAGES_SAMPLED = 32
_MOST_CLIPPED = 2 / 3  # the share of pixels that may lie above the range


def run_named_by(model: ModelConfig) -> Path | None:
    """The run, or the file of a run, that `pretrained` names."""
    if not isinstance(model.pretrained, str) or not model.pretrained:
        return None
    path = pretrained.file_of(model.pretrained)
    return path if (path.is_dir() and not cards.saved_folder(path)) or is_checkpoint(path) else None


def card_of(model: ModelConfig, key: str) -> Card:
    """The card of the weights that the model in the section `key` starts from."""
    pretrained.require_source(model, f"{key}.pretrained")
    if run := run_named_by(model):
        opened = open_run(run, f"{key}.pretrained", sections=())
        opened.require_one_model(f"{key}.pretrained")
        return card_of_run(opened)
    if isinstance(model, LibraryModel):
        require_known(model, key)
    if not isinstance(model.pretrained, str):
        return cards.of_published(model, key)
    path = pretrained.file_of(model.pretrained)
    try:
        folder = cards.saved_folder(path)
        card = cards.of_folder(folder, f"{key}.pretrained") if folder else None
    except UserError:
        if not model.factory:  # A user's own model may be one that its library cannot read.
            raise
        card = None
    if card and card.statistics:
        return card
    bare = cards.of_bare_file(path, model, key)
    return dataclasses.replace(card, statistics=bare.statistics) if card else bare


def card_of_run(run: SavedRun) -> Card:
    wanted, data = run.preprocessing, run.config.data
    return Card(
        str(run.path),
        (wanted.mean, wanted.std),
        wanted.size,
        wanted.channels,
        data.eval_transforms,
        run.classes,
        run.config.model,
        is_ours=True,
        reading=reading_of(data),
        train_transforms=data.train_transforms,
    )


def trains_nothing(config: TrainConfig) -> bool:
    """Whether the run only scores and saves the weights as they are."""
    loop = config.train
    return (loop.epochs if loop.max_steps is None else loop.max_steps) == 0 and not loop.fit_head


def completed(config: TrainConfig, is_chosen: IsChosen, trust: Trust, resumed: Card | None) -> TrainConfig:
    """`config` with the architectures, channels and transforms that go with the pretrained weights.

    The size, mean, std and range are null by default, so they are left to the parts that settle them.
    `resumed` is the card of the run that this one continues, which has recorded what it took.
    """
    taken: Settings = {}
    if config.model.pretrained and resumed:
        taken = _taken_again(config, resumed, is_chosen)
    elif config.model.pretrained:
        taken = _for_the_student(config, card_of(config.model, "model"), is_chosen)
    if teacher := config.distill.model:
        taken |= _architecture(teacher, card_of(teacher, "distill.model"), "distill.model", is_chosen)
    if not taken:
        return config
    values = to_plain(config)
    for key, value in taken.items():
        *path, last = key.split(".")
        section = values
        for name in path:
            section = section[name]
        section[last] = value
    result = parse(TrainConfig, values)
    named = trust.named | {section._target_ for section in within(config, Target)}
    trust, file = dataclasses.replace(trust, named=named), Path(str(config.model.pretrained))
    trust.require(result, file)
    result = withheld.with_environment(result, trust.allowed(result))
    withheld.check_arguments(result, file)
    return result


def _taken_again(config: TrainConfig, resumed: Card, is_chosen: IsChosen) -> Settings:
    """The resumed run's values of the keys that it took from its first weights, which may be gone."""
    recorded = _for_the_student(config, resumed, is_chosen)
    try:
        offered = _for_the_student(config, card_of(config.model, "model"), is_chosen)
    except UserError:
        return recorded
    # Any other key was the user's. If it is left out now, that is a change, which the resume must see.
    return {key: value for key, value in recorded.items() if key in offered}


def _for_the_student(config: TrainConfig, card: Card, is_chosen: IsChosen) -> Settings:
    taken = _architecture(config.model, card, "model", is_chosen)
    if config.data.image_size is not None:  # Such arguments would hold the model to the size that it had.
        size = config.data.image_size
        if card.size != ((size, size) if isinstance(size, int) else size):
            for name in _SIZE_ARGS:
                taken.pop(f"model.args.{name}", None)
                taken.get("model", {}).get("args", {}).pop(name, None)
    offered: Settings = {}
    reads_own_images = config.data.stated_channels is not None
    if card.channels and reads_own_images:
        offered["data.channels"] = card.channels
    # Published weights that are trained on adapt to the recipe's crops, and a built-in data set has its own.
    # A run's crop is dropped too, if it was only the default of an earlier release.
    is_former = migrations.is_the_former_recipe(card.train_transforms, card.eval_transforms)
    brings_its_steps = card.is_ours and reads_own_images and not is_former
    if card.eval_transforms is not None and (trains_nothing(config) or brings_its_steps):
        offered["data.eval_transforms"] = to_plain(card.eval_transforms)
        # A step of the user's own, such as a filter, must reach the training images too.
        has_own_step = any(within(card.eval_transforms, Target)) and not is_chosen("data.eval_transforms")
        if has_own_step and card.train_transforms is not None:
            offered["data.train_transforms"] = to_plain(card.train_transforms)
    elif trains_nothing(config) and reads_own_images and card.statistics:
        # A bare file of a library's model is taken to hold published weights, which are scored on a crop.
        offered["data.eval_transforms"] = to_plain((CenterCrop(),))
    return taken | {key: value for key, value in offered.items() if not is_chosen(key)}


def _architecture(model: ModelConfig, card: Card, key: str, is_chosen: IsChosen) -> Settings:
    """The keys of the card's model that the user has left open in the section `key`."""
    if card.model is None:
        return {}
    own, saved = to_plain(model), _architecture_of(card.model)
    if model.source != card.model.source:
        has_chosen = any(is_chosen(f"{key}.{name}") for name in own if name not in _NOT_ARCHITECTURE)
        kept = {name: value for name, value in own.items() if name in _NOT_ARCHITECTURE}
        return {} if has_chosen else {key: saved | kept}
    if not _is_the_same_network(model, card.model):
        return {}
    args = {name: value for name, value in saved.pop("args", {}).items() if name not in own["args"]}
    taken = {f"{key}.args.{name}": value for name, value in args.items()}
    if "definition" in saved:  # It is kept under the model's name, and never replaces the user's own.
        as_saved = (
            {model.title: saved["definition"].get(card.model.title, {})} if model.source == "timm" else {}
        )
        taken[f"{key}.definition"] = saved.pop("definition") | as_saved | own["definition"]
    rest = {f"{key}.{name}": value for name, value in saved.items() if name not in ("source", "name")}
    return taken | {name: value for name, value in rest.items() if not is_chosen(name)}


def _architecture_of(model: ModelConfig) -> Settings:
    values = {name: value for name, value in to_plain(model).items() if name not in _NOT_ARCHITECTURE}
    for name in _ARGS_NOT_TAKEN:
        values.get("args", {}).pop(name, None)
    return values


def _is_the_same_network(model: ModelConfig, saved: ModelConfig) -> bool:
    """For two models of one source. timm's tags name only weights, and a folder may have been moved."""
    if model.source == "transformers" or (":" in model.title and ":" in saved.title):
        return True
    card = to_plain(saved).get("definition", {}).get(saved.title, {}).get("card", {})
    name = card.get("architecture", saved.title)  # A folder or a hub's name stands for an architecture.
    return (model.factory, model.title.partition(".")[0]) == (saved.factory, name.partition(".")[0])


def size_for(model: ModelConfig, card: Card) -> tuple[int, int] | None:
    """The card's image size, unless the user has built the published model for another."""
    return card.size if card.is_ours or model == model.without_args(*_SIZE_ARGS) else None


def reading_for(config: TrainConfig, images: Images, given: Reading) -> Reading:
    """How a new run reads its training `images`: as `given`, else as its weights did, else as they decide."""
    model = config.model
    # Only a run has a reading, or its export, which timm may also load by name.
    if not (model.pretrained and (isinstance(model.pretrained, str) or model.source == "timm")):
        return reading.decided(images, given)
    card = card_of(model, "model")
    # Weights that are trained on adapt to what an earlier release misread.
    taken = reading.filled(
        given, card.reading if trains_nothing(config) else card.reading._replace(decoding=None)
    )
    if given.intensity_range is None:
        _require_fitting_range(images, taken, card.origin)
    return reading.decided(images, taken)


def _require_fitting_range(images: Images, taken: Reading, origin: str) -> None:
    if (theirs := taken.intensity_range) is None:
        return
    reading.apply(taken, images)
    pixels = _sample(images)
    top = 255 if theirs[0] < theirs[1] else 0
    is_clipped = (pixels == top).sum() > _MOST_CLIPPED * pixels.size
    is_blank = pixels.size > 0 and np.ptp(pixels) < FEWEST_LEVELS
    if not (is_clipped or is_blank):
        return
    # Only deep images have a range of their own, and a bright background need not lie above the run's.
    own = reading.decided(images, taken._replace(intensity_range=None)).intensity_range
    if own and (is_blank or max(own) > max(theirs)):
        raise UserError(
            f"data.intensity_range: {origin} was trained with {intensities.override(theirs)}, under which "
            f"these images are {'mostly clipped' if is_clipped else 'blank'}. "
            f"{'' if is_blank else 'To keep that range, add it. '}"
            f"To read them by their own values, add {intensities.override(own)}"
        )


def _sample(images: Images) -> np.ndarray:
    """The 8-bit values of a few of the images."""
    values = [np.empty(0, np.uint8)]
    for index in sample_of(len(images), _IMAGES_SAMPLED):
        with contextlib.suppress(UserError):  # A file that cannot be read is reported when the run reads it.
            values.append(np.asarray(images.image(index).resize((64, 64), Image.Resampling.NEAREST)).ravel())
    return np.concatenate(values)


def announce(config: TrainConfig, card: Card, wanted: Preprocessing) -> None:
    """Logs which of the card's settings the run has, and which it has not."""
    mean, std = card.statistics or (None, None)
    pairs: dict[str, tuple[Any, Any]] = {
        "data.image_size": (card.size, wanted.size),
        "data.channels": (card.channels, wanted.channels),
        "data.mean": (mean, wanted.mean),
        "data.std": (std, wanted.std),
        "data.eval_transforms": (card.eval_transforms, config.data.eval_transforms),
    }
    readings = zip(Reading._fields, card.reading, reading_of(config.data), strict=True)
    pairs |= {f"data.{key}": (was, now) for key, was, now in readings}
    if card.model:
        theirs, ours = (flattened(_architecture_of(each), "model.") for each in (card.model, config.model))
        pairs |= {key: (theirs[key], ours.get(key)) for key in theirs if ".definition." not in key}
    known = {key: (to_plain(was), to_plain(now)) for key, (was, now) in pairs.items() if was is not None}
    if same := [f"{key}={was}" for key, (was, now) in known.items() if was == now]:
        log.info(f"As for {card.origin}: {', '.join(same)}")
    if other := [f"{key} was {was} and is {now}" for key, (was, now) in known.items() if was != now]:
        log.info(f"Otherwise than for {card.origin}: {'; '.join(other)}")
