"""Loads pretrained weights into a model that may have a new head or other input channels."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from trainer.config.model import LibraryModel, ModelConfig, TransformersModel
from trainer.models import fitting, hugging_face
from trainer.models.fitting import Size
from trainer.models.libraries import timm_model
from trainer.models.paddleclas import catalogue, pdparams
from trainer.models.paddleclas.weights import converted
from trainer.models.torch_files import read_tensors
from trainer.models.wrappers import unwrapped
from trainer.runtime.errors import UserError, first_line

log = logging.getLogger(__name__)

Statistics = tuple[tuple[float, ...], tuple[float, ...]]


class Pretrained(NamedTuple):
    origin: str
    weights: dict[str, Tensor]
    statistics: Statistics | None  # the mean and std that the weights were trained with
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
    if "://" in given:
        raise UserError(f"{key}: {given} is an address. Download it, and set {key}=FILE.")
    if not (path := file_of(given)).exists():
        raise UserError(
            f"{key}: there is no file {path}. Give true, false, a file of weights or a run folder."
        )
    if path.suffix in (".pdopt", ".pdstates", ".pdiparams", ".pdmodel"):
        raise UserError(f"{key}: {path} holds no named weights. Give the .pdparams file that training saved.")
    if path.suffix in pdparams.SUFFIXES and config.source != "paddleclas":
        raise UserError(
            f"{key}: {path} holds Paddle weights, which need PaddleClas's own architecture. Use "
            f"{'model=' if key.startswith('model') else 'source: '}paddleclas, with PaddleClas's name for it."
        )


def file_of(given: str) -> Path:
    """The path that `pretrained` means. As in PaddleClas's configs, `.pdparams` may be left out."""
    path = Path(given).expanduser()
    with_suffix = Path(f"{path}.pdparams")
    # PaddleClas writes a folder best_model beside best_model.pdparams, so only a run folder counts here.
    is_usable = path.is_file() or (path / "checkpoints").is_dir()
    return with_suffix if with_suffix.is_file() and not is_usable else path


def from_hub(config: ModelConfig, size: Size, key: str) -> Pretrained:
    require_source(config, key)
    assert isinstance(config, LibraryModel | TransformersModel)
    try:
        if isinstance(config, TransformersModel):
            weights = hugging_face.published_weights(config)
        elif config.source == "timm":
            model = timm_model(config, size, pretrained=True)
        else:
            from torchvision import models

            model = models.get_model(config.name, weights="DEFAULT")
    except Exception as error:  # Each download library has errors of its own.
        raise UserError(
            f"{key}: cannot get weights for {config.name} from {config.source} ({first_line(error)}). "
            f"To use a local file, set {key}=FILE."
        ) from None
    if isinstance(config, TransformersModel):
        return Pretrained(config.name, weights, hugging_face.statistics(config))
    return Pretrained(f"{config.source}'s {config.name}", model.state_dict(), _statistics(config, model))


def from_file(path: Path, config: ModelConfig, model: nn.Module, size: Size, key: str) -> Pretrained:
    if config.source == "paddleclas" and (path.suffix in pdparams.SUFFIXES or pdparams.is_plain_pickle(path)):
        weights = converted(pdparams.read_pdparams(path, key), model, config.title, size, str(path), key)
    else:
        weights = read_tensors(path, key)
    return Pretrained(str(path), weights, _statistics(config, model))


def _statistics(config: ModelConfig, model: nn.Module) -> Statistics | None:
    """The mean and std that the architecture's published weights were trained with, if they are known."""
    if isinstance(config, TransformersModel):
        return hugging_face.statistics(config)
    if config.source == "paddleclas":
        return catalogue.statistics(config.title)
    card: Any = getattr(model, "pretrained_cfg", None)
    if card and "mean" in card:
        return tuple(card["mean"]), tuple(card["std"])
    if config.source == "torchvision":
        from torchvision import models

        transform = models.get_model_weights(config.title).DEFAULT.transforms()
        if config.title in ("googlenet", "inception_v3"):
            # These two convert their input to this normalisation only with `transform_input`, which is off.
            return (0.5,) * 3, (0.5,) * 3
        return tuple(transform.mean), tuple(transform.std)
    return None


def load_matching(
    model: nn.Module, pretrained: Pretrained, key: str, size: Size | None = None, classes: int | None = None
) -> list[str]:
    """Load each tensor that fits, report the rest, and return the names that keep their fresh values.

    `size` is that of the model's images, to which position embeddings are resampled.
    """
    own = model.state_dict()
    given = unwrapped(pretrained.weights, own, pretrained.origin)
    loaded = fitting.fit_all(model, given, size, pretrained.size)
    if not any(value.dim() > 1 for value in loaded.values()):
        raise UserError(
            f"{key}: no weight of {pretrained.origin} fits this model. Is it another architecture?"
        )
    model.load_state_dict(loaded, strict=False)
    fresh = [name for name in own if name not in loaded and not name.endswith("num_batches_tracked")]
    counted = [name for name in own if name in loaded or name in fresh]
    log.info(f"Loaded {len(loaded)} of {len(counted)} tensors from {pretrained.origin}.")
    head = fitting.head_of(model, classes)
    if fresh and set(fresh) <= head:
        log.info(f"The head is new. Not loaded, so newly initialised: {', '.join(fresh)}")
    elif fresh:
        log.warning(f"Not loaded, so newly initialised: {', '.join(fresh)}")
    if unused := [name for name in given if name not in own]:
        expected = all(_is_a_head(name, bool(head & set(fresh))) for name in unused)
        log.log(logging.INFO if expected else logging.WARNING, f"Unused: {', '.join(unused)}")
    return fresh


def _is_a_head(name: str, head_is_new: bool) -> bool:
    """Whether an unused tensor belongs to an auxiliary head, or to the head that a new one replaces."""
    top = name.partition(".")[0].lower()
    return top.startswith("aux") or (head_is_new and top in ("fc", "head", "classifier"))
