"""`shrink`: plans a run that distils a teacher into a small model, has `fit` train it, and exports it."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from trainer.config.shrink import ShrinkConfig
from trainer.config.train import TrainConfig
from trainer.config.trust import Trust
from trainer.data import unlabelled
from trainer.engine import build
from trainer.engine.fit import fit
from trainer.plans.shrink import finishing, planning
from trainer.plans.shrink.planning import Plan
from trainer.reporting.logs import logging_to_console
from trainer.runs import folders
from trainer.runs.opening import SavedRun, open_run
from trainer.runs.results import Results
from trainer.runtime import device as hardware
from trainer.runtime.errors import UserError
from trainer.runtime.files import write_json
from trainer.runtime.forking import prepare_for_forks

_PLAN_FILE = ".shrink.json"


def shrink(request: ShrinkConfig, trust: Trust) -> dict[str, Any]:
    """Returns what the student's summary.json holds."""
    prepare_for_forks()
    teacher = open_run(request.checkpoint, "checkpoint", trust, ("model", "loss"))
    config = _students_run(request, teacher)
    results = Results("train", request.output_dir, folders.RUN_FILES)
    if existing := folders.existing(request.output_dir):
        folders.require_free(existing)
    if folders.for_training(request.output_dir, request.resume)[1]:
        folder = Path(str(existing))
        plan = _resumed(request, teacher, folder)
    else:
        results.require_room()
        folder, plan = _planned(request, teacher, config, results)
    config = dataclasses.replace(plan.run(request, teacher, config), output_dir=str(folder))
    del teacher  # The run opens it again, for as long as it needs it.
    summary = fit(config)
    # The teacher's factory does not build the student.
    trust = trust if config.model.factory else dataclasses.replace(trust, factory=None)
    with logging_to_console() as logs, folders.locked(folder), results.claimed(folder):
        logs.write_to(folder / "train.log")
        return finishing.finished(request, trust, summary, plan)


def _students_run(request: ShrinkConfig, teacher: SavedRun) -> TrainConfig:
    further = request.unlabelled
    if further is not None:
        further = str(unlabelled.require_folder(further, "unlabelled"))
    config = request.training(teacher.config, str(teacher.path.resolve()), further)
    factory = teacher.trust.model_config(teacher.config.model, teacher.path).factory
    distill = dataclasses.replace(config.distill, target=factory)
    config = dataclasses.replace(config, distill=distill, data=config.data.with_absolute_paths())
    config.check_for_training()
    return config.on_the_unit_scale(None)


def _planned(
    request: ShrinkConfig, teacher: SavedRun, config: TrainConfig, results: Results
) -> tuple[Path, Plan]:
    """The folder is made only when there is a plan."""
    with logging_to_console() as logs, hardware.borrowed(hardware.find(config.device)) as device:
        build.tune_device(config, device)
        plan = planning.planned(request, teacher, config, device)
        folder = folders.make(request.output_dir, "shrink")
        with folders.locked(folder), results.claimed(folder):
            folders.for_training(str(folder), request.resume)  # Another run may have come meanwhile.
            logs.write_to(folder / "train.log")
            write_json(folder / _PLAN_FILE, dataclasses.asdict(plan))
    return folder, plan


def _resumed(request: ShrinkConfig, teacher: SavedRun, folder: Path) -> Plan:
    if not (folder / _PLAN_FILE).is_file():
        raise UserError(f"output_dir: {folder} holds a run that shrink did not start. Choose a new folder.")
    plan = Plan(**json.loads((folder / _PLAN_FILE).read_bytes()))
    if changed := [
        key for key, value in planning.asked(request, teacher).items() if value != plan.asked[key]
    ]:
        raise UserError(
            f"resume: the student in {folder} was chosen for another {changed[0]}. Choose a new output_dir."
        )
    return plan
