"""Opens a run's data again, so that each image is read as it was and stays on its side."""

import contextlib
import dataclasses
import logging
import re
from pathlib import Path
from typing import Any

from trainer.config.data import DataConfig
from trainer.data import intensities, splits
from trainer.data.sources import Dataset, FileImages, Images, Pool, split
from trainer.data.split_record import SplitRecord
from trainer.runs.checkpoint import Checkpoint
from trainer.runtime.errors import UserError

log = logging.getLogger(__name__)

_DRAWING = ("val_fraction", "split_seed", "folds", "fold")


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
    before = run.config.data
    shared = (key for key in _DRAWING if hasattr(config, key) and hasattr(before, key))
    return [key for key in shared if getattr(config, key) != getattr(before, key)]


def _own_split(pool: Pool, run: Checkpoint) -> tuple[Images, Images] | None:
    record = SplitRecord.load(run.tensors.get("split"))
    if record is None:
        return _drawn_again(pool, run)
    if record.drawn and record.knows_any(pool.images):
        return record.kept(pool)
    log.warning("These are not the images that the run held some out from, so its split is drawn anew.")
    return None


def _as_released(pool: Pool, data: Any) -> tuple[Any, Any]:
    return split(pool.images, data.val_fraction, data.split_seed)


def _drawn_again(pool: Pool, run: Checkpoint) -> tuple[Images, Images] | None:
    """For a run of an earlier release, which saved only how to draw its split."""
    data = run.config.data
    if not hasattr(data, "val_fraction"):
        return None
    train, val = _as_released(pool, data)
    if not (_has_the_logged_counts(train, val, run) and _is_older_than(run, pool.images)):
        log.warning(
            "This run did not save which images it held out, and its data may have changed since, so its "
            "split can't be verified. If it has, the score includes images that the run trained on."
        )
    return train, val


def _has_the_logged_counts(train: Images, val: Images, run: Checkpoint) -> bool:
    with contextlib.suppress(OSError, UnicodeError):
        text = (run.path.parent.parent / "train.log").read_text("utf-8")
        return set(re.findall(r"(\d+) training and (\d+) validation", text)) == {
            (str(len(train)), str(len(val)))
        }
    return False


def _is_older_than(run: Checkpoint, images: FileImages) -> bool:
    """Whether its list, or each of its folders, is still where it was and older than the run's config."""
    data = run.config.data
    listed = getattr(data, "train_list", None)
    sources = [listed] if listed else {Path(images.path(index)).parent for index in range(len(images))}
    with contextlib.suppress(OSError):
        started = (run.path.parent.parent / "config.yaml").stat().st_mtime
        return images.root == getattr(data, "root", None) and all(
            Path(each).stat().st_mtime <= started for each in sources
        )
    return False


def _inferred_record(run: Checkpoint) -> SplitRecord | None:
    """What a run of an earlier release trained on, as far as its data still tells."""
    data = run.config.data
    with contextlib.suppress(UserError):
        found = data.build_split(run.classes, "val") if hasattr(data, "val_fraction") else None
        if isinstance(found, Pool):
            train, val = _as_released(found, data)
            return SplitRecord.of(train, val, True, None)
        if found is not None:
            whole: Any = data.build()
            return SplitRecord.of(whole.train, whole.val, False, None)
    return None


def for_evaluation(config: DataConfig, run: Checkpoint, which: str) -> Images:
    """`which` is val or test. It warns of any image that the run trained on."""
    found, record = config.build_split(run.classes, which), SplitRecord.load(run.tensors.get("split"))
    is_other = isinstance(found, Pool) and record is not None and not record.describes(found.images)
    if is_other and config.folds and not _redrawn(config, run):  # The run's folds say nothing of other data.
        config = dataclasses.replace(config, folds=None, fold=0)
        found = config.build_split(run.classes, which)
    if found is None:
        raise UserError(
            "split=test: this data has no test split. It comes from a test folder, from data.test_list, or "
            "from a column named in data.columns.split."
        )
    images = _held_out(found, config, run, record) if isinstance(found, Pool) else found
    if record is None and (config != run.config.data or which == "test"):
        record = _inferred_record(run)
    if record and isinstance(images, FileImages):
        record.warn_of_training_images(images)
    elif changed := _redrawn(config, run):
        log.warning(
            f"data.{changed[0]} differs from the run's, so the score includes images that it trained on."
        )
    intensities.apply(config.intensity_range, images)
    return images


def _held_out(pool: Pool, config: DataConfig, run: Checkpoint, record: SplitRecord | None) -> Images:
    same_place = getattr(config, "root", None) == getattr(run.config.data, "root", None)
    is_own = record is not None and record.drawn and record.describes(pool.images)
    if _redrawn(config, run) and (is_own or record is None or config.folds):
        return splits.drawn(pool, config)[1]
    if record and is_own:
        return pool.images.subset(record.held_out(pool).nonzero()[:, 0])
    was_drawn = record is None and hasattr(run.config.data, "val_fraction")
    # Its counts are all that tells such a run's moved data from other data.
    if was_drawn and not same_place and len(pool.images) > len(run.classes):
        same_place = _has_the_logged_counts(*_as_released(pool, run.config.data), run)
    if pool.flat and not same_place:
        log.info(f"These are not known as the run's own images, so all {len(pool.images)} are scored.")
        if was_drawn:
            log.warning(
                "This run did not save its split, so it can't be verified that it trained on none of them."
            )
        return pool.images
    return ((None if record else _drawn_again(pool, run)) or splits.drawn(pool, config))[1]
