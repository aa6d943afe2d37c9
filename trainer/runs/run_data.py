"""Opens a run's data, so that each image is read as it was, stays on its side, and is scored only unseen."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from trainer.config.data import DataConfig, FileData
from trainer.data import identity, reading, splits
from trainer.data.images import Reading, reading_of
from trainer.data.readers import table_columns
from trainer.data.readers.unread_classes import require_an_image_of_each
from trainer.data.sources import Dataset, FileImages, Images, Pool, divided
from trainer.data.split_record import HELD_OUT, NEW, TRAINED, SplitRecord
from trainer.runs import migrations
from trainer.runs.checkpoint import Checkpoint
from trainer.runtime.errors import UserError, first_few

log = logging.getLogger(__name__)

_TO_KEEP = "To score them all the same, set data.leaks=keep."


class RunData(NamedTuple):
    data: Dataset
    config: DataConfig  # with what the data decided, such as how its images are read
    record: SplitRecord | None  # for image files


class Start(NamedTuple):
    """What a new run's weights bring with them."""

    parent: Checkpoint | None = None  # the run that they come from
    choose_reading: Callable[[Images, Reading], Reading] = reading.decided  # for the training images
    trains: bool = True  # False if the run only scores them
    parent_key: str = "model.pretrained"  # the key that names the parent


_FROM_SCRATCH = Start()


def for_training(config: DataConfig, run: Checkpoint | None, start: Start = _FROM_SCRATCH) -> RunData:
    """`run` is the one that is resumed."""
    config = config.with_absolute_paths().settled(run.config.data if run else None)
    if run and (changed := _redrawn(config, run)):
        log.warning(f"data.{changed[0]} has no effect: a run keeps its split. Start a new run for another.")
        config = dataclasses.replace(config, **{key: getattr(run.config.data, key) for key in changed})
    data, record = config.build(), None
    if isinstance(data.train, FileImages):
        record = _keep_sides(data, config, run, start)
    elif start.parent:
        _require_unseen_fold(config, start.parent, start.parent_key)
    config = _with_reading(data, config, run, start)
    table_columns.attach(data.val)
    if isinstance(data.train, FileImages) and isinstance(config, FileData) and start.trains and not run:
        require_an_image_of_each(data.train, data.classes, config)
    return RunData(data, config, record)


def for_inspection(config: DataConfig) -> tuple[Dataset, DataConfig]:
    """The data of a new run, with the leaked images still in it."""
    config = config.with_absolute_paths().settled(None)
    data = config.build()
    return data, _with_reading(data, config, None, _FROM_SCRATCH)


def _with_reading(data: Dataset, config: DataConfig, run: Checkpoint | None, start: Start) -> DataConfig:
    if run:
        chosen = reading.filled(reading_of(config), reading_of(run.config.data))
    else:
        chosen = start.choose_reading(data.train, reading_of(config))
        reading.require_readable(data.val, chosen)
    reading.apply(chosen, data.train, data.val)
    return reading.recorded_in(config, chosen)


def _keep_sides(data: Dataset, config: DataConfig, run: Checkpoint | None, start: Start) -> SplitRecord:
    """Gives `data` the splits that its history allows, and returns the record of them."""
    assert isinstance(data.train, FileImages)
    if run and not migrations.have_the_same_classes(run.classes, data.classes, config.is_multilabel):
        return SplitRecord()  # The caller refuses such data, with a better message than any about its sides.
    known = _record_of(run or start.parent, config, data.pool.images if data.pool else data.train)
    inherits = run or not (config.folds or config.leaks == "keep")
    if data.pool and inherits and (sides := known.sides(data.pool.images)).any():
        held_out = _held_out(data.pool, sides, config, bool(run), start.parent_key)
        data.train, data.val = divided(data.pool.images, held_out)
    assert isinstance(data.train, FileImages) and isinstance(data.val, FileImages)
    if data.pool and not config.folds:
        log.info(f"There is no validation set, so {len(data.val)} images are held out.")
    if config.holds_nothing_out and not run and len(data.val):
        log.warning(
            "data.val_fraction is 0, but the data's own validation set is scored, and not trained on."
        )
    elif config.holds_nothing_out and not run:
        log.info("data.val_fraction is 0, so every image is trained on, and there is no validation score.")
    seen = data.train if start.trains or data.pool else data.train.subset(torch.zeros(0, dtype=torch.long))
    record = known.extended(seen, data.val, drawn=data.pool is not None or not len(data.val))
    data.val = _unseen(data.val, record, config, "validation")
    return record


def _held_out(pool: Pool, sides: np.ndarray, config: DataConfig, resumed: bool, key: str) -> torch.Tensor:
    """Whether each image is for validation, where some have a side already."""
    held_out, new = sides == HELD_OUT, sides == NEW
    if not resumed:
        held_out |= new & splits.held_out(pool.images.labels, pool.images.groups, config).numpy()
        log.info(
            f"{(~new).sum()} images keep the sides that they had in the run of {key}. "
            f"data.val_fraction and data.split_seed divide only the {new.sum()} new ones."
        )
    elif new.any():
        log.info(f"{new.sum()} new image(s) are for training: {_some_names(pool.images, new)}")
    if not held_out.any():
        way_out = "Give a validation set" + (
            "." if resumed else ", or set data.leaks=keep to draw one anyway."
        )
        raise UserError(f"data: none of the images that the earlier training held out is left. {way_out}")
    return torch.from_numpy(held_out)


def for_evaluation(config: DataConfig, run: Checkpoint, which: str) -> Images:
    """The images of the split `which`, val or test, without those that the run trained on."""
    found = config.build_split(run.classes, which)
    if found is None:
        raise UserError(
            "split=test: this data has no test split. It comes from a test folder, from data.test_list, or "
            "from a column named in data.columns.split."
        )
    images = found.images if isinstance(found, Pool) else found
    if isinstance(images, FileImages):
        identity.identify([images], run.classes, config.leaks == "exclude")
        record = _record_of(run, config, images)
        if isinstance(found, Pool):
            sides = record.sides(images)
            if config.folds and not _redrawn(config, run) and not _is_the_runs(sides):
                # The run's folds say nothing of other data.
                return for_evaluation(dataclasses.replace(config, folds=None, fold=0), run, which)
            if config.holds_nothing_out and (sides == TRAINED).all() and config.leaks == "exclude":
                raise UserError(
                    "data: the model has trained on all of these images. Score others, with split=test or "
                    "data.root. The pooled score of a cross-validation is in its own summary.json."
                )
            record, images = record.with_kin_among(images), _part_to_score(found, sides, config, run)
        elif config.hold_out.by_group:
            with contextlib.suppress(UserError):  # An evaluation does not need the training list.
                if isinstance(train := config.build_split(run.classes, "train"), Pool):
                    identity.identify([train.images], run.classes, join_copies=False)
                    record = record.with_kin_among(train.images)
        images = _unseen(images, record, config, "validation" if which == "val" else which)
    elif which == "val":
        _require_unseen_fold(config, run, "checkpoint")
    reading.apply(reading_of(config), images)
    reading.require_readable(images, reading_of(config))
    table_columns.attach(images)
    return images


def _is_the_runs(sides: np.ndarray) -> bool:
    """Whether these are the images that a run divided, though some may have come or gone since."""
    return HELD_OUT in sides and TRAINED in sides and (sides == NEW).mean() < 0.75


def _part_to_score(pool: Pool, sides: np.ndarray, config: DataConfig, run: Checkpoint) -> FileImages:
    """For data without a validation set."""
    images = pool.images
    if _is_the_runs(sides) and not _redrawn(config, run):
        if (new := sides == NEW).any():
            log.info(f"{new.sum()} image(s) are new, and are not in the hold-out: {_some_names(images, new)}")
        return images.subset(torch.from_numpy(np.flatnonzero(sides == HELD_OUT)))
    draws = config.folds or _is_the_runs(sides) or not (pool.flat or sides.any())
    if draws and not config.holds_nothing_out:
        return images.subset(splits.held_out(images.labels, images.groups, config).nonzero()[:, 0])
    log.info(f"These are not the images that the run divided, so none of the {len(images)} is held back.")
    return images


def _unseen(images: FileImages, record: SplitRecord, config: DataConfig, split: str) -> FileImages:
    """The images to score, with the count of those that the model trained on in `leaked`."""
    leaks = record.leaks(images)
    if not leaks.any():
        return images
    grouped = bool(identity.marks_of(images)[leaks, identity.GROUP].any())
    problem = (
        f"{leaks.sum()} of the {len(images)} {split} images are training images of this model, or copies or "
        f"variants of those{', or share their data.columns.group' if grouped else ''} "
        f"({_some_names(images, leaks)})."
    )
    if config.leaks == "keep":
        log.warning(f"{problem} data.leaks=keep scores them too, so the score may be too high.")
    elif leaks.all():
        raise UserError(f"data: {problem} That leaves none to score. Give other images. {_TO_KEEP}")
    else:
        log.warning(f"{problem} The score leaves them out. {_TO_KEEP}")
        images = images.subset(torch.from_numpy(np.flatnonzero(~leaks)))
    images.leaked = int(leaks.sum())
    return images


def _require_unseen_fold(config: DataConfig, run: Checkpoint, key: str) -> None:
    """For images that are not in files. Any fold but the run's own holds images that it trained on."""
    before = run.config.data
    if config.folds and _redrawn(config, run) and config.is_same_source(before):
        own = f"data.folds={before.folds} data.fold={before.fold}" if before.folds else "data.folds=null"
        problem = f"the run of {key} trained on images of fold {config.fold} of {config.folds}."
        if config.leaks == "exclude":
            raise UserError(f"data.fold: {problem} Its own split is {own}. {_TO_KEEP}")
        log.warning(f"The score may be too high: {problem}")


def _redrawn(config: DataConfig, run: Checkpoint) -> list[str]:
    """The keys that would draw another split than the run's."""
    before, keys = run.config.data, ["folds", "fold"]
    if isinstance(config, FileData) and isinstance(before, FileData):
        keys = ["val_fraction", "split_seed", *keys]
    return [key for key in keys if getattr(config, key) != getattr(before, key)]


def _record_of(run: Checkpoint | None, config: DataConfig, present: FileImages) -> SplitRecord:
    """What the run has seen. `present` are the images at hand, among which an old run's may be found."""
    if run is None or not isinstance(run.config.data, FileData):
        return SplitRecord()
    earlier = migrations.EarlierSplit(run.config.data, run.classes, run.folder, config.leaks == "keep")
    return earlier.record(run.tensors["split"], present)


def _some_names(images: FileImages, which: np.ndarray) -> str:
    return first_few([images.names[row] for row in np.flatnonzero(which)[:4].tolist()], 3)
