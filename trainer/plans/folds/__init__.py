"""`data.fold=all`: has `fit` train each fold in a folder of its own, and then pools their scores."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainer.config import stored_table
from trainer.config.schema import to_plain
from trainer.config.train import TrainConfig
from trainer.engine.fit import fit
from trainer.plans import auto
from trainer.plans.folds import planning, pooling
from trainer.plans.folds.planning import Plan
from trainer.reporting.logs import logging_to_console
from trainer.runs import folders
from trainer.runs.results import Results
from trainer.runtime import clock, resume_hint
from trainer.runtime.errors import UserError, first_line
from trainer.runtime.files import replacing, write_json
from trainer.runtime.forking import prepare_for_forks

log = logging.getLogger(__name__)


def cross_validate(config: TrainConfig) -> dict[str, Any]:
    """Returns the pooled summary. A finished fold is opened again, so that `fit` checks it."""
    prepare_for_forks()
    config = dataclasses.replace(config, data=config.data.with_absolute_paths())
    results = Results("train", config.output_dir, folders.RUN_FILES)
    results.require_room()
    if existing := folders.existing(config.output_dir):
        folders.require_free(existing)
    with logging_to_console():
        plan = planning.planned(config, existing)
    folder = folders.make(config.output_dir, "train")
    with folders.locked(folder), results.claimed(folder), resume_hint.leading_to(folder):
        with _recorded(config, plan, folder):
            summaries = [_trained(plan, number, folder) for number in range(plan.count)]
        with logging_to_console() as logs:
            logs.write_to(folder / "train.log")
            return pooling.pooled(plan, summaries, folder)


def _trained(plan: Plan, number: int, folder: Path) -> dict[str, Any]:
    config = plan.fold(number, folder)
    with logging_to_console() as logs:
        logs.write_to(folder / "train.log")
        log.info(f"Fold {number} of {plan.count}, counted from 0, is in {config.output_dir}")
    with clock.apart():
        return fit(config, auto.planned if config.auto else None)


@contextlib.contextmanager
def _recorded(config: TrainConfig, plan: Plan, folder: Path) -> Iterator[None]:
    """Keeps what a resume needs. Earlier pooled results stay whole until new ones replace them."""
    request = folder / folders.FOLDS_FOLDER / folders.REQUEST_FILE
    earlier = request.read_bytes() if request.is_file() else None

    def note(status: str, **further: str) -> None:
        if folders.summary_in(folder).get("status") != "completed":
            write_json(folder / "summary.json", {"status": status, "output_dir": str(folder), **further})

    plan.save(folder)
    stored_table.copy_to(folder, to_plain(config.data))
    folders.write_config(request, config)
    note("running")
    try:
        yield
    except KeyboardInterrupt:
        note("interrupted")
        raise
    except Exception as error:
        with contextlib.suppress(UserError, OSError):  # The first error says more.
            note("failed", error=first_line(error))
            if earlier:  # A fold may have refused the new settings.
                with replacing(request) as scratch:
                    scratch.write_bytes(earlier)
        raise
