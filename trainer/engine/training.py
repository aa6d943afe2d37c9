"""Everything that a run trains with, built from its config, and its saved state."""

import contextlib
import dataclasses
import functools
import gc
import logging
import math
import random
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer import amp, optim
from trainer.amp import fp32_convolution
from trainer.config import references
from trainer.config.amp import AmpConfig
from trainer.config.idle_keys import IdleKey, idle_keys, idle_without_validation
from trainer.config.schema import parse, to_plain
from trainer.config.train import TrainConfig
from trainer.data import identity
from trainer.data.loading.batches import (
    Batch,
    KeptWorkers,
    default_workers,
    load_batches,
    sampling_shares,
    without_unreadable,
)
from trainer.data.loading.order import TrainingOrder
from trainer.data.loading.prefetch import on_device
from trainer.data.loading.reductions import attach_cache
from trainer.data.loading.unreadable import SkippedImages
from trainer.data.sources import FileImages
from trainer.distributed.exchange import exchange_of
from trainer.distributed.replica import DataParallel
from trainer.distributed.strategies import distribute
from trainer.distributed.world import ALONE, World
from trainer.engine import build, fitted_head, graphs, inheriting, length, objective, stored_scores
from trainer.engine.feature_match import FeatureMatch
from trainer.engine.norm_statistics import NormStatistics
from trainer.engine.state import LiveState, Progress
from trainer.engine.step import TrainingStep
from trainer.engine.symptoms import Symptoms
from trainer.engine.teacher import Teacher
from trainer.evaluation import thresholds
from trainer.evaluation.tally import Scores
from trainer.models import sources
from trainer.models.factory import frozen_norms, norms_with_statistics
from trainer.models.recompute import recompute_activations
from trainer.optim.building import build_optimizer, require_steppable
from trainer.runs import resuming, run_data
from trainer.runs.checkpoint import Checkpoint, on_host
from trainer.runs.folders import checkpoint_in
from trainer.runs.opening import SavedRun, open_run
from trainer.runtime import clock
from trainer.runtime.errors import UserError, log_once

log = logging.getLogger(__name__)


class Training:
    """`config` is the given one, with what the data, the device and the parts decided.

    Every rank must call the methods that gather weights, score or save.
    """

    folder: Path  # set by `write_to`
    validation_workers: KeptWorkers | None = None  # set while the loop runs

    def __init__(
        self, config: TrainConfig, device: torch.device, resumed: SavedRun | None = None, world: World = ALONE
    ) -> None:
        self.device, self.world = device, world
        saved = resumed.saved if resumed else None
        self.data, data_config, record = data_for(config, saved)
        self.train_images = identity.fingerprint(self.data.train, self.data.classes)
        self.val_images = identity.fingerprint(self.data.val, self.data.classes)
        config, classes = dataclasses.replace(config, data=data_config), self.data.classes
        idle_thresholds = thresholds.idle_keys(config.eval, classes, config.multilabel)
        _seed(config.seed)
        if saved:
            resuming.require_same_run(saved, config, classes)
            dtype = build.make_policy(config.amp, device).dtype
            config = dataclasses.replace(config, amp=resuming.with_heals(saved, config.amp, dtype))
            config = resuming.with_choices(saved, config)
        parts = self._parts = build.build_parts(config, self.data, device, resumed)
        self.config, self.pipeline = parts.config, parts.pipeline()
        self.pretrained_weights = None
        if config.model.pretrained and not saved and world.leads:
            self.pretrained_weights = sources.of_weights(
                config.model, inheriting.card_of(config.model, "model")
            )
        self.idle_keys = [
            *idle_keys(config, parts.policy.dtype, world.size, device.type == "cpu"),
            *idle_thresholds,
            *(() if len(self.data.val) else idle_without_validation(config)),
        ]

        self._soft_labels = self._match = None
        if config.distill.scores_once:
            taught = stored_scores.taught(self.config, self.data, parts.policy, device, world)
            self.data.train, self._soft_labels = taught.images, taught.targets
            if taught.features is not None:
                self._match = FeatureMatch(
                    taught.features, config.distill.features, parts.student, parts.loss, saved
                )
            if record and isinstance(taught.images, FileImages):
                record = record.having_seen(taught.images)
        self._split = record.state_dict() if record else {}
        unreadable = saved.state["unreadable"] if saved else ()
        self.skipped_images = SkippedImages(self.data.train, config.data.unreadable_share, unreadable)
        if config.train.fit_head and not saved:
            fitted_head.fit(parts.student, self.skipped_images, self.config, parts.policy, world)
        self.order = self._order()
        self.steps_per_epoch, loop = self.order.steps_per_epoch, config.train
        self.length = length.of_run(loop, self.steps_per_epoch, saved)
        head_factor = config.optimizer.head_factor(self.length.schedule_steps)
        optimizer = dataclasses.replace(self.config.optimizer, head_lr_multiplier=head_factor)
        self.config = dataclasses.replace(self.config, optimizer=optimizer)
        self.step = self._step(teacher=None)
        if loop.cuda_graphs and (reason := graphs.obstacle(device, world.size, self.step.optimizer)):
            self.idle_keys.append(IdleKey("train.cuda_graphs", reason))
        self.norm_statistics = NormStatistics(self.data.train, self.pipeline, self.order, world)
        self.validation_loss = objective.for_another_split(
            config.loss, parts.loss, len(classes), self.data.val
        )
        self.validation_loss.to(device)

        self.resumed_step = saved.state["steps"] if saved else 0  # as the checkpoint numbered it
        # A fitted head is scored too, so that it stays the best if training does harm.
        # With a teacher it is far behind the end, and could only win by luck.
        competes = bool(loop.fit_head) and not (config.data.folds or config.distill.enabled)
        scores_the_start = not self.total_steps or competes
        self.progress = self._restore(saved) if saved else Progress(evaluation_due=scores_the_start)
        steps = self.progress.steps
        self.live = LiveState(saved_step=steps, warm_steps=steps + (2 if loop.compile else 1))
        if saved:
            self.live.skipped_steps = self.step.scaler.skipped_steps
            before, now = (each.spelled_out(len(classes)).eval for each in (saved.config, self.config))
            self.live.has_unsaved_scoring = before != now

    @property
    def policy(self) -> amp.Policy:
        return self._parts.policy

    @property
    def total_steps(self) -> int:
        return self.length.steps

    @property
    def most_steps(self) -> int:
        """The most that `total_steps` can become."""
        return self.length.most_steps

    @property
    def seconds_spent(self) -> float:
        """By a timed run, in this command and in those that it continues."""
        return self.length.earlier_seconds + clock.seconds()

    @property
    def seconds_left(self) -> float:
        minutes = self.config.train.minutes
        return 60 * minutes - self.seconds_spent if minutes else math.inf

    def end_at(self, steps: int) -> None:
        """Gives a timed run another length, and fits the rest of its schedule to that."""
        assert self.length.stretch
        stretch = self.length.stretch.ending_at(steps, self.progress.steps)
        self.length = self.length._replace(steps=steps, stretch=stretch)
        self.step.schedule = dataclasses.replace(self.step.schedule, stretch=stretch)

    @property
    def epoch(self) -> int:
        """That of the latest step, counted from 1."""
        return -(-self.progress.steps // self.steps_per_epoch)

    @property
    def has_learnt(self) -> bool:
        return self.progress.steps > self.step.scaler.skipped_steps

    @property
    def is_over(self) -> bool:
        """Whether no step is left: by the run's length, by early stopping, or by a callback's wish."""
        progress = self.progress
        return (
            progress.steps >= self.total_steps
            or progress.has_stalled(self.config)
            or self.live.stop_requested
        )

    def write_to(self, folder: Path) -> None:
        self.folder, self.config = folder, dataclasses.replace(self.config, output_dir=str(folder))

    def _order(self) -> TrainingOrder:
        data, loop, student = self.config.data, self.config.train, self._parts.student
        student.require_sizes(data.training_sizes)
        attach_cache(self.data, data, student.preprocessing, data.training_sizes)
        return TrainingOrder(
            len(self.data.train),
            loop.batch_size,
            loop.accumulate,
            loop.drop_last,
            self.config.seed,
            self.world.rank,
            self.world.size,
            data.training_sizes,
            sampling_shares(data, self.data.train),
            loop.micro_batch,
        )

    def _step(self, teacher: Teacher | None) -> TrainingStep:
        """Casts and distributes the model under the current policy, and builds what trains it."""
        config, loop, parts = self.config, self.config.train, self._parts
        student, policy = parts.student, parts.policy
        example = student.normalize(student.blank_pixels())
        if policy.level == "O0" and student.device.type == "cpu":
            fp32_convolution.install(student.model)
        head = student.head_parameters()  # A sharded model's tensors have no shapes to find the head by.
        if not head and config.optimizer.head_lr_multiplier != 1:
            log_once(
                "optimizer.head_lr_multiplier has no effect: no parameter has a row for each class. "
                "Name the head in optimizer.lr_multipliers."
            )
        replica = distribute(student.model, policy, config.distributed, self.world, example)
        replica.train_beside(parts.loss)
        student.model, owned = replica.model, replica.owned_parameters() if self.world.size > 1 else None
        optimizer = build_optimizer(config.optimizer, student.model, owned, parts.loss, head)
        fused = optimizer if isinstance(optimizer, optim.MultiPrecisionOptimizer) else None
        if isinstance(optimizer, optim.MasterWeights):
            require_steppable(config.optimizer, optimizer.optimizer, replica.holds_shards)
        if blocks := loop.activation_checkpointing:
            recompute_activations(student.model, () if blocks is True else blocks)
        if loop.ema_decay and not loop.ema_warmup and (stale := loop.ema_decay**self.total_steps) > 0.05:
            log.warning(
                f"After this run's {self.total_steps} steps the EMA is still {stale:.0%} initial weights. "
                "Lower train.ema_decay, or set train.ema_warmup=true."
            )
        if config.distill.enabled and not config.distill.scores_once and teacher is None:
            teacher = Teacher(config, self.data, student, policy)
        lr, steps = config.optimizer.lr, self.length.schedule_steps
        schedule = build.build_schedule(config.schedule, lr, steps, self.steps_per_epoch)
        kept_norms = frozen_norms(student.model) if config.model.freeze else []
        if loop.fit_head:  # A batch's own statistics would give other features than the head was fitted to.
            kept_norms = norms_with_statistics(student.model)
        step = TrainingStep(
            classifier=student,
            replica=replica,
            frozen_norms=kept_norms,
            objective=objective.Objective(
                parts.loss,
                parts.augment,
                teacher,
                policy,
                self.order,
                self.data.train,
                self._soft_labels,
                self._match,
            ),
            optimizer=optimizer,
            schedule=dataclasses.replace(schedule, stretch=self.length.stretch),
            scaler=amp.LossScaler(policy),
            ema=optim.EMA(replica.owned, loop.ema_decay, loop.ema_warmup, fused) if loop.ema_decay else None,
            seed=config.seed,
            exchange=exchange_of(replica, self.world, config.distributed),
        )
        if loop.cuda_graphs and fused and not graphs.obstacle(self.device, self.world.size, fused):
            step.graphs = graphs.StepGraphs(replica, step.objective, fused, step.scaler, self._note_replay)
        return step

    def _note_replay(self) -> None:
        self.live.replayed_steps += 1

    def rebuild(self, **train_keys: Any) -> None:
        """Go on with other values for keys of `train`, after a step that was abandoned."""
        self.config = self.config.with_train(**train_keys)
        self.order = dataclasses.replace(self.order, micro_batch=self.config.train.micro_batch)
        self.norm_statistics = NormStatistics(self.data.train, self.pipeline, self.order, self.world)
        self.recast(self.policy)

    def recast(self, policy: amp.Policy) -> None:
        """Go on under another policy, in just the state that a resumed run would have."""
        self.step.graphs = None  # That frees their memory.
        state, tensors = self.step.saved_state()
        tensors = {section: on_host(part) for section, part in tensors.items()}
        teacher, student = self.step.objective.teacher, self._parts.student
        student.model = self.step.replica.dissolve(self.weights)
        # Frees the old optimizer's memory. The rest of the step stays, for the summary if this fails.
        vars(self.step).update(optimizer=None, ema=None)
        gc.collect()
        self.config = dataclasses.replace(self.config, amp=parse(AmpConfig, to_plain(policy)))
        if teacher:
            teacher.follow(policy)
        self._parts.policy = policy
        phase, self.step = self.step.phase, self._step(teacher)
        self.step.phase = phase
        self.step.load_state(state, tensors)
        self.step.enter_training_mode()

    def remaining_batches(self) -> Generator[Batch, None, None]:
        """This rank's batches from the current step to the last, on the device."""
        requests = self.order.requests(self.progress.steps, self.most_steps)
        workers = self.config.data.workers
        loader = load_batches(self.data.train, self.pipeline, requests, workers, self.device, strict=False)
        with contextlib.closing(loader):
            yield from on_device(map(without_unreadable, loader), self.device)

    def batches_of(self, steps: Iterable[int], rank: int | None = None) -> Generator[Batch, None, None]:
        """The batches of these steps, loaded again on the host: this rank's, or the given one's."""
        order = self.order if rank is None else dataclasses.replace(self.order, rank=rank)
        requests = (request for step in steps for request in order.requests(step, step + 1))
        loaded = load_batches(self.data.train, self.pipeline, requests, 0, torch.device("cpu"), strict=False)
        yield from map(without_unreadable, loaded)

    def settings(self) -> dict[str, Any]:
        """The config with every automatic choice filled in, even those for this machine alone."""
        values, device = to_plain(self.config.spelled_out(len(self.data.classes))), self.device
        values["resume"] = None  # That says how this process began, and is no setting of the run.
        values["train"] |= {"minutes": None, "fill_minutes": None}  # It trains again without a clock.
        if self.config.train.minutes and (stretch := self.length.stretch):
            values["train"] |= {"max_steps": self.total_steps, "stretch": to_plain(stretch.points)}
        values["device"] = device.type if self.world.size > 1 else str(device)
        if self.config.data.workers is None:
            requests = self.order.requests(0, self.total_steps)
            values["data"]["workers"] = default_workers(self.data.train, self.pipeline, requests, device)[0]
        if isinstance(self.step.replica, DataParallel):
            values["distributed"]["find_unused_parameters"] = self.step.replica.finds_unused
        return references.as_written(values, self.config)

    def weights(self, which: str = "raw", shared: bool = False) -> dict[str, Tensor]:
        """The whole fp32 weights: the `raw` ones, or their `ema`."""
        replica, ema = self.step.replica, self.step.ema
        owned = ema.weights if which == "ema" and ema else optim.fp32_state_dict(replica.owned, shared)
        return {name: replica.whole(name, value) for name, value in owned.items()}

    def validation_record(self, which: str) -> dict[str, Any]:
        """The line of metrics.jsonl for the latest evaluation of these weights."""
        position = {"split": "val", "step": self.progress.steps, "epoch": self.epoch, "weights": which}
        return position | self.progress.last[which]

    def save(self, checkpoint: Checkpoint, which: str) -> Path:
        path = checkpoint_in(self.folder, which)
        if self.world.leads:
            checkpoint.save(path, checkpoint_in(self.folder, "previous") if which == "last" else None)
        self.world.any(False)  # No rank may end the job while the leader writes.
        return path

    def best_checkpoint(
        self, weights: dict[str, Tensor], scores: Scores, chosen: thresholds.Thresholds | None
    ) -> Checkpoint:
        """The weights of `progress.best` with their `scores`, from which their files can be written."""
        best = self.progress.best
        assert best
        state = {
            "weights": best["weights"],
            "steps": best["step"],
            "heals": self.progress.heals,
            "best": best,
        }
        state["paths"] = identity.listing(self.data.val)
        state["calibration"] = best.get("calibration")
        state["thresholds"] = chosen and dataclasses.asdict(chosen)
        return self._checkpoint(state, {"model": weights, "scores": scores.state_dict()})

    def final_checkpoint(self) -> Checkpoint:
        return self._checkpoint({"weights": "raw", **to_plain(self.progress)}, {"model": self.weights()})

    def last_checkpoint(self) -> Checkpoint:
        """All that a run needs to resume. The fp32 masters are saved as the model, so any level can do so."""
        state, tensors = self.step.saved_state()
        state |= {
            "weights": "raw",
            "steps_per_epoch": self.steps_per_epoch,
            "training_images": self.train_images,
            "unreadable": list(self.skipped_images.reasons),
            **to_plain(self.progress),
        }
        if self.config.train.minutes and self.length.stretch:
            state["timed"] = {"seconds": self.seconds_spent, "stretch": to_plain(self.length.stretch.points)}
        return self._checkpoint(state, {"model": self.weights(), **tensors})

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
        tensors |= {"loss": optim.fp32_state_dict(self._parts.loss), "split": self._split}
        return Checkpoint(self.config, self.data.classes, self.step.classifier.preprocessing, state, tensors)

    def _restore(self, saved: Checkpoint) -> Progress:
        """Loads the optimizer, the scaler and the EMA, and returns how far the run had come."""
        state = saved.state
        scaler = {**state["scaler"], "incurable_steps": 0}
        recast = _casts(saved.config.amp) != _casts(self.config.amp)
        if recast:
            # The saved scale suited other casts, or overflow drove it down. `diagnose` verifies from `init`.
            scaler["scale"] = self.policy.loss_scale.init
        self.step.load_state(state | {"scaler": scaler}, saved.tensors)
        names = {each.name for each in dataclasses.fields(Progress)} - {"symptoms"}
        progress = Progress(**{name: state[name] for name in names})
        progress.chose_compile &= self.config.train.compile == saved.config.train.compile
        before = state["steps_per_epoch"] or self.steps_per_epoch
        if before == self.steps_per_epoch and not recast:
            progress.symptoms = Symptoms(**state["symptoms"])
        if before != self.steps_per_epoch and self.config.train.max_steps is None and not self.length.stretch:
            progress.steps = progress.steps * self.steps_per_epoch // before
            log.info(
                f"An epoch now has {self.steps_per_epoch} steps, not {before}, so the steps are renumbered."
            )
        if progress.steps > self.total_steps:
            raise UserError(
                f"resume: the run has taken {progress.steps} steps, but these settings end it after "
                f"{self.total_steps}. Raise train.epochs or train.max_steps."
            )
        return progress

    def follow_changes(self, saved: Checkpoint, auto_dtype: bool) -> None:
        """On a resume, sees to it that no score is credited to settings that did not make it."""
        progress = self.progress
        if self.is_over:
            resuming.require_a_step_left(saved, self.config, self.train_images, auto_dtype)
        resuming.warn_of_changes(saved, self.config)
        if progress.best and resuming.has_another_recipe(saved, self.config):
            log.warning(
                "The best weights so far were trained with other settings, so the best is sought anew."
            )
            progress.best, progress.last, progress.evaluations_since_best = None, {}, 0


def data_for(config: TrainConfig, resumed: Checkpoint | None) -> run_data.RunData:
    _seed(config.seed)  # A user's own data set may draw its split.
    key, path = "model.pretrained", None if resumed else inheriting.run_named_by(config.model)
    if not (path or resumed) and config.distill.scores_once and config.distill.checkpoint:
        key, path = "distill.checkpoint", Path(config.distill.checkpoint)
    start = run_data.Start(
        open_run(path, key, sections=("split",)).saved if path else None,
        functools.partial(inheriting.reading_for, config),
        trains=not inheriting.trains_nothing(config),
        parent_key=key,
    )
    return run_data.for_training(config.data, resumed, start)


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _casts(config: AmpConfig) -> tuple[Any, ...]:
    return config.fp32_modules, config.custom_black_list, config.custom_white_list, config.loss_scale.init
