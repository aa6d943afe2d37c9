"""Everything that a run trains with, built from its config, and its saved state."""

import dataclasses
import gc
import logging
import random
from collections.abc import Generator, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer import amp, optim
from trainer.amp import fp32_convolution
from trainer.config.amp import AmpConfig
from trainer.config.idle_keys import idle_keys
from trainer.config.schema import parse, to_plain
from trainer.config.train import TrainConfig
from trainer.data.loading.batches import (
    Batch,
    TrainingOrder,
    default_workers,
    load_batches,
    sampling_shares,
    without_unreadable,
)
from trainer.data.loading.reductions import attach_cache
from trainer.data.loading.unreadable import SkippedImages
from trainer.data.sources import FileImages
from trainer.data.split_record import SplitRecord
from trainer.distributed.replica import DataParallel
from trainer.distributed.strategies import distribute
from trainer.distributed.world import ALONE, World
from trainer.engine import build, checks, classifier
from trainer.engine.callbacks.user import UserCallbacks
from trainer.engine.class_weights import share_normalisers
from trainer.engine.step import TrainingStep
from trainer.engine.symptoms import Symptoms
from trainer.engine.teacher import Teacher
from trainer.evaluation import thresholds
from trainer.evaluation.scoring import Scores
from trainer.models.classifier import Classifier
from trainer.models.factory import frozen_norms
from trainer.models.recompute import recompute_activations
from trainer.runs import resuming, run_data
from trainer.runs.checkpoint import Checkpoint, on_host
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
    symptoms: Symptoms = field(default_factory=Symptoms)
    heals: list[dict[str, Any]] = field(default_factory=list)
    unhealed: dict[str, Any] = field(default_factory=dict)  # what the healed keys of `amp` were at first


class Training:
    """`config` is the given one, with what the data, the device and the parts decided."""

    def __init__(
        self,
        config: TrainConfig,
        device: torch.device,
        resumed: Checkpoint | None = None,
        world: World = ALONE,
    ) -> None:
        checks.check(config, device, world.size, resumed is not None)
        self.world = world
        self.callbacks = UserCallbacks(config.callbacks, world)
        _seed(config.seed)  # A user's own data set may draw its split.
        data, data_config = run_data.for_training(config.data, resumed)
        self.data, config = data, dataclasses.replace(config, data=data_config)
        notes = thresholds.idle_keys(config.eval, data.classes, config.multilabel)
        _seed(config.seed)
        self._split: dict[str, Tensor] = {}
        if isinstance(data.train, FileImages) and isinstance(data.val, FileImages):
            earlier = SplitRecord.load(resumed.tensors.get("split")) if resumed else None
            self._split = SplitRecord.of(data.train, data.val, data.pool is not None, earlier).state_dict()
        if resumed:
            resuming.require_same_run(resumed, config, data.classes)
            dtype = classifier.make_policy(config.amp, device).dtype
            config = dataclasses.replace(config, amp=resuming.with_heals(resumed, config.amp, dtype))
        parts = build.build_parts(config, data, device, resumed, getattr(config.model, "_target_", None))
        self.config, self.pipeline = parts.config, parts.pipeline()
        on_cpu = device.type == "cpu"
        self.idle_notes = [*idle_keys(config, parts.policy.dtype, world.size, on_cpu), *notes]
        self.order = self._order(parts.student)
        self.steps_per_epoch = self.order.steps_per_epoch
        loop = config.train
        self.total_steps = loop.epochs * self.steps_per_epoch if loop.max_steps is None else loop.max_steps
        self.progress = Progress(evaluation_due=not self.total_steps)
        self.resumed_step = 0  # as the checkpoint numbered it
        self.skipped_images = SkippedImages(
            data.train,
            getattr(config.data, "max_unreadable", 0.0),
            resumed.state.get("unreadable", ()) if resumed else (),
        )
        self._parts = parts
        self.step = self._step(parts)
        self.validation_loss = parts.loss
        if config.loss.needs_labels:
            self.validation_loss = build.for_another_split(
                config.loss, parts.loss, len(data.classes), data.val
            )
            self.validation_loss.to(device)
        if resumed:
            self._restore(resumed)
            resuming.warn_of_changes(resumed, self.config)
        if self.progress.steps > self.total_steps:
            raise UserError(
                f"resume: the run has taken {self.progress.steps} steps, but these settings end it after "
                f"{self.total_steps}. Raise train.epochs or train.max_steps."
            )

    def _order(self, student: Classifier) -> TrainingOrder:
        data, loop = self.config.data, self.config.train
        sizes = data.training_sizes
        classifier.require_sizes(student, sizes)
        attach_cache(self.data, data, student.preprocessing, sizes)
        batches, ranks = (
            (loop.batch_size, loop.accumulate, loop.drop_last),
            (self.world.rank, self.world.size),
        )
        shares = sampling_shares(data, self.data.train)
        return TrainingOrder(len(self.data.train), *batches, self.config.seed, *ranks, sizes, shares)

    def _step(self, parts: build.Parts, teacher: Teacher | None = None) -> TrainingStep:
        config, loop, student, policy = self.config, self.config.train, parts.student, parts.policy
        wanted = student.preprocessing
        example = student.normalize(torch.zeros(2, wanted.channels, *wanted.size, dtype=torch.uint8))
        if policy.level == "O0" and student.device.type == "cpu" and not loop.compile:
            fp32_convolution.install(student.model)
        replica = distribute(student.model, policy, config, self.world, example)
        replica.train_beside(parts.loss)
        student.model, owned = replica.model, replica.owned_parameters() if self.world.size > 1 else None
        optimizer = build.build_optimizer(config.optimizer, student.model, owned, parts.loss)
        fused = optimizer if isinstance(optimizer, optim.MultiPrecisionOptimizer) else None
        if isinstance(optimizer, optim.MasterWeights):
            build.require_steppable(config.optimizer, optimizer.optimizer, replica.holds_shards)
        if blocks := loop.activation_checkpointing:
            recompute_activations(student.model, () if blocks is True else blocks)
        if loop.ema_decay and not loop.ema_warmup and (stale := loop.ema_decay**self.total_steps) > 0.05:
            log.warning(
                f"After this run's {self.total_steps} steps the EMA is still {stale:.0%} initial weights. "
                "Lower train.ema_decay, or set train.ema_warmup=true."
            )
        return TrainingStep(
            classifier=student,
            replica=replica,
            frozen_norms=frozen_norms(student.model) if config.model.freeze else [],
            augment=parts.augment,
            policy=policy,
            loss=parts.loss,
            teacher=teacher
            or (Teacher(config, self.data, student, policy) if config.distill.enabled else None),
            optimizer=optimizer,
            schedule=build.build_schedule(
                config.schedule, config.optimizer.lr, self.total_steps, self.steps_per_epoch
            ),
            scaler=amp.LossScaler(policy),
            ema=optim.EMA(replica.owned, loop.ema_decay, loop.ema_warmup, fused) if loop.ema_decay else None,
            seed=config.seed,
            shares=share_normalisers(parts.loss, self.order, self.data.train),
        )

    def recast(self, policy: amp.Policy) -> None:
        """Go on under another policy, in just the state that a resumed run would have."""
        state, tensors = self._learnt()
        tensors = {section: on_host(part) for section, part in tensors.items()}
        teacher, student = self.step.teacher, self._parts.student
        student.model = self.step.replica.dissolve(self.weights)
        # The old state must make room for the new. The rest stays, for the summary of a run that fails here.
        vars(self.step).update(optimizer=None, ema=None)
        gc.collect()
        self.config = dataclasses.replace(self.config, amp=parse(AmpConfig, to_plain(policy)))
        if teacher:
            teacher.follow(policy)
        self.step = self._step(dataclasses.replace(self._parts, policy=policy), teacher)
        self._load_learnt(state, tensors)
        self.step.enter_training_mode()

    def batches_of(self, steps: Iterable[int], rank: int | None = None) -> Generator[Batch, None, None]:
        """Those of this rank, or of the given one."""
        order = self.order if rank is None else dataclasses.replace(self.order, rank=rank)
        requests = (request for step in steps for request in order.requests(step, step + 1))
        loaded = load_batches(self.data.train, self.pipeline, requests, 0, torch.device("cpu"), strict=False)
        yield from map(without_unreadable, loaded)

    def _trained(self) -> dict[str, Tensor]:
        """What this rank's optimizer steps, by name."""
        replica = self.step.replica
        return replica.owned_parameters() | build.loss_parameters(self.step.loss, replica.model)

    def settings(self) -> dict[str, Any]:
        """The config with every automatic choice filled in. A checkpoint leaves this machine's out."""
        values, device = (
            to_plain(self.config.spelled_out(len(self.data.classes))),
            self.step.classifier.device,
        )
        values["resume"] = None  # It is how this process began, and no setting of the run.
        values["device"] = device.type if self.world.size > 1 else str(device)
        if self.config.data.workers is None:
            requests = self.order.requests(0, self.total_steps)
            values["data"]["workers"] = default_workers(self.data.train, self.pipeline, requests, device)[0]
        if isinstance(self.step.replica, DataParallel):
            values["distributed"]["find_unused_parameters"] = self.step.replica.finds_unused
        return values

    def weights(self, which: str = "raw", shared: bool = False) -> dict[str, Tensor]:
        """Whole fp32 weights. Here and in the checkpoints, every rank must take part."""
        replica, ema = self.step.replica, self.step.ema
        owned = ema.weights if which == "ema" and ema else optim.fp32_state_dict(replica.owned, shared)
        return {name: replica.whole(name, value) for name, value in owned.items()}

    def best_checkpoint(self, which: str, scores: Scores | None = None) -> Checkpoint:
        """With its `scores`, from which a resumed run can write the files that describe it."""
        tensors = {"model": self.weights(which), "scores": scores.state_dict() if scores else {}}
        state = {"weights": which, "steps": self.progress.steps, "heals": self.progress.heals}
        return self._checkpoint(state, tensors)

    def last_checkpoint(self) -> Checkpoint:
        """The masters are saved once, as the model, so a run can resume at any level."""
        state, tensors = self._learnt()
        of_callbacks, remembered = self.callbacks.named_state()
        state |= {
            "weights": "raw",
            "steps_per_epoch": self.steps_per_epoch,
            "unreadable": list(self.skipped_images.reasons),
            "callbacks": remembered,
            **to_plain(self.progress),
        }
        return self._checkpoint(state, {"model": self.weights(), **tensors, "callbacks": of_callbacks})

    def _learnt(self) -> tuple[dict[str, Any], dict[str, dict[str, Tensor]]]:
        """The state of the scaler, the optimizer and the EMA, whole."""
        step = self.step
        owned, rest = step.optimizer.named_state(self._trained())
        moments = {path: step.replica.whole(path.rpartition("/")[0], value) for path, value in owned.items()}
        averages = step.ema.state_dict().items() if step.ema else ()
        ema = {key: step.replica.whole(key.removeprefix("weights/"), value) for key, value in averages}
        return {"scaler": step.scaler.state_dict(), "optimizer": rest}, {"optimizer": moments, "ema": ema}

    def _load_learnt(self, state: dict[str, Any], tensors: dict[str, dict[str, Tensor]]) -> None:
        step, moments, averages = self.step, tensors["optimizer"].items(), tensors["ema"].items()
        owned = {path: step.replica.part(path.rpartition("/")[0], value) for path, value in moments}
        step.optimizer.load_named_state(self._trained(), owned, state.get("optimizer"))
        if step.ema and averages:
            step.ema.load_state_dict(
                {key: step.replica.part(key.removeprefix("weights/"), value) for key, value in averages}
            )
        step.scaler.load_state_dict(state["scaler"])

    @property
    def has_learnt(self) -> bool:
        return self.progress.steps > self.step.scaler.skipped_steps

    def overflow_checkpoint(self, step: int) -> Checkpoint:
        """The weights, with the batches of a step that overflowed."""
        batches: dict[str, Tensor] = {}
        loaded = (batch for rank in range(self.world.size) for batch in self.batches_of([step], rank))
        for index, batch in enumerate(loaded):
            batches |= {f"{index}/pixels": batch.pixels, f"{index}/labels": batch.labels}
            batches[f"{index}/seed"] = torch.tensor(batch.request.seed)
        state = {"weights": "raw", "steps": step, "fresh": not self.has_learnt}
        return self._checkpoint(state, {"model": self.weights(), "batch": batches})

    def _checkpoint(self, state: dict[str, Any], tensors: dict[str, dict[str, Tensor]]) -> Checkpoint:
        tensors |= {"loss": optim.fp32_state_dict(self.step.loss), "split": self._split}
        return Checkpoint(self.config, self.data.classes, self.step.classifier.preprocessing, state, tensors)

    def _restore(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.state
        scaler = {**state["scaler"], "incurable_steps": 0}
        recast = _casts(checkpoint.config.amp) != _casts(self.config.amp)
        if recast:
            # The saved scale suited other casts, or overflow drove it down. `diagnose` verifies from `init`.
            scaler["scale"] = self.step.policy.loss_scale.init
        self._load_learnt(state | {"scaler": scaler}, checkpoint.tensors)
        self.callbacks.load_named_state(checkpoint.tensors.get("callbacks", {}), state.get("callbacks", {}))
        names = {each.name for each in dataclasses.fields(Progress)} - {"symptoms"}
        self.progress = Progress(**{name: value for name, value in state.items() if name in names})
        self.resumed_step = self.progress.steps
        before = state.get("steps_per_epoch", self.steps_per_epoch)
        if before == self.steps_per_epoch and not recast:
            self.progress.symptoms = Symptoms(**state.get("symptoms", {}))
        if before != self.steps_per_epoch and self.config.train.max_steps is None:
            self.progress.steps = self.progress.steps * self.steps_per_epoch // before
            log.info(
                f"An epoch now has {self.steps_per_epoch} steps, not {before}, so the steps are renumbered."
            )


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _casts(config: AmpConfig) -> tuple[Any, ...]:
    return config.fp32_modules, config.custom_black_list, config.custom_white_list, config.loss_scale.init
