"""From a config to the parts of a run. Training and `diagnose` both start here."""

import dataclasses
import logging
from dataclasses import dataclass

import torch
from torch import nn

from trainer import amp, optim
from trainer.config.amp import AmpConfig
from trainer.config.schedules import ScheduleConfig
from trainer.config.schema import to_plain
from trainer.config.train import TrainConfig
from trainer.data.sources import Dataset
from trainer.data.transforms.device_stage import Augment
from trainer.data.transforms.pipeline import Pipeline
from trainer.engine import objective, starting
from trainer.models.classifier import Classifier
from trainer.models.factory import freeze
from trainer.models.trial import try_model
from trainer.reporting import class_counts
from trainer.runs.opening import SavedRun
from trainer.runtime import device as hardware
from trainer.runtime.errors import UserError, log_once

log = logging.getLogger(__name__)


@dataclass
class Parts:
    """The model is still plain fp32. `config` has what the data, the device and the parts decided."""

    config: TrainConfig
    student: Classifier
    policy: amp.Policy
    loss: nn.Module
    augment: Augment

    def pipeline(self) -> Pipeline:
        data = self.config.data
        return Pipeline(data.train_transforms, self.student.preprocessing, data.decodes_fast)


def tune_device(config: TrainConfig, device: torch.device) -> None:
    """These settings are the whole process's, so only a command makes them."""
    hardware.tune(device, config.train.autotune, config.train.tf32, config.train.keep_freed_memory)


def make_policy(config: AmpConfig, device: torch.device) -> amp.Policy:
    dtype = hardware.default_low_dtype(device) if config.dtype == "auto" else config.dtype
    if config.level != "O0" and dtype == "bfloat16" != hardware.default_low_dtype(device):
        log_once(
            f"{hardware.describe(device)} has no bfloat16 arithmetic, so torch emulates it slowly, or fails. "
            "Set amp.dtype=float16, or amp.level=O0."
        )
    return amp.Policy(**{**to_plain(config), "dtype": dtype})


def build_parts(
    config: TrainConfig, data: Dataset | None, device: torch.device, run: SavedRun | None, trial: bool = True
) -> Parts:
    """New parts for the `data`, or those of a saved `run`, which can do without data.

    A new model must pass its `trial`, unless it is only to be examined.
    """
    if run:
        student = run.classifier(device)
    elif data:
        student = starting.student(config, data, torch.device("cpu"))
    classes, wanted = student.classes, student.preprocessing

    def counts() -> list[int]:
        if data is None:
            raise UserError("loss.class_weights=balanced needs the training data. Give a run folder.")
        return list(class_counts.counted(data.train.labels, classes).values())

    loss_config = config.loss.for_classes(classes, counts)
    loss = objective.loss_for(
        loss_config, len(classes), data.train if data else None, run.saved if run else None
    )
    loss.to(device)
    policy = make_policy(config.amp, device)
    model_config = config.model.settled(student.model)
    loss_config = loss_config.settled(objective.terms_of(loss), config.multilabel)
    if not run:
        if trial and model_config.trial:
            try_model(student, model_config, loss_config, config.multilabel)
        if device.type != "cpu":
            student = student.to(device, config.train.channels_last)
    config = dataclasses.replace(
        config,
        model=model_config,
        amp=dataclasses.replace(config.amp, dtype=policy.dtype),
        data=dataclasses.replace(config.data, image_size=wanted.size, mean=wanted.mean, std=wanted.std),
        train=dataclasses.replace(config.train, channels_last=student.channels_last),
        loss=loss_config,
    )
    if config.outputs_probabilities:
        student.require_probabilities()
    freeze(student.model, config.model.freeze)
    return Parts(config, student, policy, loss, Augment(config.data, len(classes)))


def build_schedule(
    config: ScheduleConfig, lr: float, total_steps: int, steps_per_epoch: int
) -> optim.Schedule:
    warmup = config.warmup_steps
    if warmup is None:
        warmup = round(config.warmup_epochs * steps_per_epoch)
    if warmup >= total_steps > 0:
        log.info(
            f"schedule: a warm-up of {warmup} steps would fill this run, so it lasts {total_steps // 10}."
        )
        warmup = total_steps // 10
    config.check_rate(lr)
    return config.build(lr, max(1, total_steps), steps_per_epoch, warmup if total_steps else 0)
