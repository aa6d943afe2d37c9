"""Keeps count of the training images that a run skips because it cannot read them."""

import logging
from collections.abc import Iterable, Mapping

from trainer.data.images import read_image
from trainer.data.sources import FileImages, Images
from trainer.runtime.errors import UserError, listing

log = logging.getLogger(__name__)


class SkippedImages:
    def __init__(self, images: Images, share: float, earlier: Iterable[str] = ()) -> None:
        """`earlier` are the paths that were skipped before a resume. Some may have been mended since."""
        self.images, self.share = images, share
        self.reasons: dict[str, str] = {}
        if isinstance(images, FileImages) and (earlier := set(earlier)):
            for path in filter(earlier.__contains__, map(images.path, range(len(images)))):
                try:
                    read_image(path, images.channels, reading=images.reading)
                except UserError as error:
                    self.reasons[path] = str(error)

    def add(self, unreadable: Mapping[int, str]) -> None:
        for index, reason in unreadable.items():
            if isinstance(self.images, FileImages) and (path := self.images.path(index)) not in self.reasons:
                self.reasons[path] = reason
                if not self.too_many:
                    log.warning(f"{reason} Training skips it ({len(self.reasons)} so far).")

    @property
    def too_many(self) -> bool:
        return len(self.reasons) > self.share * len(self.images)

    def check(self) -> None:
        if self.too_many:
            raise UserError(
                f"{listing(list(self.reasons.values()))}\n{len(self.reasons)} of {len(self.images)} training "
                f"images cannot be read, and data.max_unreadable lets a share of {self.share:g} be skipped."
            )
