"""The config of `shrink`, and the training run that it stands for."""

from dataclasses import dataclass, field
from typing import Any, Literal

from trainer.config.after_training import FromCheckpoint, overridden
from trainer.config.schema import Count, Natural, NonNegative, Positive, to_plain
from trainer.config.train import TrainConfig, parse_train_config
from trainer.runtime.errors import UserError


@dataclass(frozen=True, kw_only=True)
class ShrinkConfig(FromCheckpoint):
    latency_ms: Positive
    students: tuple[str, ...]
    minutes: Positive = 5.0
    unlabelled: str | None = None
    resume: Literal["auto"] | None = None
    frame_size: tuple[Count, Count] | None = None
    max_drop: NonNegative = 0.01
    seed: Natural = 0
    device: str = "auto"
    data: dict[str, Any] = field(default_factory=dict)
    eval: dict[str, Any] = field(default_factory=dict)
    amp: dict[str, Any] = field(default_factory=dict)
    distill: dict[str, Any] = field(default_factory=dict)
    distributed: dict[str, Any] = field(default_factory=dict)
    train: dict[str, Any] = field(default_factory=dict)
    optimizer: dict[str, Any] = field(default_factory=dict)
    schedule: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.students:
            raise UserError("students: give at least one of timm's names.")
        if "minutes" in self.train:
            raise UserError("train.minutes: for shrink, that key is minutes.")
        if own := sorted(self.distill.keys() & {"checkpoint", "model", "target", "once", "unlabelled"}):
            raise UserError(f"distill.{own[0]}: shrink sets that from checkpoint, unlabelled and minutes.")

    def training(self, teacher: TrainConfig, checkpoint: str, unlabelled: str | None) -> TrainConfig:
        """The student's run, but for its model and its image size. `checkpoint` is the teacher's file."""
        kept = overridden(teacher, data=self.data, eval=self.eval)
        data: dict[str, Any] = {"image_size": None, "multi_scale": [], "mix": {}, "mean": None, "std": None}
        length = {"minutes": self.minutes, "fill_minutes": not {"epochs", "max_steps"} & self.train.keys()}
        return parse_train_config(
            {
                **{key: getattr(self, key) for key in ("seed", "device", "output_dir", "resume")},
                **{key: getattr(self, key) for key in ("amp", "distributed", "optimizer", "schedule")},
                "data": to_plain(kept.data) | {key: data[key] for key in data.keys() - self.data.keys()},
                "eval": to_plain(kept.eval) | {"batch_size": None, "every": 1} | self.eval,
                "train": length | self.train,
                "model": {"source": "timm", "name": self.students[0], "pretrained": True},
                "loss": {"name": "bce" if teacher.scores_are_independent else "cross_entropy"},
                "distill": self.distill | {"checkpoint": checkpoint, "once": True, "unlabelled": unlabelled},
            }
        )
