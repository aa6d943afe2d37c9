"""Loads pretrained weights into a model that may have a new head or other input channels."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn

from trainer.compat.torch_private import load_weights
from trainer.config.model import LibraryModel, ModelConfig, TransformersModel
from trainer.models import fitting, hugging_face
from trainer.models.cards import Card
from trainer.models.fitting import Size
from trainer.models.libraries import timm_model
from trainer.models.paddleclas import catalogue, pdparams
from trainer.models.paddleclas.weights import converted
from trainer.models.torch_files import read_tensors
from trainer.models.wrappers import head_among, unwrapped
from trainer.runtime import clock
from trainer.runtime.errors import UserError, first_few

log = logging.getLogger(__name__)

Weights = dict[str, Tensor]

# If this share of a model's layers has no weights, while as many saved layers find no place, names differ.
_MOST_RENAMED = 0.2


class NotFetchedError(UserError):
    """Published weights are not cached, and cannot be downloaded."""

    def __init__(self, config: ModelConfig, key: str, cause: str) -> None:
        super().__init__(
            f"{key}: cannot get weights for {config.title} from {config.source} ({cause}). "
            f"To use a local file, set {key}=FILE."
        )
        self.cause = cause


class Pretrained(NamedTuple):
    origin: str
    weights: Weights
    classes: int | None  # the number of rows in their head, if their classes are known
    size: Size | None = None  # of the images that they were trained on


def require_source(config: ModelConfig, key: str) -> None:
    """Raise if `pretrained` names a missing or unsuitable file, or weights that cannot be downloaded."""
    if isinstance(config.pretrained, str):
        if config.pretrained:
            _require_file(config, config.pretrained, key)
    elif config.pretrained and config.source == "paddleclas":
        address = catalogue.address(config.title)
        step = f"Download {address}, and set" if address else f"None are published for {config.title}. Set"
        raise UserError(f"{key}: PaddleClas's weights are not fetched for you. {step} {key}=FILE.")
    elif config.pretrained and not isinstance(config, LibraryModel | TransformersModel):
        raise UserError(f"{key}: {config.source} has no published weights. Give a file or a run folder.")


def _require_file(config: ModelConfig, given: str, key: str) -> None:
    path = file_of(given)
    if path.suffix in pdparams.SUFFIXES and config.source != "paddleclas":
        raise UserError(
            f"{key}: {given} holds Paddle weights, which need PaddleClas's own architecture. Use "
            f"{'model=' if key.startswith('model') else 'source: '}paddleclas, with PaddleClas's name for "
            "it, or give other weights."
        )
    if "://" in given:
        raise UserError(f"{key}: {given} is an address. Download it, and set {key}=FILE.")
    if not path.exists():
        raise UserError(
            f"{key}: there is no file {path}. Give true, false, a file of weights or a run folder."
        )
    if path.suffix in (".pdopt", ".pdstates", ".pdiparams", ".pdmodel"):
        raise UserError(f"{key}: {path} holds no named weights. Give the .pdparams file that training saved.")


def file_of(given: str) -> Path:
    """The path that `pretrained` means. As in PaddleClas's configs, `.pdparams` may be left out."""
    path = Path(given).expanduser()
    with_suffix = Path(f"{path}.pdparams")
    # PaddleClas writes a folder best_model beside best_model.pdparams, so only a run folder counts here.
    is_usable = path.is_file() or (path / "checkpoints").is_dir()
    return with_suffix if with_suffix.is_file() and not is_usable else path


def read(config: ModelConfig, card: Card, model: nn.Module, size: Size, key: str) -> Weights:
    """The weights that `pretrained` names, unless they are a run's."""
    if not isinstance(config.pretrained, str):
        if card.file:
            read_tensors(card.file, key)  # The libraries would load a damaged or quantised file in silence.
        return _from_library(config, size, key)
    path = card.file or file_of(config.pretrained)
    if path.is_dir() and isinstance(card.model, TransformersModel):  # Its weights are in several files.
        return _from_library(card.model, size, key)
    if path.is_dir():
        raise UserError(f"{key}: {path} holds no model.safetensors. Give the file of weights itself.")
    if config.source == "paddleclas" and (path.suffix in pdparams.SUFFIXES or pdparams.is_plain_pickle(path)):
        return converted(pdparams.read_pdparams(path, key), model, config.title, size, str(path), key)
    return read_tensors(path, key)


@clock.downloading()
def _from_library(config: ModelConfig, size: Size, key: str) -> Weights:
    assert isinstance(config, LibraryModel | TransformersModel)
    try:
        if isinstance(config, TransformersModel):
            return hugging_face.published_weights(config)
        if config.source == "timm":
            return timm_model(config, size, pretrained=True).state_dict()
        from torchvision import models

        return models.get_model(config.name, weights="DEFAULT").state_dict()
    except Exception as error:  # Each download library has errors of its own.
        raise NotFetchedError(config, key, hugging_face.why_not_fetched(error)) from None


def load_matching(
    model: nn.Module,
    pretrained: Pretrained,
    key: str,
    size: Size | None = None,
    classes: int | None = None,
    match_head: Callable[[Weights], Weights] = dict,
    as_they_are: bool = False,
) -> list[str]:
    """Load each tensor that fits, report the rest, and return the names that keep their fresh values.

    `size` is that of the model's images, to which position embeddings are resampled. `match_head` puts the
    rows of the saved head into the order of the model's classes. `as_they_are` says that no training follows.
    """
    own, origin, head = model.state_dict(), pretrained.origin, fitting.head_of(model, classes)
    given, beside = unwrapped(pretrained.weights, own, origin)
    given = hugging_face.under_current_names(model, given)
    given = match_head(_with_head(given, beside, own, head, pretrained))
    loaded = fitting.fit_all(model, given, size, pretrained.size)
    fresh = [name for name in own if name not in loaded and not name.endswith("num_batches_tracked")]
    unused = {name: value for name, value in given.items() if name not in own}
    _require_backbone(own, loaded, [name for name in fresh if name not in head], unused, f"{key}: ", origin)
    if damaged := [name for name, value in loaded.items() if value.isnan().any()]:
        raise UserError(
            f"{key}: {damaged[0]} of {origin} holds NaN. The file is damaged, or its training had diverged."
        )
    if as_they_are:
        _require_whole(model, fresh, head, unused, beside, f"{key}: {origin}")
    load_weights(model, loaded, strict=False)
    log.info(f"Loaded {len(loaded)} of {len(loaded) + len(fresh)} tensors from {origin}.")
    if fresh and set(fresh) <= head:
        log.info(f"The head is new. Not loaded, so newly initialised: {', '.join(fresh)}")
    elif fresh:
        log.warning(f"Not loaded, so newly initialised: {', '.join(fresh)}")
    if unused:
        expected = all(_is_a_head(name, bool(head & set(fresh))) for name in unused)
        log.log(logging.INFO if expected else logging.WARNING, f"Unused: {', '.join(unused)}")
    return fresh


def _with_head(given: Weights, beside: Weights, own: Weights, head: set[str], saved: Pretrained) -> Weights:
    """`given`, with the head under the model's names if the file has it under others."""
    layers = [name.removesuffix("weight") for name in head if name.endswith("weight") and own[name].dim() > 1]
    if len(layers) != 1:
        return given
    weight, bias = f"{layers[0]}weight", f"{layers[0]}bias"
    rows = saved.classes or len(own[weight])
    if weight in given and len(given[weight]) == rows:
        return given
    spare = beside | {name: value for name, value in given.items() if name not in own}
    found = head_among(spare, own[weight], rows)
    if found is None or (f"{found}bias" in spare and bias not in own):
        return given
    log.info(f"Took the head from {found}*")
    moved = {weight: spare[f"{found}weight"].reshape(rows, *own[weight].shape[1:])}
    if bias in own:
        moved[bias] = spare.get(f"{found}bias", own[bias].new_zeros(rows))
    return {name: given[name] for name in given if name not in (f"{found}weight", f"{found}bias")} | moved


def _require_backbone(
    own: Weights, loaded: Weights, fresh: list[str], unused: Weights, prefix: str, origin: str
) -> None:
    """Raises if so much stays `fresh` outside the head that the run would hardly be a pretrained one."""
    loaded_layers = sum(value.dim() > 1 for value in loaded.values())
    fresh_layers = sum(own[name].dim() > 1 for name in fresh)
    unused_layers = sum(value.dim() > 1 for value in unused.values())
    if not loaded_layers:
        raise UserError(f"{prefix}no weight of {origin} fits this model. Is it another architecture?")
    renamed = min(fresh_layers, unused_layers) > max(2, _MOST_RENAMED * (loaded_layers + fresh_layers))
    if renamed or fresh_layers >= max(2, loaded_layers) or len(fresh) > len(loaded):
        others = f" It has tensors that the model lacks: {first_few(list(unused), 3)}." if unused else ""
        raise UserError(
            f"{prefix}only {len(loaded)} tensors of {origin} fit this model, and {len(fresh)} would stay "
            f"random: {first_few(fresh, 3)}.{others} Is it another architecture? Give the model's name and "
            "args as they were for these weights. To load only a part, do so in a model of your own."
        )


def _require_whole(
    model: nn.Module, fresh: list[str], head: set[str], unused: Weights, beside: Weights, subject: str
) -> None:
    """Raises if a trained classifier would be used untrained, with layers left random or left out."""
    parameters = dict(model.named_parameters())
    missing = [name for name in fresh if name in parameters]
    blocks = {name.partition(".")[0] for name in parameters}
    layers = [name for name, value in unused.items() if name.endswith("weight") and value.dim() > 1]
    rows = {len(parameters[name]) for name in head.intersection(missing) if parameters[name].dim() > 1}
    if rows:
        heads = [name for name, value in (unused | beside).items() if value.dim() > 1 and len(value) in rows]
        problem = f"has a head that does not fit this model's, at {heads[0]}" if heads else None
    elif missing:
        problem = f"has no weights for {first_few(missing, 3)}"
    else:
        more = [name for name in layers if name.partition(".")[0] in blocks]
        problem = f"has layers that this model lacks, such as {more[0]}" if more else None
    if problem:
        raise UserError(
            f"{subject} {problem}, so it cannot be used without training. Give the model that it was saved "
            "from."
        )


def _is_a_head(name: str, head_is_new: bool) -> bool:
    """Whether an unused tensor belongs to an auxiliary head, or to the head that a new one replaces."""
    top = name.partition(".")[0].lower()
    return top.startswith("aux") or (head_is_new and top in ("fc", "head", "classifier"))
