"""Settles what all folds share, without a look at any score, and gives each fold's config."""

import dataclasses
import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainer.config.train import TrainConfig
from trainer.data import identity, splits
from trainer.data.checking.inspection import inspect
from trainer.data.readers import table_columns
from trainer.data.sources import Dataset, FileImages, Images
from trainer.distributed.world import ALONE
from trainer.engine import build, checks, training
from trainer.evaluation import results, thresholds, two_classes, units
from trainer.plans import search
from trainer.plans.trials import Tester
from trainer.reporting.logs import silenced
from trainer.runs import folders
from trainer.runs.opening import open_run
from trainer.runtime import clock
from trainer.runtime import device as hardware
from trainer.runtime.errors import UserError, listing
from trainer.runtime.files import write_json

log = logging.getLogger(__name__)

_FILE = "plan.json"
_SECONDS_TO_POOL = 4


@dataclass
class Plan:
    config: TrainConfig  # with how the images are read, and the positive class
    classes: list[str]
    images: Images  # those that the folds divide
    record: dict[str, Any]  # what a resume must find again, and what was measured at the first start

    @property
    def count(self) -> int:
        return self.config.data.folds or 0

    def rows_of(self, number: int) -> torch.Tensor:
        groups = self.images.groups if isinstance(self.images, FileImages) else None
        return splits.held_out(self.images.labels, groups, _of_fold(self.config, number).data).nonzero()[:, 0]

    def save(self, folder: Path) -> None:
        write_json(folder / folders.FOLDS_FOLDER / _FILE, self.record)

    def fold(self, number: int, folder: Path) -> TrainConfig:
        config, place = _of_fold(self.config, number), str(folders.of_fold(folder, number))
        # The pool chooses the threshold and the temperature, and has the subgroups.
        scoring = dataclasses.replace(
            config.eval, target_recall=None, target_specificity=None, calibrate=False, by=()
        )
        config = dataclasses.replace(config, eval=scoring, output_dir=place, resume="auto")
        if config.train.minutes:
            config = _with_a_share_of_the_time(config, self.record["overhead_seconds"])
        if size := self.record["image_size"]:
            size = config.data.image_size or (size[0], size[1])
            config = dataclasses.replace(config, data=dataclasses.replace(config.data, image_size=size))
        return _as_chosen(config, place) if config.auto and folders.resumable(place) else config


def planned(config: TrainConfig, folder: Path | None) -> Plan:
    """`folder` may hold the plan of an earlier start."""
    config.check_for_training()
    with hardware.borrowed(hardware.find(config.device)) as device:
        checks.check(config, device, config.distributed.nproc, resuming=False)
        with silenced():  # Each fold says these things.
            data, reading, _ = training.data_for(_of_fold(config, 0), None)
            images = data.pool.images if data.pool else _whole(config)
        config = dataclasses.replace(config, data=dataclasses.replace(reading, fold="all"))
        plan = Plan(_checked(config, images, data), data.classes, images, {})
        divided = [identity.fingerprint(part, data.classes) for part in (data.train, data.val)]
        plan.record = {"divided": [*divided, plan.count, config.data.hold_out.seed]}
        if folder and folders.holds_folds(folder):
            return _continued(plan, folder)
        _require_readable(images)
        plan.record["image_size"] = None
        if config.auto and not config.data.image_size:
            build.tune_device(config, device)
            first = _with_a_share_of_the_time(_of_fold(config, 0), clock.seconds())
            plan.record["image_size"] = search.size_for_folds(Tester(first, data, device, ALONE, None))
    plan.record["overhead_seconds"] = round(clock.seconds() + _SECONDS_TO_POOL)
    return plan


def _of_fold(config: TrainConfig, number: int) -> TrainConfig:
    return dataclasses.replace(config, data=dataclasses.replace(config.data, fold=number))


def _whole(config: TrainConfig) -> Images:
    """For a data set that is not in files."""
    return dataclasses.replace(config.data, folds=None, fold=0).build().train


def _checked(config: TrainConfig, images: Images, data: Dataset) -> TrainConfig:
    """With one positive class for all the folds. Whatever the pool would refuse is refused now."""
    if isinstance(images, FileImages) and isinstance(data.train, FileImages):
        images.reading = data.train.reading
    table_columns.attach(images)
    results.require_scorable(images, config)
    for idle in thresholds.idle_keys(config.eval, data.classes, config.multilabel):
        log.info(idle)
    if config.multilabel:
        return config
    merged = units.of(images, config)
    labels = images.labels[merged.firsts] if merged else images.labels
    return two_classes.with_a_positive_class(config, data.classes, np.bincount(labels, minlength=2))


def _require_readable(images: Images) -> None:
    """Every image is scored. To drop one later would change the folds, and lose those that are done."""
    if isinstance(images, FileImages) and (reasons := list(inspect({"all": images}).unreadable.values())):
        raise UserError(
            f"{listing(reasons)}\ndata.fold=all scores every image. Mend these, or add data.exclude."
        )


def _continued(plan: Plan, folder: Path) -> Plan:
    record = json.loads((folder / folders.FOLDS_FOLDER / _FILE).read_bytes())
    if record["divided"] == plan.record["divided"]:
        return dataclasses.replace(plan, record=record)
    raise UserError(
        f"resume: the images, their labels or order, data.folds or data.split_seed are not those of "
        f"{folder}, so new folds would overlap its own. Choose a new output_dir."
    )


def _with_a_share_of_the_time(config: TrainConfig, overhead_seconds: float) -> TrainConfig:
    """Each fold has the same share, so that all have the same recipe."""
    assert config.train.minutes and config.data.folds
    minutes = max(config.train.minutes - overhead_seconds / 60, config.train.minutes / 2)
    return config.with_train(minutes=round(minutes / config.data.folds, 5))


def _as_chosen(config: TrainConfig, place: str) -> TrainConfig:
    """For a fold of `experiment=auto` whose search is over."""
    assert config.auto
    run = open_run(place, "resume", sections=(), preferred="last").config
    model = run.model if config.auto.models else config.model
    if run.train.epochs == 0 and not config.auto.fine_tune:
        config = config.with_train(epochs=0, max_steps=None)
    if vars(run.loss) | {"class_weights": None} == vars(config.loss):  # It has favoured the rare classes.
        config = dataclasses.replace(config, loss=run.loss)
    return dataclasses.replace(config, auto=None, model=model).with_train(fit_head=run.train.fit_head)
