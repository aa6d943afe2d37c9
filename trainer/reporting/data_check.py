"""Turns an inspection of the data into check_data.json and its page."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from trainer.config.train import TrainConfig
from trainer.data.checking import previews
from trainer.data.checking.inspection import Inspection, Place
from trainer.data.images import reading_of
from trainer.data.loading.batches import sampling_shares
from trainer.data.loading.order import TrainingOrder
from trainer.data.sources import Dataset, FileImages, Images
from trainer.data.transforms.pipeline import Preprocessing
from trainer.reporting import class_counts
from trainer.reporting.label_doubts import LabelDoubts
from trainer.reporting.pages import ENLARGED, below, embedded, write_page
from trainer.reporting.spreadsheets import as_text, write_csv

_SETS = 24  # of each kind of duplicate that the page shows
_MEMBERS = 6  # of a set that the page shows
_CROPS = 9
_SUSPECTS = 96
# The kinds of duplicate, from the most harmful, with what each is called and what it does.
_KINDS = {
    "leaks": ("The same picture in two splits", "are in two splits, which makes the score too high"),
    "conflicts": ("The same picture with different labels", "have copies with different labels"),
    "duplicates": ("Other duplicates", "occur more than once"),
}


class DataCheck:
    def __init__(
        self,
        config: TrainConfig,
        data: Dataset,
        splits: Mapping[str, Images],
        seen: Inspection,
        doubts: LabelDoubts | None = None,
    ) -> None:
        self.config, self.data, self.splits, self.seen = config, data, splits, seen
        self.groups = {
            "duplicates": seen.copies,
            "exact": seen.exact_copies,
            "leaks": [group for group in seen.copies if len({place.split for place in group}) > 1],
            "conflicts": [group for group in seen.copies if len(set(map(self._label_text, group))) > 1],
        }
        counts = {name: class_counts.counted(images.labels, data.classes) for name, images in splits.items()}
        self.found: dict[str, Any] = {
            "images": sum(map(len, splits.values())),
            "counts": counts,
            "sizes": {f"{width}x{height}": count for (width, height), count in seen.sizes.most_common()},
            "shorter_side": self._shorter_side(),
            "bit_depths": dict(seen.depths.most_common()),
            **reading_of(config.data)._asdict(),
            "unreadable": list(map(self._path, seen.unreadable)),
            "unreadable_reasons": list(seen.unreadable.values()),
            "several_pages": list(map(self._path, seen.paged)),
            **{kind: [list(map(self._path, each)) for each in some] for kind, some in self.groups.items()},
        }
        self.doubts, self._suspects = (
            doubts,
            [row for row in doubts.ranked() if doubts.is_suspect[row]] if doubts else [],
        )
        if doubts:
            self.found |= {"label_model": doubts.model, "suspects": list(map(self._doubted, self._suspects))}

    def _doubted(self, row: int) -> dict[str, Any]:
        """For a row of the doubts. Tags are joined by |, as in predictions.csv."""
        assert self.doubts
        place = self.doubts.places[row]
        return {
            "path": self._path(place),
            "label": self._names(self.splits[place.split].labels[place.row]),
            "suggested": self._names(self.doubts.suggested[row]),
            "doubt": round(float(self.doubts.doubt[row]), 4),
            "split": place.split,
        }

    def _names(self, label: Tensor) -> str:
        indices = (label >= 0.5).nonzero()[:, 0].tolist() if label.dim() else [int(label)]
        return "|".join(self.data.classes[index] for index in indices)

    def write_labels(self, path: Path) -> None:
        """A table of all the images, with the suspects first. `data=list` reads it."""
        assert self.doubts
        rows = []
        for row in self.doubts.ranked():
            found, group = self._doubted(row), self.doubts.groups[row]
            suggested = found["suggested"] if self.doubts.is_suspect[row] else ""
            name = Path(found["path"])
            name = (
                name.relative_to(self.config.data.origin)
                if name.is_relative_to(self.config.data.origin)
                else name
            )
            labels = map(as_text, (found["label"], suggested))
            rows.append([name.as_posix(), *labels, found["doubt"], found["split"], int(group)])
        write_csv(path, ["path", "label", "suggested", "doubt", "split", "group"], rows)

    def _shorter_side(self) -> dict[str, int] | None:
        sides = [min(size) for size in self.seen.sizes.elements()]
        return {"least": min(sides), "median": int(np.median(sides)), "most": max(sides)} if sides else None

    def _path(self, place: Place) -> str:
        images = self.splits[place.split]
        return images.path(place.row) if isinstance(images, FileImages) else f"{place.split}[{place.row}]"

    def _shown_path(self, place: Place) -> str:
        images = self.splits[place.split]
        return below(self._path(place), images.root if isinstance(images, FileImages) else "")

    def _label_text(self, place: Place) -> str:
        return str(self.splits[place.split].labels[place.row].tolist())

    def _caption(self, place: Place) -> str:
        return previews.caption(self.splits[place.split].labels[place.row], self.data.classes)

    def findings(self) -> list[str]:
        found = self.found
        harms = [(len(found[kind]), harm) for kind, (_, harm) in _KINDS.items()]
        lines = [f"{count:,} picture(s) {harm}." for count, harm in harms if count]
        if self._suspects:
            lines.append(f"{len(self._suspects):,} label(s) are in doubt. They head labels_to_correct.csv.")
        if found["unreadable"]:
            lines.append(f"{len(found['unreadable']):,} file(s) cannot be read.")
        if paged := self.seen.paged:
            example = self._shown_path(paged[0])
            page = self.config.data.page or 0
            lines.append(
                f"{len(paged):,} file(s) have several pages, of which page {page} is read. One is {example}"
            )
        for split, counts in found["counts"].items():
            if absent := [name for name, count in counts.items() if not count]:
                classes = f"{len(absent)} class(es), such as {absent[0]!r}"
                lines.append(f"The {split} split has no image of {classes}.")
        return [*lines, *filter(None, [class_counts.imbalance(found["counts"]["train"])])]

    def write_page(self, path: Path, wanted: Preprocessing) -> None:
        config, loop = self.config, self.config.train
        order = TrainingOrder(
            len(self.data.train),
            loop.batch_size,
            loop.accumulate,
            loop.drop_last,
            config.seed,
            sizes=config.data.training_sizes,
            shares=sampling_shares(config.data, self.data.train),
        )
        batches = previews.training_batches(self.data, config.data, wanted, order)
        write_page(
            path,
            "check_data.html",
            source=Path(config.data.origin).name,
            unreadable=[
                reason.replace(self._path(place), self._shown_path(place))
                for place, reason in self.seen.unreadable.items()
            ],
            classes=self.data.classes,
            size=wanted.size,
            found=self.found,
            findings=self.findings(),
            suspects=[self._pictured(row) for row in self._suspects[:_SUSPECTS]],
            galleries=self._galleries(),
            batches=[[(embedded(image), label) for image, label in batch] for batch in batches],
            crops=self._crops(wanted),
        )

    def _pictured(self, row: int) -> dict[str, Any]:
        assert self.doubts
        place = self.doubts.places[row]
        picture = embedded(self.splits[place.split].image(place.row), ENLARGED)
        return self._doubted(row) | {"path": self._shown_path(place), "picture": picture}

    def _galleries(self) -> list[tuple[str, int, list[Any]]]:
        harmful = {group[0] for group in itertools.chain(self.groups["leaks"], self.groups["conflicts"])}
        galleries = []
        for kind, (title, _) in _KINDS.items():
            groups = [group for group in self.groups[kind] if kind != "duplicates" or group[0] not in harmful]
            shown = [(self._members(group), max(0, len(group) - _MEMBERS)) for group in groups[:_SETS]]
            galleries.append((title, len(groups), shown))
        return galleries

    def _members(self, group: list[Place]) -> list[tuple[str, str, str, str]]:
        """The picture, split, label and path of a set's first images. Each split and label comes early."""
        varied = {(place.split, self._label_text(place)): place for place in reversed(group)}
        members = []
        for place in list(dict.fromkeys([*sorted(varied.values(), key=group.index), *group]))[:_MEMBERS]:
            picture = embedded(self.splits[place.split].image(place.row))
            members.append((picture, place.split, self._caption(place), self._shown_path(place)))
        return members

    def _crops(self, wanted: Preprocessing) -> list[tuple[str, str, float | None, str]]:
        readable, crops = [place for place in self.seen.places if place.split == "val"], []
        for place in readable[:: max(1, len(readable) // _CROPS)][:_CROPS]:
            whole, given, kept = previews.evaluation_crop(self.data.val, place.row, self.config.data, wanted)
            crops.append((embedded(whole), embedded(given), kept, self._caption(place)))
        return crops
