"""methods.md: what was run, in prose for a paper. Every fact comes from the run's records or its data."""

import contextlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainer.config.data import FileData
from trainer.config.model import without_folders
from trainer.config.schema import to_plain
from trainer.config.train import TrainConfig
from trainer.data import identity
from trainer.data.content import NO_MARK
from trainer.data.readers.custom import CustomImages
from trainer.data.sources import FileImages, Images
from trainer.evaluation import assessment, calibration, thresholds
from trainer.reporting import class_counts, pages
from trainer.reporting.logs import silenced
from trainer.runs import withheld
from trainer.runtime.errors import UserError
from trainer.runtime.files import replacing

FILE = "methods.md"
_COUNTED_CLASSES = 12  # With more, the table of the splits has no column for each.


class Trained(NamedTuple):
    """One model: a run's, or a fold's."""

    config: TrainConfig  # as its checkpoint has it
    summary: dict[str, Any]
    folder: Path


def write(
    folder: Path,
    config: TrainConfig,
    summary: dict[str, Any],
    splits: dict[str, Images],
    models: Sequence[Trained],
    chosen: thresholds.Thresholds | None,
) -> None:
    """`splits` has the images under the name of their row. The test split is added here."""
    classes, starts = summary["classes"], [_starts_of(each.folder) for each in models]
    if isinstance(config.data, FileData):
        with contextlib.suppress(UserError), silenced():  # A test folder may have no labels.
            if isinstance(test := config.data.build_split(classes, "test"), FileImages):
                splits = splits | {"test, not used": test}
    is_pooled, verdict = "folds" in summary, summary["assessment"]
    text = pages.render_text(
        FILE,
        code=_as_code,
        settings=_settings,
        config=config,
        summary=summary,
        is_pooled=is_pooled,
        classes=classes if len(classes) <= _COUNTED_CLASSES else [],
        splits={name: _counted(images, classes) for name, images in splits.items() if len(images)},
        models=[
            {"config": withheld.as_shipped(each.config), "name": each.config.model.shown_name}
            | {"summary": each.summary, "weights": own[0].get("weights") if own else None}
            for each, own in zip(models, starts, strict=True)
        ],
        tried=dict.fromkeys(
            without_folders(row["model"]) for own in models for row in own.summary.get("auto", ())
        ),
        starts=[start for own in starts for start in own],
        basis=verdict and assessment.basis(verdict),
        chosen=chosen,
        decision=_literal(thresholds.sentence(summary, "held-out" if is_pooled else "validation") or ""),
        calibrated="calibration" in summary and calibration.describe(summary["calibration"]),
    )
    with replacing(folder / FILE) as scratch:
        scratch.write_text(re.sub(r"\n{3,}", "\n\n", text).strip() + "\n", "utf-8", errors="replace")


def _starts_of(folder: Path) -> list[dict[str, Any]]:
    """The record of a run's first start, and those of its resumes."""
    with contextlib.suppress(OSError, ValueError):
        latest = json.loads((folder / "environment.json").read_bytes())
        return [*latest.get("earlier", []), latest]
    return []


def _counted(images: Images, classes: list[str]) -> dict[str, Any]:
    groups = None
    if isinstance(images, FileImages) and images.marks is not None:
        marks = images.marks[:, identity.GROUP]
        groups = (
            len(np.unique(marks[marks != NO_MARK])) + int((marks == NO_MARK).sum()) if marks.any() else None
        )
    # Counting the labels of a user's own data set would read every image.
    counts = {} if isinstance(images, CustomImages) else class_counts.counted(images.labels, classes)
    return {"images": len(images), "groups": groups, "by_class": list(counts.values())}


def _settings(section: Any, *hidden: str) -> str:
    """A part of the config as its name, and those of its keys that are set."""
    values = to_plain(section)
    given = {key: value for key, value in values.items() if key not in ("name", *hidden)}
    keys = ", ".join(
        f"{key}={json.dumps(value, ensure_ascii=False)}"
        for key, value in given.items()
        if value is not None and value not in ([], {})
    )
    return _as_code(f"{values.get('name', '')}({keys})" if keys else values.get("name", ""))


def _as_code(value: Any) -> str:
    """Users' text in a code span, where Markdown leaves it alone. A bar would end a table's cell."""
    text = " ".join(str(value).split()).replace("|", "\N{BROKEN BAR}")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _literal(text: str) -> str:
    return re.sub(r"([\\`*_<>\[\]&~$])", r"\\\1", text)
