"""The whole config of a training run."""

import dataclasses
import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from trainer.config.amp import AmpConfig
from trainer.config.auto import Auto
from trainer.config.data import DataConfig, FileData, on_the_unit_scale, without_list_keys
from trainer.config.losses import Activation, LossConfig
from trainer.config.model import Distill, ModelConfig
from trainer.config.optimizers import OptimizerConfig
from trainer.config.registry import Target
from trainer.config.schedules import ScheduleConfig
from trainer.config.schema import Between, Bound, Count, Natural, NonNegative, Positive, convert, parse
from trainer.runtime.errors import UserError

_METRICS = {False: ("single-label", r"top[1-9]\d*|mean_per_class"), True: ("multi-label", "map")}
_SHARED_METRICS = ("f1", "precision", "recall", "sensitivity", "specificity", "auc", "brier", "loss")
PENALTIES = ("brier", "loss")  # the metrics that are better when lower
_Recall = Annotated[float, Bound("above 0 and at most 1", lambda value: 0 < value <= 1)]


@dataclass(frozen=True)
class Loop:
    epochs: Natural = 10
    max_steps: Natural | None = None
    minutes: Positive | None = None
    fill_minutes: bool | None = None
    stretch: tuple[tuple[Natural, NonNegative], ...] = ()
    fit_head: bool | Count = False
    batch_size: Count = 64
    accumulate: Count = 1
    micro_batch: Count | None = None
    on_out_of_memory: Literal["heal", "stop"] = "heal"
    drop_last: bool = False
    log_every: Count = 20
    checkpoint_every: Count | None = None
    ema_decay: Between | None = None
    ema_warmup: bool = True
    early_stopping: Count | None = None
    channels_last: bool = True
    autotune: bool = True
    tf32: bool | None = None
    compile: bool | Literal["auto"] = False
    cuda_graphs: bool = False
    activation_checkpointing: bool | tuple[str, ...] = False
    tensorboard: bool = False
    keep_freed_memory: bool = True

    def __post_init__(self) -> None:
        if any(list(column) != sorted(column) for column in zip(*self.stretch, strict=True)):
            raise UserError(
                "train.stretch: both numbers of its pairs must rise. To do without, set it to []."
            )

    @property
    def images_per_pass(self) -> int:
        """How many images one process puts through the model at a time."""
        return min(self.batch_size, self.micro_batch or self.batch_size)


@dataclass(frozen=True)
class Evaluation:
    every: Count = 1
    batch_size: Count | None = None
    metrics: tuple[str, ...] = ()
    monitor: str | None = None
    target_recall: _Recall | None = None
    target_specificity: _Recall | None = None
    positive_class: str | None = None
    normal_class: str | None = None
    calibrate: bool = False
    unit: Literal["image", "group"] = "image"
    by: str | tuple[str, ...] = ()
    thumbnails: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "by", self.columns)
        if self.target_recall and self.target_specificity:
            raise UserError(
                "eval.target_recall and eval.target_specificity each fix the threshold. Keep one."
            )

    @property
    def columns(self) -> tuple[str, ...]:
        """`eval.by`, which may be given as a single name."""
        return (self.by,) if isinstance(self.by, str) else self.by

    @property
    def has_a_target(self) -> bool:
        return bool(self.target_recall or self.target_specificity)


@dataclass(frozen=True)
class Distributed:
    nproc: Count = 1
    strategy: Literal["ddp", "stage1", "stage2", "stage3"] = "ddp"
    offload: bool = False
    sync_batch_norm: bool = False
    find_unused_parameters: bool | None = None
    timeout: Positive = 300.0

    def __post_init__(self) -> None:
        if self.offload and self.strategy == "ddp":
            raise UserError("distributed.offload: ddp has no sharded state to offload. Use stage1, 2 or 3.")


@dataclass(frozen=True, kw_only=True)
class CallbackConfig(Target):
    every_rank: bool = False
    section = "callbacks"


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    seed: Annotated[int, Bound("from 0 to 4294967295", lambda value: 0 <= value < 2**32)] = 0
    device: str = "auto"
    output_dir: str | None = None
    resume: str | None = None
    profile: bool | Count = False
    auto: Auto | None = None
    train: Loop = field(default_factory=Loop)
    eval: Evaluation = field(default_factory=Evaluation)
    distributed: Distributed = field(default_factory=Distributed)
    distill: Distill = field(default_factory=Distill)
    amp: AmpConfig = field(default_factory=AmpConfig)
    data: DataConfig
    model: ModelConfig
    loss: LossConfig
    optimizer: OptimizerConfig
    schedule: ScheduleConfig
    callbacks: tuple[CallbackConfig, ...] = ()

    def __post_init__(self) -> None:
        kind, pattern = _METRICS[self.multilabel]
        for key, names in (("metrics", self.eval.metrics), ("monitor", [self.monitor])):
            for name in names:
                if name not in _SHARED_METRICS and not re.fullmatch(pattern, name):
                    own = "map" if self.multilabel else "top1, top5 or any topK, mean_per_class"
                    choices = ", ".join([own, *_SHARED_METRICS])
                    raise UserError(f"eval.{key}: {name!r} is no metric for {kind} data. Use {choices}.")
        if self.multilabel and self.activation == "softmax":
            raise UserError(
                f"loss: {self.loss.name} gives softmax scores, which need one class per image. "
                "Use loss=bce for multi-label data."
            )
        if self.resume == "auto" and self.output_dir is None:
            raise UserError("resume=auto continues output_dir, which is not set.")

    def check_for_training(self) -> None:
        """The combinations that only training refuses."""
        self.schedule.check_rate(self.optimizer.lr)
        if self.auto and not (self.train.minutes and self.train.fit_head and self.model.pretrained):
            raise UserError(
                "experiment=auto fits a head to pretrained models in a given time. It needs train.minutes, "
                "train.fit_head and model.pretrained. To train without one of them, use experiment=finetune."
            )
        if self.distill.enabled and self.outputs_probabilities:
            raise UserError("distill: a student must output logits. Use loss=bce instead of bce_probability.")
        if self.distill.unlabelled is not None and not isinstance(self.data, FileData):
            raise UserError("distill.unlabelled: image files can join only data=folder or data=list.")

    def with_train(self, **values: Any) -> "TrainConfig":
        """A copy with other values for these keys of the `train` section."""
        return dataclasses.replace(self, train=dataclasses.replace(self.train, **values))

    def on_the_unit_scale(self, earlier: "TrainConfig | None") -> "TrainConfig":
        """With each mean and std for pixels from 0 to 1, unless an `earlier` run was trained with them."""
        config = self
        for key in ("data", "distill"):
            section, before = getattr(self, key), getattr(earlier, key, None)
            if (
                before is None
                or section.mean not in (None, before.mean)
                or section.std not in (None, before.std)
            ):
                mean, std = on_the_unit_scale(section.mean, section.std, key)
                config = dataclasses.replace(
                    config, **{key: dataclasses.replace(section, mean=mean, std=std)}
                )
        return config

    @property
    def multilabel(self) -> bool:
        return self.data.is_multilabel

    @property
    def matches_features(self) -> bool:
        mixes = self.data.mix.mixup_alpha or self.data.mix.cutmix_alpha
        return bool(self.distill.enabled and self.distill.features and not mixes)

    @property
    def normal_class(self) -> str | None:
        return None if self.multilabel else self.eval.normal_class

    @property
    def monitor(self) -> str:
        """The metric that picks the best checkpoint, stops early and is returned to a sweeper."""
        return self.eval.monitor or ("map" if self.multilabel else "top1")

    @property
    def assessed_metric(self) -> str:
        """The one that is set against a baseline. A loss has no scale for that."""
        return self.metrics(0)[0] if self.monitor in PENALTIES else self.monitor

    def metrics(self, classes: int) -> tuple[str, ...]:
        """What an evaluation reports. The headline metric always comes first."""
        if self.multilabel:
            return ("map", *(self.eval.metrics or ["f1"]))
        usual = ["top5"] if classes > 5 else []
        return ("top1", *(self.eval.metrics or usual))

    @property
    def eval_batch_size(self) -> int:
        return self.eval.batch_size or self.train.images_per_pass

    def spelled_out(self, classes: int) -> "TrainConfig":
        """With the value of each key that the other keys decide."""
        evaluation = dataclasses.replace(
            self.eval,
            batch_size=self.eval_batch_size,
            metrics=tuple(dict.fromkeys(self.metrics(classes))),
            monitor=self.monitor,
        )
        return dataclasses.replace(self, eval=evaluation)

    @property
    def activation(self) -> Activation:
        return self.loss.activation_for(self.multilabel)

    @property
    def outputs_probabilities(self) -> bool:
        return self.activation == "none"

    @property
    def scores_are_independent(self) -> bool:
        """Whether each class's score is a sigmoid of its own, rather than a share of a softmax."""
        return self.activation != "softmax"


def parse_train_config(values: dict[str, Any]) -> TrainConfig:
    values = {key: without_list_keys(value) if key == "data" else value for key, value in values.items()}
    values.pop("targets", None)  # It says what a checkpoint may call, and is no setting of a run.
    if missing := [
        group for group in ("data", "model", "loss", "optimizer", "schedule") if group not in values
    ]:
        raise UserError(
            f"{missing[0]}: this key is required. Your config file starts with defaults: [train, _self_]"
        )
    loss, data = values["loss"], values["data"]
    if isinstance(loss, dict) and loss.get("name") == "auto":
        multilabel = convert(DataConfig, data, "data").is_multilabel
        values["loss"] = {**loss, "name": "bce" if multilabel else "cross_entropy"}
    return parse(TrainConfig, values)
