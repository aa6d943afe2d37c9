"""The configs of the commands that read a checkpoint. Their sections override the checkpoint's own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from trainer.config import mappings, stored_table
from trainer.config.data import LIST_FILE_KEYS
from trainer.config.idle_keys import IdleKey
from trainer.config.schema import Count, Fraction, Natural, NonNegative, parse, to_plain
from trainer.config.train import TrainConfig
from trainer.runtime.errors import UserError


@dataclass(frozen=True)
class Factory:
    """Naming a custom part's factory is what allows it to be called."""

    _target_: str | None = None


@dataclass(frozen=True, kw_only=True)
class FromCheckpoint:
    checkpoint: str
    output_dir: str | None = None
    model: Factory = field(default_factory=Factory)
    targets: str | tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class EvalConfig(FromCheckpoint):
    device: str = "auto"
    split: Literal["val", "test"] = "val"
    amp: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    eval: dict[str, Any] = field(default_factory=dict)
    loss: Factory = field(default_factory=Factory)


@dataclass(frozen=True, kw_only=True)
class InferConfig(FromCheckpoint):
    input: str | tuple[str, ...]
    device: str = "auto"
    batch_size: Count = 64
    workers: Natural | None = None
    top_k: Count | None = None
    threshold: Fraction | None = None
    amp: dict[str, Any] = field(default_factory=dict)
    format: Literal["jsonl", "csv"] = "jsonl"
    embeddings: bool = False
    heatmaps: bool = False
    unknown: bool = False
    page: Natural | None = None
    thresholds: bool | str | None = None

    def __post_init__(self) -> None:
        if self.thresholds and self.threshold is not None:
            raise UserError("threshold and thresholds both say when a class is listed. Keep one.")


@dataclass(frozen=True, kw_only=True)
class ExportConfig(FromCheckpoint):
    format: Literal["onnx", "pt2", "timm"] = "onnx"
    input: Literal["tensor", "image"] = "tensor"
    opset: Count | None = None
    amp: dict[str, Any] = field(default_factory=dict)
    quantize: Literal["int8"] | None = None
    max_drop: NonNegative = 0.01
    unknown: bool = False
    calibration_images: Count = 256
    data: dict[str, Any] = field(default_factory=dict)
    thresholds: bool | str | None = None

    def __post_init__(self) -> None:
        if self.quantize and self.format != "onnx":
            raise UserError(f"quantize: int8 is written as ONNX, not as format={self.format}.")
        if self.format != "onnx" and (self.input == "image" or self.opset):
            raise UserError(
                f"{'opset' if self.opset else 'input=image'}: it is for ONNX, not format={self.format}."
            )
        if self.amp not in ({}, {"level": "O0"}) and (self.quantize or self.format == "timm"):
            other = "quantize=int8 starts from" if self.quantize else "format=timm holds"
            raise UserError(f"amp: {other} the fp32 weights. Leave out the amp keys.")
        if self.unknown and (self.format != "onnx" or self.amp not in ({}, {"level": "O0"})):
            raise UserError(
                "unknown: it is for an ONNX file in fp32 or int8. Leave out format and the amp keys."
            )
        if fixed := [key for key in self.data if key in _PREPROCESSING and key != "workers"]:
            raise UserError(f"data.{fixed[0]}: an exported model keeps the preprocessing of its run.")

    @property
    def reads_images(self) -> bool:
        return bool(self.quantize) or self.input == "image" or self.unknown

    def idle_keys(self) -> Iterator[IdleKey]:
        if not self.quantize:
            own = ("max_drop", "calibration_images")
            changed = [key for key in own if getattr(self, key) != getattr(ExportConfig, key)]
            for key in (*changed, *(f"data.{key}" for key in self.data if not self.reads_images)):
                yield IdleKey(key, "it is for quantize=int8")


# What a model must be given whatever data set it reads.
_PREPROCESSING = """
    image_size mean std workers eval_transforms intensity_range page bands background decoding
""".split()
_TRAINING_ONLY = """
    amp.master_grad amp.loss_scale amp.on_overflow amp.max_heals amp.teacher_fp32_modules eval.every
    data.train_transforms data.mix data.multi_scale data.max_unreadable data.fast_decode
    data.cache data.sampler
""".split()
_TARGETS = ("target_recall", "target_specificity")
_CASTING = ("dtype", "use_promote", "custom_white_list", "custom_black_list", "fp32_modules")


def _leave_the_root(data: dict[str, Any]) -> None:
    """Makes a data section's files relative to its root, so that they are looked for under a new root."""
    data.pop("val_root", None)
    data.pop("test_root", None)
    for key in LIST_FILE_KEYS:
        path = data.get(key)
        if path and Path(path).is_relative_to(data["root"]) and not stored_table.name_in(path):
            data[key] = str(Path(path).relative_to(data["root"]))


def on_top(trained: TrainConfig, composed: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    """A run's config, with the values that the overridden `keys` have in a freshly `composed` one."""
    values = to_plain(trained) | {
        key: composed.get(key) for key in ("device", "output_dir", "resume", "profile")
    }
    if "data.root" in keys and values["data"].get("root"):
        _leave_the_root(values["data"])
    # Groups come before the keys inside them.
    for *path, last in sorted((key.split(".") for key in keys), key=len):
        if (path or [last])[0] in values:
            source, target = composed, values
            for name in path:
                if not isinstance(source.get(name), dict):  # A list's item was changed, or a key removed.
                    last = name
                    break
                target[name] = target[name] if isinstance(target.get(name), dict) else {}
                source, target = source[name], target[name]
            if isinstance(target.get("args"), dict):
                target["args"].pop(last, None)  # An argument may be written beside its target.
            if last not in source:
                target.pop(last, None)
            else:
                target[last] = source[last]
    return values


def overridden(trained: TrainConfig, **sections: dict[str, Any]) -> TrainConfig:
    """A run's config with some keys replaced. Another kind of data keeps only the preprocessing."""
    values, data = to_plain(trained), sections.get("data", {})
    if data.get("name", trained.data.name) != trained.data.name:
        files = data["name"] in ("folder", "list", "custom")
        values["data"] = {key: values["data"][key] for key in _PREPROCESSING}
        values["data"] |= {"channels": len(values["data"]["mean"])} if files else {}
    elif "root" in data and "root" in values["data"]:
        _leave_the_root(values["data"])
    # A list that is given now takes the place of however the run divided its images.
    if data.get("val_list"):
        values["data"] |= {"folds": None, "fold": 0}
    if (data.get("val_list") or data.get("test_list")) and "columns" in values["data"]:
        values["data"]["columns"]["split"] = None
    if data.get("name") in ("list", "custom"):
        values["data"]["multilabel"] = trained.multilabel
    if any(sections.get("eval", {}).get(key) for key in _TARGETS):  # One takes the place of the other.
        values["eval"] |= dict.fromkeys(_TARGETS)
    for name, changes in sections.items():
        for key, value in changes.items():
            values[name].get("args", {}).pop(key, None)  # An argument may be written beside its target.
            old = values[name].get(key)
            is_a_section = isinstance(old, dict) and isinstance(value, dict) and key not in mappings.KEYS
            values[name][key] = old | value if is_a_section else value
    config = parse(TrainConfig, values)
    if config.multilabel != trained.multilabel:
        raise UserError(
            f"data: the checkpoint is for {'multi' if trained.multilabel else 'single'}-label data."
        )
    if config.data.stated_channels not in (None, len(trained.data.mean or ())):
        raise UserError("data.channels: it must stay as the checkpoint was trained.")
    return config


def for_inference(trained: TrainConfig, amp: dict[str, Any], dtype: str | None = None) -> TrainConfig:
    """The config for predicting: in fp32, or with the given `amp` keys on top of the run's own.

    A dtype that is given for a run at O0 implies O2. `dtype` stands in for one that is not given.
    """
    if not amp:
        return overridden(trained, amp={"level": "O0"})
    implied = {"level": "O2"} if trained.amp.level == "O0" and "dtype" in amp else {}
    if dtype and amp.get("dtype", "auto") == "auto":
        amp = {**amp, "dtype": dtype}
    return overridden(trained, amp=implied | amp)


def idle_after_training(config: TrainConfig, **sections: dict[str, Any]) -> Iterator[IdleKey]:
    for key in (f"{name}.{key}" for name, changes in sections.items() for key in changes):
        if key in _TRAINING_ONLY:
            yield IdleKey(key, "it matters only in training")
        elif key == "data.num_classes":
            yield IdleKey(key, "the classes are the checkpoint's")
        elif config.amp.level == "O0" and key.removeprefix("amp.") in _CASTING:
            yield IdleKey(key, "amp.level is O0, which casts nothing")
        elif config.amp.level != "O2" and key == "amp.use_promote":
            yield IdleKey(key, "it matters only at O2")
