"""The classifier that a new run starts from, or its teacher: with random or pretrained weights."""

import dataclasses
import logging
import re

import torch

from trainer.config.data import DataConfig
from trainer.config.model import ModelConfig, TransformersModel
from trainer.config.train import TrainConfig
from trainer.data.sources import Dataset
from trainer.data.transforms.pipeline import Preprocessing
from trainer.engine import inheriting
from trainer.models import pretrained
from trainer.models.auxiliary import note_further_heads
from trainer.models.cards import Card
from trainer.models.classifier import Classifier, preprocessing_for, preprocessing_of
from trainer.models.pretrained import Weights
from trainer.models.trial import try_teacher
from trainer.runs.opening import open_run
from trainer.runtime.errors import UserError, first_few

log = logging.getLogger(__name__)

_WORDNET_ID = re.compile(r"n\d{8}")  # as ImageNet names its folders
_IMAGENET_CLASSES = 1000
_USUAL_ROW = 3**-0.5  # the length of a row of weights in a new nn.Linear
_LONGEST_ROW = 1.0


def student(config: TrainConfig, data: Dataset, device: torch.device) -> Classifier:
    card = inheriting.card_of(config.model, "model") if config.model.pretrained else None
    settings, as_they_are = config.data, inheriting.trains_nothing(config)
    # Published weights that are trained on adapt to the recipe's size, which may be far below their own.
    if card and (card.is_ours or as_they_are):
        size = settings.image_size or inheriting.size_for(config.model, card)
        settings = dataclasses.replace(settings, image_size=size)
    built = Classifier.build(_for_weights(config.model, card), data.classes, preprocessing_of(settings, data))
    note_further_heads(built.model, (data.channels, *built.preprocessing.size), len(data.classes))
    if card:
        _load_pretrained(built, config.model, card, "model.pretrained", as_they_are)
        built.preprocessing = _normalised(built, config.model, card, settings, "data")
        inheriting.announce(config, card, built.preprocessing)
    return built.to(device, config.train.channels_last)


def teacher(
    config: TrainConfig, model: ModelConfig, card: Card, data: Dataset, device: torch.device
) -> Classifier:
    """The teacher that `distill.model` names, whose weights have this `card`."""
    # data.mean and data.std are the student's, and so is the size if the teacher's is not known.
    size = inheriting.size_for(model, card) or config.data.image_size
    own = dataclasses.replace(config.data, image_size=size, mean=config.distill.mean, std=config.distill.std)
    usual = Preprocessing(card.channels or data.channels, data.size, data.mean, data.std)
    built = Classifier.build(_for_weights(model, card), data.classes, preprocessing_for(own, usual))
    if missing := _load_pretrained(built, model, card, "distill.model.pretrained", as_they_are=True):
        known = f" It knows {_listed(card.classes)}." if card.classes else ""
        raise UserError(
            f"distill.model: a teacher must be trained on these classes, but has no weights for {missing[0]}."
            f"{known}"
        )
    built = dataclasses.replace(built, preprocessing=_normalised(built, model, card, own, "distill"))
    if model.trial:
        try_teacher(built, model.settled(built.model))
    return built.to(device, config.train.channels_last)


def _for_weights(model: ModelConfig, card: Card | None) -> ModelConfig:
    """A run's weights come with their own settings. Any others are taken to be the published ones."""
    return model if card and card.is_ours else model.for_published_weights()


def _normalised(
    built: Classifier, model: ModelConfig, card: Card, given: DataConfig, key: str
) -> Preprocessing:
    """The classifier's preprocessing with the mean and std of its weights, unless others are `given`."""
    of_timm = getattr(built.model, "pretrained_cfg", None) or {}  # A user's factory may return timm's model.
    if statistics := card.statistics or ("mean" in of_timm and (of_timm["mean"], of_timm["std"])):
        mean, std = map(tuple, statistics)
        return preprocessing_for(given, dataclasses.replace(built.preprocessing, mean=mean, std=std))
    if isinstance(model, TransformersModel) and not (given.mean and given.std):
        log.warning(
            f"{model.name} has no image processor to give a normalisation. Set {key}.mean and {key}.std."
        )
    return built.preprocessing


def _load_pretrained(
    built: Classifier, config: ModelConfig, card: Card, key: str, as_they_are: bool
) -> list[str]:
    """Gives `built` the weights. Returns the tensors and classes that had none."""
    size, new_classes = built.preprocessing.size, list[str]()
    _calm_the_head(built)
    if run := inheriting.run_named_by(config):
        weights = open_run(run, key).saved.tensors["model"]
    else:
        weights = pretrained.read(config, card, built.model, size, key)

    def match_head(saved: Weights) -> Weights:
        head, known = built.head(), _known_classes(card, built.classes)
        if known == built.classes:
            return saved
        new_classes.extend(built.set_head(saved, known))
        if len(new_classes) < len(built.classes):
            if new_classes:
                log.info(f"Each known class keeps its weights. These start afresh: {_listed(new_classes)}")
            return saved | head
        has_a_row_each = any(name in saved and saved[name].shape == head[name].shape for name in head)
        if as_they_are and has_a_row_each and not card.is_ours:
            raise UserError(
                f"{key}: {card.origin} has the classes {_listed(known)}, and the data has "
                f"{_listed(built.classes)}. Give them the same names, by the folders or by data.class_names. "
                "Only training can make a head for other classes."
            )
        return {name: value for name, value in saved.items() if name not in head}

    # Weights from the hub come at the model's size already.
    trained_size = card.size if isinstance(config.pretrained, str) else None
    rows = len(card.classes) if card.classes else None
    found = pretrained.Pretrained(card.origin, weights, rows, trained_size)
    fresh = pretrained.load_matching(
        built.model, found, key, size, len(built.classes), match_head, as_they_are
    )
    return fresh or [f"the class {name!r}" for name in new_classes]


def _calm_the_head(built: Classifier) -> None:
    """Gives a head's random weights at most the size that torch's own layers start with.

    MobileNets and EfficientNets size theirs by the number of classes. With few classes the first logits are
    then so large that their gradients undo what the pretrained layers have learnt.
    """
    for weight in built.head().values():
        if weight.dim() > 1 and (length := float(weight.flatten(1).norm(dim=1).mean())) > _LONGEST_ROW:
            weight.mul_(_USUAL_ROW / length)


def _known_classes(card: Card, wanted: list[str]) -> list[str]:
    """The class of each row of the saved head, spelled as in `wanted`. Rows without names are in order."""
    if card.classes is None:
        return wanted
    spellings = {_plain(name): name for name in wanted if name not in card.classes}

    def spelled(name: str) -> str:
        # Published names may list synonyms, as in "tench, Tinca tinca".
        return spellings.get(_plain(name)) or spellings.get(_plain(name.partition(",")[0])) or name

    known = [name if name in wanted else spelled(name) for name in card.classes]
    if card.is_ours or not len(known) == len(wanted) == _IMAGENET_CLASSES:
        return known
    # ImageNet's classes go by many names and by WordNet's ids, but always in one order.
    in_place = sum(theirs == ours for theirs, ours in zip(known, wanted, strict=True))
    by_id = all(map(_WORDNET_ID.fullmatch, wanted)) and set(known).isdisjoint(wanted)
    return wanted if by_id or 2 * in_place > len(wanted) else known


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).casefold()


def _listed(names: list[str]) -> str:
    return first_few(list(map(repr, names)))
