"""Opens a run's data again, so that each image is read as it was and stays on its side."""

import dataclasses
import logging

from trainer.config.data import DataConfig, FileData
from trainer.data import intensities, splits
from trainer.data.sources import Dataset, FileImages, Images, Pool
from trainer.data.split_record import SplitRecord
from trainer.runs.checkpoint import Checkpoint
from trainer.runs.migrations import UnsavedSplit
from trainer.runtime.errors import UserError

log = logging.getLogger(__name__)


def for_training(config: DataConfig, run: Checkpoint | None) -> tuple[Dataset, DataConfig]:
    """The data, and its config with the range of intensities that it is read with."""
    config = config.with_absolute_paths()
    if run and (changed := _redrawn(config, run)):
        log.warning(f"data.{changed[0]} has no effect: a run keeps its split. Start a new run for another.")
        config = dataclasses.replace(config, **{key: getattr(run.config.data, key) for key in changed})
    data = config.build()
    if run and data.pool:
        data.train, data.val = _own_split(data.pool, run) or (data.train, data.val)
    if config.intensity_range is None:
        scale = run.config.data.intensity_range if run else intensities.measure(data.train)
        config = dataclasses.replace(config, intensity_range=scale)
    intensities.apply(config.intensity_range, data.train, data.val)
    return data, config


def _redrawn(config: DataConfig, run: Checkpoint) -> list[str]:
    """The keys that would draw another split than the run's."""
    before, keys = run.config.data, ["folds", "fold"]
    if isinstance(config, FileData) and isinstance(before, FileData):
        keys = ["val_fraction", "split_seed", *keys]
    return [key for key in keys if getattr(config, key) != getattr(before, key)]


def _split_of(run: Checkpoint) -> tuple[SplitRecord | None, UnsavedSplit | None]:
    """A run on image files has one of the two, and a run on other data has neither."""
    record, data = SplitRecord.load(run.tensors.get("split")), run.config.data
    if record is None and isinstance(data, FileData):
        return None, UnsavedSplit(data, run.classes, run.folder)
    return record, None


def _own_split(pool: Pool, run: Checkpoint) -> tuple[Images, Images] | None:
    record, unsaved = _split_of(run)
    if record is None:
        return unsaved.drawn_again(pool) if unsaved else None
    if record.drawn and record.knows_any(pool.images):
        return record.kept(pool)
    log.warning("These are not the images that the run held some out from, so its split is drawn anew.")
    return None


def for_evaluation(config: DataConfig, run: Checkpoint, which: str) -> Images:
    """The images of the split `which`, val or test, with a warning if the run trained on any of them."""
    found = config.build_split(run.classes, which)
    record, unsaved = _split_of(run)
    is_other = isinstance(found, Pool) and record is not None and not record.describes(found.images)
    if is_other and config.folds and not _redrawn(config, run):  # The run's folds say nothing of other data.
        config = dataclasses.replace(config, folds=None, fold=0)
        found = config.build_split(run.classes, which)
    if found is None:
        raise UserError(
            "split=test: this data has no test split. It comes from a test folder, from data.test_list, or "
            "from a column named in data.columns.split."
        )
    images = _held_out(found, config, run, record, unsaved) if isinstance(found, Pool) else found
    if unsaved and (config != run.config.data or which == "test"):
        record = unsaved.inferred_record()
    if record and isinstance(images, FileImages):
        record.warn_of_training_images(images)
    elif changed := _redrawn(config, run):
        log.warning(
            f"data.{changed[0]} differs from the run's, so the score includes images that it trained on."
        )
    intensities.apply(config.intensity_range, images)
    return images


def _held_out(
    pool: Pool, config: DataConfig, run: Checkpoint, record: SplitRecord | None, unsaved: UnsavedSplit | None
) -> Images:
    """The images of the pool that are to be scored."""
    is_own = record is not None and record.drawn and record.describes(pool.images)
    if _redrawn(config, run) and (is_own or record is None or config.folds):
        return splits.drawn(pool, config)[1]
    if record and is_own:
        return pool.images.subset(record.held_out(pool).nonzero()[:, 0])
    before = run.config.data
    same_place = isinstance(config, FileData) and isinstance(before, FileData) and config.root == before.root
    if unsaved and not same_place and len(pool.images) > len(run.classes):
        # Only the counts can tell such a run's moved data from other data.
        same_place = unsaved.has_the_logged_counts(pool)
    if pool.flat and not same_place:
        log.info(f"These are not known as the run's own images, so all {len(pool.images)} are scored.")
        if unsaved:
            log.warning(
                "This run did not save its split, so it can't be verified that it trained on none of them."
            )
        return pool.images
    return (unsaved.drawn_again(pool) if unsaved else splits.drawn(pool, config))[1]
