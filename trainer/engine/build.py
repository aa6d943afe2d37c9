"""From a config to the parts of a run. Training and `diagnose` both start here."""

import dataclasses
import logging
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from trainer import amp, losses, optim
from trainer.config.losses import LossConfig, loss_terms
from trainer.config.optimizers import OptimizerConfig
from trainer.config.schedules import ScheduleConfig
from trainer.config.train import TrainConfig
from trainer.data.sources import Dataset, Images
from trainer.data.transforms.device_stage import Augment
from trainer.data.transforms.pipeline import Pipeline
from trainer.engine import classifier
from trainer.models.classifier import Classifier
from trainer.models.factory import freeze
from trainer.optim import abilities
from trainer.optim.master_weights import Stepper
from trainer.reporting import class_counts
from trainer.runs.checkpoint import Checkpoint
from trainer.runtime.errors import UserError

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


def build_parts(
    config: TrainConfig,
    data: Dataset | None,
    device: torch.device,
    saved: Checkpoint | None,
    target: str | None,
) -> Parts:
    """With the weights of a `saved` run, which needs no `data`. `target` is the model's factory, if named."""
    if saved:
        student, classes = classifier.restore(saved, device, target, "model._target_"), saved.classes
    elif data:
        student, classes = classifier.build(config, config.model, "model", data, device), data.classes

    def counts() -> list[int]:
        if data is None:
            raise UserError("loss.class_weights=balanced needs the training data. Give a run folder.")
        return list(class_counts.counted(data.train.labels, classes).values())

    config = dataclasses.replace(config, loss=config.loss.for_classes(classes, counts))
    loss = loss_for(config.loss, len(classes), data.train if data else None, saved).to(device)
    policy, wanted = classifier.make_policy(config.amp, device), student.preprocessing
    config = dataclasses.replace(
        config,
        model=config.model.settled(student.model),
        amp=dataclasses.replace(config.amp, dtype=policy.dtype),
        data=dataclasses.replace(config.data, image_size=wanted.size, mean=wanted.mean, std=wanted.std),
        train=dataclasses.replace(config.train, channels_last=student.channels_last),
        loss=config.loss.settled(terms_of(loss), config.multilabel),
    )
    if config.outputs_probabilities:
        classifier.require_probabilities(student)
    freeze(student.model, config.model.freeze)
    return Parts(config, student, policy, loss, Augment(config.data, len(classes)))


def build_loss(config: LossConfig, classes: int, labels: Tensor | None = None) -> nn.Module:
    """`labels` are those of a whole split, for a loss that weighs each by its rarity."""
    return _added([(term.weight, term.build(classes, labels)) for term in loss_terms(config)])


def loss_for(config: LossConfig, classes: int, images: Images | None, saved: Checkpoint | None) -> nn.Module:
    """The loss for a split, with what it had learnt in a `saved` run of the same loss."""
    loss = build_loss(config, classes, images.labels if images and config.needs_labels else None)
    if saved and (learnt := saved.tensors.get("loss")) and _kinds(config) == _kinds(saved.config.loss):
        try:
            loss.load_state_dict(learnt)
        except RuntimeError as error:
            reason = " ".join(str(error).split())[:300]
            raise UserError(f"loss: it no longer fits its parameters in {saved.path}: {reason}") from None
    return loss


def for_another_split(config: LossConfig, loss: nn.Module, classes: int, images: Images) -> nn.Module:
    """Terms that follow a split's labels are built anew. The others are shared, with what they learn."""
    terms = zip(loss_terms(config), terms_of(loss), strict=True)
    return _added(
        [(t.weight, t.build(classes, images.labels) if t.needs_labels else built) for t, built in terms]
    )


def _added(terms: list[tuple[float, nn.Module]]) -> nn.Module:
    return terms[0][1] if [weight for weight, _ in terms] == [1] else losses.WeightedSum(terms)


def terms_of(loss: nn.Module) -> list[nn.Module]:
    return list(loss.terms) if isinstance(loss, losses.WeightedSum) else [loss]


def _kinds(config: LossConfig) -> list[str]:
    return [getattr(term, "_target_", term.name) for term in loss_terms(config)]


def loss_parameters(loss: nn.Module, model: nn.Module) -> dict[str, Tensor]:
    """By the names that the optimizer's keys and the checkpoint know them under."""
    taken = dict(model.named_parameters())
    named = {f"loss.{name.removeprefix('inner.')}": param for name, param in loss.named_parameters()}
    return {name + "+" * (name in taken): param for name, param in named.items()}


def build_optimizer(
    config: OptimizerConfig,
    model: nn.Module,
    owned: dict[str, Tensor] | None = None,
    loss: nn.Module | None = None,
) -> Stepper:
    """With `owned`, it is one of several ranks': it steps those tensors, and clipping is done for it."""
    groups = optim.parameter_groups(
        model,
        config.lr,
        decay_norms_and_biases=config.decay_norms_and_biases,
        no_decay=config.no_decay,
        no_decay_if_present=config.no_decay_if_present,
        lr_multipliers=dict(config.lr_multipliers),
        layer_decay=config.layer_decay,
        further=None if loss is None else loss_parameters(loss, model),
    )
    if owned is not None:
        stand_ins = {id(param): owned[name] for name, param in model.named_parameters()}
        groups = [{**group, "params": [stand_ins.get(id(p), p) for p in group["params"]]} for group in groups]
    given = {id(param) for group in groups for param in group["params"]}
    optimizer = config.build(groups)
    require_steppable(config, optimizer, sharded=False)
    _follow_schedule(config, optimizer, given)
    stepper = optim.with_masters(optimizer)
    if isinstance(stepper, optim.MasterWeights):
        stepper.code = config.code
    if owned is None:
        stepper.clip_norm = config.clip_norm or stepper.clip_norm
        stepper.clip_tensor_norm = config.clip_tensor_norm or stepper.clip_tensor_norm
    return stepper


def _follow_schedule(config: OptimizerConfig, optimizer: torch.optim.Optimizer, given: set[int]) -> None:
    """A factory may regroup the parameters. A group then keeps its rate's ratio to `optimizer.lr`."""
    held = {id(param) for group in optimizer.param_groups for param in group["params"]}
    if held != given:
        raise config.code.error(
            f"must optimize the {len(given)} parameters that it is given, but leaves out "
            f"{len(given - held)} and adds {len(held - given)}. For fewer, use model.freeze."
        )
    for group in optimizer.param_groups:
        rate, multiplier = group.get("lr"), group.get("lr_multiplier", 1.0)
        if config.lr and rate is not None and float(rate) != config.lr * multiplier:
            group["lr_multiplier"] = float(rate) / config.lr


def require_steppable(config: OptimizerConfig, optimizer: torch.optim.Optimizer, sharded: bool) -> None:
    if reason := abilities.why_not_steppable(optimizer):
        raise config.code.error(f"{reason}, which the trainer cannot give it. Choose another optimizer.")
    if sharded and not abilities.works_on_shards(optimizer):
        raise config.code.error(
            "may need whole tensors, and a sharded strategy gives each rank a part of each. "
            "Use distributed.strategy=ddp, or an elementwise optimizer such as adamw or lion."
        )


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
