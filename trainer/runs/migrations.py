"""All that is needed to open the runs of earlier releases. No other module knows how those differed.

Format 1 has no checksums. Formats 1 and 2 have no state of users' own parts, and do not record which images
were held out. A config key that a release lacked takes its default when the config is parsed.
"""

import contextlib
import copy
import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.config.data import FileData, ListData
from trainer.data.sources import FileImages, Images, Pool, split
from trainer.data.split_record import SplitRecord
from trainer.runtime.errors import UserError

log = logging.getLogger(__name__)

# What a resumable state holds today, for the formats that lack it.
_ADDED_TO_STATE: dict[str, Any] = {
    "steps_per_epoch": None,
    "unreadable": [],
    "evaluation_due": False,
    "images_per_s": 0.0,
    "promote_decided": None,
    "optimizer": None,
    "callbacks": {},
    "symptoms": {},
    "unhealed": {},
}
_ADDED_TO_BEST = {"assessment": None, "images": None}


def has_checksums(format_version: int) -> bool:
    return format_version >= 2


def current_state(saved: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's state, with every entry that today's format has."""
    state = {"heals": [], **saved}
    if "scaler" in state:
        state = copy.deepcopy(_ADDED_TO_STATE) | state
        state["best"] = state["best"] and _ADDED_TO_BEST | state["best"]
    return state


def were_only_numbered(saved: list[str], classes: list[str], multilabel: bool) -> bool:
    """Whether `saved` are these classes, as a release that ignored a multi-label list's header named them."""
    return multilabel and saved == [str(index) for index in range(len(classes))]


@dataclass
class UnsavedSplit:
    """The split of a run that saved only the keys from which it was drawn."""

    data: FileData
    classes: list[str]
    folder: Path

    def drawn_again(self, pool: Pool) -> tuple[Images, Images]:
        """The training and validation images. It warns unless the data is seen to be unchanged."""
        if not (self.has_the_logged_counts(pool) and self._is_older_than_the_run(pool.images)):
            log.warning(
                "This run did not save which images it held out, and its data may have changed since, so its "
                "split can't be verified. If it has, the score includes images that the run trained on."
            )
        return self._draw(pool)

    def inferred_record(self) -> SplitRecord | None:
        """What the run trained on, as far as its data still tells."""
        with contextlib.suppress(UserError):
            found = self.data.build_split(self.classes, "val")
            if found is None:
                return None
            if isinstance(found, Pool):
                train, val = self._draw(found)
            else:
                whole = self.data.build()
                train, val = whole.train, whole.val
            assert isinstance(train, FileImages) and isinstance(val, FileImages)
            return SplitRecord.of(train, val, isinstance(found, Pool), None)
        return None

    def has_the_logged_counts(self, pool: Pool) -> bool:
        """Whether these images divide into as many training and validation images as the run's log says."""
        train, val = self._draw(pool)
        try:
            text = (self.folder / "train.log").read_text("utf-8")
        except (OSError, UnicodeError):
            return False
        logged = set(re.findall(r"(\d+) training and (\d+) validation", text))
        return logged == {(str(len(train)), str(len(val)))}

    def _draw(self, pool: Pool) -> tuple[Images, Images]:
        return split(pool.images, self.data.val_fraction, self.data.split_seed)

    def _is_older_than_the_run(self, images: FileImages) -> bool:
        """Whether the list, or each class folder, is still in its place and older than the run's config."""
        if isinstance(self.data, ListData):
            sources = {Path(self.data.train_list)}
        else:
            sources = {Path(images.path(index)).parent for index in range(len(images))}
        try:
            started = (self.folder / "config.yaml").stat().st_mtime
            return images.root == self.data.root and all(each.stat().st_mtime <= started for each in sources)
        except OSError:
            return False
