"""`ampclas train`."""

import dataclasses
from typing import Any

from trainer.commands import Command, Origin, auto_values, fold_values, open_keys
from trainer.config.train import TrainConfig
from trainer.config.trust import Trust
from trainer.distributed import restarts
from trainer.engine.fit import Planned, fit, started_ranks
from trainer.runs import folders
from trainer.runtime import clock
from trainer.runtime.errors import UserError


def with_origin(values: dict[str, Any], origin: Origin) -> dict[str, Any]:
    values = open_keys.with_stated_keys(values, origin)
    name = origin.config_name.removesuffix(".yaml")
    if name == "train":
        return values | {"overridden": origin.overridden}
    of_a_run = name == "config" and any(
        folders.holds_a_run(each) for each in origin.config_folders if (each / "config.yaml").is_file()
    )
    if of_a_run and "resume" not in origin.overridden:  # The user wants that run's settings, for a new run.
        return values | {key: None for key in ("resume", "output_dir") if key not in origin.overridden}
    return values


COMMAND = Command("train a classifier; with -m, a sweep", run_key="resume", with_origin=with_origin)


@clock.running()
def main(values: dict[str, Any]) -> dict[str, Any]:
    values = fold_values.completed(values)
    values = auto_values.completed(_after_a_restart(values) if values.get("auto") else values)
    merged = _after_a_restart(_on_top_of_the_resumed_run(dict(values)))
    config = open_keys.training_config(merged, values.get("stated"))
    if config.data.fold == "all":
        return _cross_validated(config)
    if (folder := folders.existing(config.output_dir)) and folders.holds_folds(folder):
        raise UserError(
            f"output_dir: {folder} holds a cross-validation. Set data.fold=all, or choose a new folder."
        )
    return fit(config, _searched if config.auto else None)


def _cross_validated(config: TrainConfig) -> dict[str, Any]:
    if (started_ranks() or 1) > 1:
        raise UserError(
            "data.fold=all starts a run for each fold, so start it as one process. Use distributed.nproc for "
            "ranks. Or train each data.fold=N with output_dir=FOLDER/fold_N, and pool them afterwards."
        )
    folder, source = folders.for_training(config.output_dir, config.resume)
    if source:
        raise UserError(f"resume: {source} holds a single run, which data.fold=all cannot continue.")

    from trainer.plans.folds import cross_validate

    return cross_validate(dataclasses.replace(config, output_dir=folder, resume=None))


def _searched(*arguments: Any) -> Planned:
    from trainer.plans import auto  # It imports torch, which a refusal of the config need not wait for.

    return auto.planned(*arguments)


def _after_a_restart(values: dict[str, Any]) -> dict[str, Any]:
    """Ranks that torchrun has restarted continue their own run, whatever the command began with."""
    folder = restarts.unfinished_folder()
    if folder is None:
        return values
    resume = "auto" if folders.resumable(folder) else values.get("resume") or "auto"
    if micro_batch := restarts.asked_micro_batch():
        values = values | {"train": values["train"] | {"micro_batch": micro_batch}}
    return values | {"output_dir": folder, "resume": resume}


def _on_top_of_the_resumed_run(values: dict[str, Any]) -> dict[str, Any]:
    """Without a config file or an experiment, a resumed run keeps each setting that is not given again."""
    keys, source = values.pop("overridden", None), values.get("resume")
    if not source or keys is None or "experiment" in keys:
        return values
    if source == "auto":
        # Such a command must also be able to start the run, so it is complete if it names data or a model.
        source = folders.resumable(values.get("output_dir"))
        if not source or open_keys.names_data_or_a_model(keys):
            return values

    from trainer.runs.checkpoint import DamagedCheckpointError
    from trainer.runs.opening import open_run

    try:
        run = open_run(str(source), "resume", Trust.of(values), sections=(), preferred="last")
    except DamagedCheckpointError:  # `fit` says what to do about that.
        return values
    return open_keys.on_top_of(run, values, keys)
