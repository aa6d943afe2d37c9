"""Builds a classifier for training, or restores one from a checkpoint."""

import dataclasses
import logging
from collections.abc import Sequence

import torch
from torch import nn

from trainer import amp
from trainer.config.amp import AmpConfig
from trainer.config.data import DataConfig
from trainer.config.model import CustomModel, LibraryModel, ModelConfig
from trainer.config.schema import to_plain
from trainer.config.train import TrainConfig
from trainer.data.sources import Dataset
from trainer.data.transforms.device_stage import Normalize
from trainer.data.transforms.pipeline import Preprocessing
from trainer.models import fitting, pretrained
from trainer.models.auxiliary import note_further_heads
from trainer.models.classifier import Classifier
from trainer.models.factory import build_model, logits_of, place
from trainer.runs import checkpoint as checkpoints
from trainer.runtime import device as hardware
from trainer.runtime.errors import UserError, first_line, log_once
from trainer.runtime.user_code import UserCode, own_traceback

log = logging.getLogger(__name__)

_SIZE_ERRORS = (RuntimeError, ValueError, AssertionError)
_WEIGHT_ARGUMENTS = ("pretrained", "checkpoint_path")
_SIZE_ARGUMENTS = ("img_size", "image_size", "input_size")


def make_policy(config: AmpConfig, device: torch.device) -> amp.Policy:
    dtype = hardware.default_low_dtype(device) if config.dtype == "auto" else config.dtype
    if config.level != "O0" and dtype == "bfloat16" != hardware.default_low_dtype(device):
        log_once(
            f"{hardware.describe(device)} has no bfloat16 arithmetic, so torch emulates it slowly, or fails. "
            "Set amp.dtype=float16, or amp.level=O0."
        )
    return amp.Policy(**{**to_plain(config), "dtype": dtype})


def build(
    config: TrainConfig, model_config: ModelConfig, key: str, data: Dataset, device: torch.device
) -> Classifier:
    """The model for a data set, with pretrained weights if its config asks for them."""
    wanted = preprocessing_of(config.data, data)
    model = build_model(model_config, len(data.classes), data.channels, wanted.size)
    own = model_config.code if isinstance(model_config, CustomModel) else None
    _check_output(model, (data.channels, *wanted.size), len(data.classes), own)
    if key == "model":
        note_further_heads(model, (data.channels, *wanted.size), len(data.classes))
    if model_config.pretrained:
        weights = _find_weights(model_config, model, wanted.size, f"{key}.pretrained")
        fresh = pretrained.load_matching(model, weights, f"{key}.pretrained", wanted.size, len(data.classes))
        if fresh and key != "model":
            raise UserError(
                f"{key}: a teacher must be trained on these classes, but has no weights for {fresh[0]}."
            )
        statistics = weights.statistics or (wanted.mean, wanted.std)
        given = config.data
        if key != "model":  # data.mean and data.std are the student's.
            given = dataclasses.replace(given, mean=config.distill.mean, std=config.distill.std)
        wanted = preprocessing_for(given, Preprocessing(data.channels, wanted.size, *statistics))
    return _placed(model, wanted, device, config.train.channels_last)


def preprocessing_of(config: DataConfig, data: Dataset) -> Preprocessing:
    return preprocessing_for(config, Preprocessing(data.channels, data.size, data.mean, data.std))


def preprocessing_for(config: DataConfig, default: Preprocessing) -> Preprocessing:
    """The config's size, mean and std, and the default's where it gives none."""
    size = config.image_size or default.size
    mean = _per_channel(config.mean, default.mean, default.channels, "mean")
    std = _per_channel(config.std, default.std, default.channels, "std")
    return Preprocessing(default.channels, (size, size) if isinstance(size, int) else size, mean, std)


def restore(
    checkpoint: checkpoints.Checkpoint, device: torch.device, target: str | None, key: str
) -> Classifier:
    """A checkpoint's model in fp32. `target` is the factory that the user named, under `key`."""
    config, wanted = checkpoint.config.model, checkpoint.preprocessing
    side = checkpoint.config.data.image_size or wanted.size
    trained_at = (side, side) if isinstance(side, int) else side
    resized = trained_at != tuple(wanted.size)
    if isinstance(config, CustomModel):
        if target is None:
            raise UserError(
                f"{checkpoint.path} was built by {config._target_}, and a file may not choose what code "
                f"runs. If you trust that function, add {key}={config._target_}"
            )
        config = dataclasses.replace(config, _target_=target)
    elif target is not None:
        log.warning(f"{key} has no effect: {checkpoint.path} holds no custom model.")
    if isinstance(config, LibraryModel):
        # The weights are in the checkpoint, which may not have further files fetched or unpickled.
        stale = _WEIGHT_ARGUMENTS + _SIZE_ARGUMENTS * resized
        args = {name: value for name, value in config.args.items() if name not in stale}
        config = dataclasses.replace(config, args=args)
    model = build_model(config, len(checkpoint.classes), wanted.channels, wanted.size)
    tensors = checkpoint.tensors["model"]
    if resized:
        _check_output(model, (wanted.channels, *wanted.size), len(checkpoint.classes), None)
        tensors = tensors | fitting.fit_all(model, tensors, wanted.size, trained_at)
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        reason = " ".join(str(error).split())[:300]
        if resized:
            raise UserError(
                f"data.image_size: {checkpoint.path} was trained at {list(trained_at)}, and has weights that "
                f"cannot be resampled for {list(wanted.size)}. Leave that key out. {reason}"
            ) from None
        raise UserError(f"{checkpoint.path} no longer fits its model: {reason}") from None
    return _placed(model.eval(), wanted, device, checkpoint.config.train.channels_last)


@torch.no_grad()
def require_probabilities(classifier: Classifier) -> None:
    wanted = classifier.preprocessing
    output = classifier(torch.randint(256, (8, wanted.channels, *wanted.size), dtype=torch.uint8))
    if output.min() < 0 or output.max() > 1:
        raise UserError(
            "loss: it reads probabilities, so it needs a model that ends in a sigmoid, but this one gives "
            "values outside [0, 1]. Use a loss that takes logits, such as loss=bce."
        )


@torch.no_grad()
def require_sizes(classifier: Classifier, sizes: Sequence[tuple[int, int]]) -> None:
    for size in sizes:
        try:
            classifier(torch.zeros(2, classifier.preprocessing.channels, *size, dtype=torch.uint8))
        except _SIZE_ERRORS as error:
            raise UserError(
                f"data.multi_scale: the model fails on images of size {list(size)} ({first_line(error)}). "
                "Leave that size out, or set data.multi_scale=[]."
            ) from None


def _find_weights(
    config: ModelConfig, model: nn.Module, size: tuple[int, int], key: str
) -> pretrained.Pretrained:
    if not isinstance(config.pretrained, str):
        return pretrained.from_hub(config, size, key)
    path = pretrained.file_of(config.pretrained)
    pretrained.require_source(config, key)
    if path.is_dir() or checkpoints.is_checkpoint(path):
        run = checkpoints.load(str(path), key)
        saved = run.preprocessing
        return pretrained.Pretrained(str(run.path), run.tensors["model"], (saved.mean, saved.std), saved.size)
    return pretrained.from_file(path, config, model, size, key)


def _per_channel(
    given: tuple[float, ...] | None, default: tuple[float, ...], channels: int, name: str
) -> tuple[float, ...]:
    if given is not None and len(given) not in (1, channels):
        raise UserError(f"data.{name}: got {len(given)} values for images with {channels} channel(s).")
    values = given or default
    return values if len(values) == channels else (sum(values) / len(values),) * channels


@torch.no_grad()
def _check_output(model: nn.Module, shape: tuple[int, ...], classes: int, own: UserCode | None) -> None:
    """One forward pass, which also gives lazy layers their weights."""
    try:
        output = logits_of(model.eval()(torch.zeros(2, *shape)))
    except UserError:
        raise
    except Exception as error:
        if hardware.is_out_of_memory(error) or not (own or isinstance(error, _SIZE_ERRORS)):
            raise
        where = own_traceback(error) if own else ""
        raise UserError(
            f"{own.key if own else 'model'}: it fails on images of shape {list(shape)} "
            f"({first_line(error)}). Check data.image_size.{where}"
        ) from None
    if output.shape != (2, classes):
        raise UserError(
            f"model: expected an output of shape [batch, {classes}], got {list(output.shape)} for 2 images."
        )


@torch.no_grad()
def _placed(model: nn.Module, wanted: Preprocessing, device: torch.device, channels_last: bool) -> Classifier:
    classifier = Classifier(
        place(model, device, channels_last), wanted, Normalize(wanted, device, channels_last)
    )
    if channels_last:
        try:
            classifier(torch.zeros(2, wanted.channels, *wanted.size, dtype=torch.uint8))
        except RuntimeError as error:
            if "view size is not compatible" not in str(error):
                raise
            log.info("train.channels_last has no effect: the model calls view() on an activation.")
            return _placed(model, wanted, device, False)
    return classifier
