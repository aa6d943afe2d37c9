"""Everything that a run trains with, built from its config, and its saved state."""

import dataclasses
import logging
import random
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer import amp, optim
from trainer.amp import fp32_convolution
from trainer.checkpoints import resuming
from trainer.checkpoints.checkpoint import Checkpoint
from trainer.config.data import decodes_fast
from trainer.config.schema import to_plain
from trainer.config.train import TrainConfig
from trainer.data import datasets
from trainer.data.loading.batches import TrainingOrder, load_batches, without_unreadable
from trainer.data.loading.reductions import attach_cache
from trainer.data.loading.unreadable import SkippedImages
from trainer.data.transforms.device_stage import Augment
from trainer.data.transforms.pipeline import Pipeline
from trainer.distributed.strategies import distribute
from trainer.distributed.world import ALONE, World
from trainer.engine import classifier, parts
from trainer.engine.step import TrainingStep
from trainer.engine.teacher import Teacher
from trainer.models.factory import freeze, frozen_norms
from trainer.models.recompute import recompute_activations
from trainer.runtime.errors import UserError

log = logging.getLogger(__name__)


@dataclass
class Progress:
    """How far a run has come. `best` and `last` describe evaluations."""

    steps: int = 0
    best: dict[str, Any] | None = None
    last: dict[str, Any] = field(default_factory=dict)
    evaluations_since_best: int = 0
    evaluation_due: bool = False  # that of the latest step was cut short
    # For the summary of a resumed run that has no step left to take:
    images_per_s: float = 0.0
    promote_decided: int | None = None


class Training:
    """`config` is the given one with every automatic choice filled in."""

    def __init__(
        self,
        config: TrainConfig,
        device: torch.device,
        resumed: Checkpoint | None = None,
        world: World = ALONE,
    ) -> None:
        self.world = world
        data_config = datasets.with_absolute_paths(config.data)
        self.data = data = datasets.load(data_config)
        random.seed(config.seed)
        np.random.seed(config.seed)
        torch.manual_seed(config.seed)
        if resumed:
            resuming.require_same_run(resumed, config, data.classes)
            target = getattr(config.model, "_target_", None)
            student = classifier.restore(resumed, device, target, "model._target_")
        else:
            student = classifier.build(config, config.model, "model", data, device)
        policy, wanted, loop = classifier.make_policy(config.amp, device), student.preprocessing, config.train
        self.config = dataclasses.replace(
            config,
            amp=dataclasses.replace(config.amp, dtype=policy.dtype),
            data=dataclasses.replace(data_config, image_size=wanted.size, mean=wanted.mean, std=wanted.std),
            train=dataclasses.replace(loop, channels_last=student.channels_last),
        )
        if config.outputs_probabilities:
            classifier.require_probabilities(student)
        self.pipeline = Pipeline(config.data.train_transforms, wanted, decodes_fast(config.data))
        sizes = tuple((size, size) if isinstance(size, int) else size for size in config.data.multi_scale)
        classifier.require_sizes(student, sizes)
        attach_cache(data, data_config, wanted, sizes)
        self.order = TrainingOrder(
            len(data.train),
            loop.batch_size,
            loop.accumulate,
            loop.drop_last,
            config.seed,
            world.rank,
            world.size,
            sizes,
        )
        self.steps_per_epoch = self.order.steps_per_epoch
        self.total_steps = loop.max_steps or loop.epochs * self.steps_per_epoch
        self.progress = Progress()
        self.skipped_images = SkippedImages(
            data.train,
            getattr(config.data, "max_unreadable", 0.0),
            resumed.state.get("unreadable", ()) if resumed else (),
        )
        self.resumed_step = 0  # as the checkpoint numbered it

        freeze(student.model, config.model.freeze)
        example = student.normalize(torch.zeros(2, wanted.channels, *wanted.size, dtype=torch.uint8))
        if policy.level == "O0" and device.type == "cpu" and not loop.compile:
            fp32_convolution.install(student.model)
        replica = distribute(student.model, policy, config, world, example)
        student.model, owned = replica.model, replica.owned_parameters() if world.size > 1 else None
        optimizer = parts.build_optimizer(config.optimizer, student.model, owned)
        if loop.activation_checkpointing:
            recompute_activations(
                student.model, () if loop.activation_checkpointing is True else loop.activation_checkpointing
            )
        self.step = TrainingStep(
            classifier=student,
            replica=replica,
            frozen_norms=frozen_norms(student.model) if config.model.freeze else [],
            augment=Augment(config.data, len(data.classes)),
            policy=policy,
            loss=parts.build_loss(config.loss, len(data.classes), data.train.labels).to(device),
            teacher=Teacher(config, data, student, policy) if config.distill.enabled else None,
            optimizer=optimizer,
            schedule=parts.build_schedule(
                config.schedule, config.optimizer.lr, self.total_steps, self.steps_per_epoch
            ),
            scaler=amp.LossScaler(policy),
            ema=optim.EMA(replica.owned, loop.ema_decay, loop.ema_warmup, optimizer)
            if loop.ema_decay
            else None,
        )
        self.validation_loss = parts.build_loss(config.loss, len(data.classes), data.val.labels).to(device)
        if loop.ema_decay and not loop.ema_warmup and (stale := loop.ema_decay**self.total_steps) > 0.05:
            log.warning(
                f"After this run's {self.total_steps} steps the EMA is still {stale:.0%} initial weights. "
                "Lower train.ema_decay, or set train.ema_warmup=true."
            )
        if resumed:
            self._restore(resumed)
            resuming.warn_of_changes(resumed, self.config)
        if self.progress.steps > self.total_steps:
            raise UserError(
                f"resume: the run has taken {self.progress.steps} steps, but these settings end it after "
                f"{self.total_steps}. Raise train.epochs or train.max_steps."
            )

    def weights(self, which: str = "raw") -> dict[str, Tensor]:
        """Whole fp32 weights. Here and in the checkpoints, every rank must take part."""
        replica, ema = self.step.replica, self.step.ema
        owned = ema.weights if which == "ema" and ema else optim.fp32_state_dict(replica.owned)
        return {name: replica.whole(name, value) for name, value in owned.items()}

    def best_checkpoint(self, which: str) -> Checkpoint:
        return self._checkpoint(
            {"weights": which, "steps": self.progress.steps}, {"model": self.weights(which)}
        )

    def last_checkpoint(self) -> Checkpoint:
        """The masters are saved once, as the model, so a run can resume at any level."""
        step = self.step
        params, moments = step.replica.owned_parameters(), {}
        for name, param in params.items():
            if "step" in (own := step.optimizer.state.get(param, {})):
                moments[f"{name}/step"] = own["step"]
                moments |= {
                    f"{name}/{key}": step.replica.whole(name, own[key]) for key in step.optimizer.moments
                }
        state = {
            "weights": "raw",
            "scaler": step.scaler.state_dict(),
            "steps_per_epoch": self.steps_per_epoch,
            "unreadable": list(self.skipped_images.reasons),
        }
        state |= to_plain(self.progress)
        averages = step.ema.state_dict().items() if step.ema else ()
        ema = {key: step.replica.whole(key.removeprefix("weights/"), value) for key, value in averages}
        return self._checkpoint(state, {"model": self.weights(), "optimizer": moments, "ema": ema})

    def overflow_checkpoint(self, step: int) -> Checkpoint:
        """The weights, with the batches of a step that overflowed."""
        orders = (dataclasses.replace(self.order, rank=rank) for rank in range(self.world.size))
        requests = [request for order in orders for request in order.requests(step, step + 1)]
        batches: dict[str, Tensor] = {}
        loaded = load_batches(self.data.train, self.pipeline, requests, 0, torch.device("cpu"), strict=False)
        for index, batch in enumerate(map(without_unreadable, loaded)):
            batches |= {f"{index}/pixels": batch.pixels, f"{index}/labels": batch.labels}
            batches[f"{index}/seed"] = torch.tensor(batch.request.seed)
        return self._checkpoint(
            {"weights": "raw", "steps": step}, {"model": self.weights(), "batch": batches}
        )

    def _checkpoint(self, state: dict[str, Any], tensors: dict[str, dict[str, Tensor]]) -> Checkpoint:
        return Checkpoint(self.config, self.data.classes, self.step.classifier.preprocessing, state, tensors)

    def _restore(self, checkpoint: Checkpoint) -> None:
        step, state = self.step, checkpoint.state
        params = step.replica.owned_parameters()
        for path, value in checkpoint.tensors["optimizer"].items():
            name, _, key = path.rpartition("/")
            if params[name].requires_grad:
                step.optimizer.state[params[name]][key] = step.replica.part(name, value).clone()
        if step.ema and checkpoint.tensors["ema"]:
            saved = checkpoint.tensors["ema"].items()
            step.ema.load_state_dict(
                {key: step.replica.part(key.removeprefix("weights/"), value) for key, value in saved}
            )
        step.scaler.load_state_dict({**state["scaler"], "incurable_steps": 0})
        names = {each.name for each in dataclasses.fields(Progress)}
        self.progress = Progress(**{name: value for name, value in state.items() if name in names})
        self.resumed_step = self.progress.steps
        before = state.get("steps_per_epoch", self.steps_per_epoch)
        if before != self.steps_per_epoch and not self.config.train.max_steps:
            self.progress.steps = self.progress.steps * self.steps_per_epoch // before
            log.info(
                f"An epoch now has {self.steps_per_epoch} steps, not {before}, so the steps are renumbered."
            )
