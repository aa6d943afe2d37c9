"""A network together with its classes and the preprocessing that it expects."""

import collections
import dataclasses
import logging
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from trainer.compat.torch_private import load_weights
from trainer.config.data import DataConfig
from trainer.config.model import ModelConfig
from trainer.data.sources import Dataset
from trainer.data.transforms.device_stage import Normalize
from trainer.data.transforms.pipeline import Preprocessing
from trainer.models import features, fitting, hugging_face
from trainer.models.ensemble import Ensemble
from trainer.models.factory import logits_of, place
from trainer.runtime.errors import UserError, first_line, is_out_of_memory
from trainer.runtime.user_code import UserCode, own_traceback

log = logging.getLogger(__name__)

_SIZE_ERRORS = (RuntimeError, ValueError, AssertionError)  # what models raise for images of a wrong size
_CPU = torch.device("cpu")


def match_classes(known: Sequence[str], wanted: Sequence[str]) -> list[int | None]:
    """The place of each `wanted` class among the `known` ones, by name, or None if it is not there.

    Classes that share a name, as ImageNet's two cranes do, are matched in order. So are two lists of one
    length with no name in common, if one of them only numbers its classes.
    """
    numbers = [str(index) for index in range(len(wanted))]
    if len(known) == len(wanted) and numbers in (list(known), list(wanted)) and set(known).isdisjoint(wanted):
        return list(range(len(wanted)))
    places = collections.defaultdict(list)
    for place_of_class, name in enumerate(known):
        places[name].append(place_of_class)
    return [places[name].pop(0) if places[name] else None for name in wanted]


def preprocessing_of(config: DataConfig, data: Dataset) -> Preprocessing:
    """What a model with random weights is given."""
    return preprocessing_for(config, Preprocessing(data.channels, data.size, data.mean, data.std))


def preprocessing_for(config: DataConfig, default: Preprocessing) -> Preprocessing:
    """The config's size, mean and std, and the default's where the config gives none."""
    size = config.image_size or default.size
    mean = _per_channel(config.mean, default.mean, default.channels, "mean")
    std = _per_channel(config.std, default.std, default.channels, "std")
    return Preprocessing(default.channels, (size, size) if isinstance(size, int) else size, mean, std)


def _per_channel(
    given: tuple[float, ...] | None, default: tuple[float, ...], channels: int, name: str
) -> tuple[float, ...]:
    if given is not None and len(given) not in (1, channels):
        raise UserError(f"data.{name}: got {len(given)} values for images with {channels} channel(s).")
    values = given or default
    return values if len(values) == channels else (sum(values) / len(values),) * channels


@dataclass
class Classifier:
    """Called with uint8 pixels as [image, channel, row, column], it gives a logit for each class."""

    model: nn.Module
    classes: list[str]
    preprocessing: Preprocessing
    device: torch.device = _CPU
    channels_last: bool = False
    from_timm: bool = False

    def __post_init__(self) -> None:
        self.normalize = Normalize(self.preprocessing, self.device, self.channels_last)
        self._most_images = sys.maxsize

    @classmethod
    def build(cls, config: ModelConfig, classes: list[str], wanted: Preprocessing) -> "Classifier":
        """With random weights, on the CPU, and tried on one batch."""
        built = cls._untried(config, classes, wanted)
        built.require_logits(config.own_code)
        return built

    @classmethod
    def restore(
        cls,
        config: ModelConfig,
        classes: list[str],
        wanted: Preprocessing,
        weights: dict[str, Tensor],
        trained_size: tuple[int, int],
        file: Path | str,
    ) -> "Classifier":
        """With the `weights` from a checkpoint `file`, on the CPU, and in evaluation mode."""
        resized = wanted.size != trained_size
        if resized:
            config = config.without_args("img_size", "image_size", "input_size")
        restored = cls._untried(config, classes, wanted)
        weights = hugging_face.under_current_names(restored.model, weights)
        # A model may make a layer when it first sees an image, to learn that layer's size.
        if resized or weights.keys() - restored.model.state_dict().keys():
            restored.require_logits(config.own_code)
        if resized:
            weights = weights | fitting.fit_all(restored.model, weights, wanted.size, trained_size)
        try:
            load_weights(restored.model, weights)
        except RuntimeError as error:
            reason = " ".join(str(error).split())[:300]
            if resized:
                raise UserError(
                    f"data.image_size: {file} was trained at {list(trained_size)}, and has weights that "
                    f"cannot be resampled for {list(wanted.size)}. Leave that key out. {reason}"
                ) from None
            raise UserError(f"{file} no longer fits its model: {reason}") from None
        restored.model.eval()
        return restored

    @classmethod
    def _untried(cls, config: ModelConfig, classes: list[str], wanted: Preprocessing) -> "Classifier":
        model = config.build(len(classes), wanted.channels, wanted.size)
        return cls(model, classes, wanted, from_timm=config.source == "timm")

    def __call__(self, pixels: Tensor) -> Tensor:
        """In evaluation mode, a batch that does not fit in memory is taken in parts."""
        while True:
            most = len(pixels) if self.model.training else min(len(pixels), self._most_images)
            try:
                if most == len(pixels):
                    return logits_of(self.model(self.normalize(pixels)))
                return torch.cat([logits_of(self.model(self.normalize(part))) for part in pixels.split(most)])
            except Exception as error:
                if self.model.training or most == 1 or not is_out_of_memory(error):
                    raise
            self._most_images = most // 2

    def features(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and the [image, feature] values from which the last layer computed them."""
        return self.find_features(self.model, self.normalize(pixels))

    def find_features(self, model: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
        if isinstance(model, Ensemble):
            logits, found = zip(
                *(self.find_features(*each) for each in model.with_inputs(images)), strict=True
            )
            return model.joined(logits), torch.cat(found, 1)
        return (features.of_timm_model if self.from_timm else features.of_any_model)(model, images)

    def blank_pixels(self, size: tuple[int, int] | None = None) -> Tensor:
        """Two black images, on which to try the model. Batch norm needs more than one."""
        wanted = self.preprocessing
        return torch.zeros(2, wanted.channels, *(size or wanted.size), dtype=torch.uint8)

    @torch.no_grad()
    def to(self, device: torch.device, channels_last: bool) -> "Classifier":
        """Moves the model, and returns the classifier to use from then on."""
        model = place(self.model, device, channels_last)
        moved = dataclasses.replace(self, model=model, device=device, channels_last=channels_last)
        if channels_last:
            try:
                moved(moved.blank_pixels())
            except RuntimeError as error:
                if "view size is not compatible" not in str(error):
                    raise
                log.info("train.channels_last has no effect: the model calls view() on an activation.")
                return self.to(device, False)
            moved.reset_to_evaluation()
        return moved

    def reset_to_evaluation(self) -> None:
        """Enters evaluation mode afresh. LeViT and its like keep values from old weights until they train."""
        self.model.train()
        self.model.eval()

    def head(self) -> dict[str, Tensor]:
        """The model's own tensors that have one row for each class."""
        names, own = fitting.head_of(self.model, len(self.classes)), self.model.state_dict()
        return {
            name: own[name] for name in own if name in names and own[name].shape[:1] == (len(self.classes),)
        }

    def head_parameters(self) -> set[str]:
        """The names of the parameters that give the class scores, also where no usual layer holds them."""
        shapes = {name: param.shape for name, param in self.model.named_parameters()}
        in_layers = fitting.head_of(self.model, len(self.classes)) & shapes.keys()
        matrices = [name for name, shape in shapes.items() if len(shape) == 2 and len(self.classes) in shape]
        return in_layers or set(matrices[-1:])

    def set_head(self, weights: Mapping[str, Tensor], classes: Sequence[str]) -> list[str]:
        """Copies each class's row from the head among `weights`, which was made for `classes`.

        Returns the classes that it has no row for. They keep the rows that they had.
        """
        head = self.head()
        fits = all(
            name in weights and weights[name].shape == (len(classes), *own.shape[1:])
            for name, own in head.items()
        )
        if not (head and fits):
            return list(self.classes)
        sources = match_classes(classes, self.classes)
        rows = [row for row, source in enumerate(sources) if source is not None]
        for name, own in head.items():
            own[rows] = weights[name][[sources[row] for row in rows]].to(own)
        return [name for name, source in zip(self.classes, sources, strict=True) if source is None]

    @torch.no_grad()
    def require_probabilities(self) -> None:
        output = self(torch.randint(256, (8, *self.blank_pixels().shape[1:]), dtype=torch.uint8))
        if output.min() < 0 or output.max() > 1:
            raise UserError(
                "loss: it reads probabilities, so it needs a model that ends in a sigmoid, but this one "
                "gives values outside [0, 1]. Use a loss that takes logits, such as loss=bce."
            )

    @torch.no_grad()
    def require_sizes(self, sizes: Sequence[tuple[int, int]]) -> None:
        for size in sizes:
            try:
                self(self.blank_pixels(size))
            except _SIZE_ERRORS as error:
                raise UserError(
                    f"data.multi_scale: the model fails on images of size {list(size)} "
                    f"({first_line(error)}). Leave that size out, or set data.multi_scale=[]."
                ) from None

    @torch.no_grad()
    def require_logits(self, own_code: UserCode | None) -> None:
        """One forward pass, which also gives lazy layers their weights."""
        images, count = self.blank_pixels().float(), len(self.classes)
        self.model.eval()
        try:
            output = logits_of(self.model(images))
        except UserError:
            raise
        except Exception as error:
            if is_out_of_memory(error) or not (own_code or isinstance(error, _SIZE_ERRORS)):
                raise
            key, where = (own_code.key, own_traceback(error)) if own_code else ("model", "")
            raise UserError(
                f"{key}: it fails on images of shape {list(images.shape[1:])} ({first_line(error)}). "
                f"Check data.image_size.{where}"
            ) from None
        if output.shape != (2, count):
            raise UserError(
                f"model: expected an output of shape [batch, {count}], got {list(output.shape)} for 2 images."
            )
        self.reset_to_evaluation()
