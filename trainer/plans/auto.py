"""`experiment=auto`: searches for a model, and gives `fit` the config of an ordinary run with it."""

import contextlib
import dataclasses
import hashlib
import json
import logging
from typing import Any

import torch

from trainer.config.data import FileData
from trainer.config.losses import CrossEntropyLoss
from trainer.config.schema import to_plain
from trainer.config.train import TrainConfig
from trainer.data import identity
from trainer.data.sources import Dataset
from trainer.distributed.world import World
from trainer.engine import build, checks, training, validation
from trainer.engine.fit import Planned
from trainer.features import ridge
from trainer.plans.candidates import licence_of
from trainer.plans.search import Search
from trainer.plans.trials import Tester, Trial
from trainer.reporting.logs import logging_to_console, silenced
from trainer.runs import folders
from trainer.runs.results import Results
from trainer.runtime import clock
from trainer.runtime.files import write_json
from trainer.runtime.forking import prepare_for_forks
from trainer.runtime.resume_hint import how_to_go_on

log = logging.getLogger(__name__)

_TRIALS_FILE = "trials.json"
# The size that a larger hold-out is cut to. Scoring more images would take too much time from training.
_HELD_OUT_PER_MINUTE = 200
_FEWEST_HELD_OUT = 500
_MOST_HELD_OUT = 2000


def planned(config: TrainConfig, world: World, device: torch.device) -> Planned:
    """Leaves its features in the run's folder, where the run finds them."""
    prepare_for_forks()
    results = Results("train", config.output_dir, folders.RUN_FILES)
    with logging_to_console(silent=not world.leads) as logs, contextlib.ExitStack() as held:
        build.tune_device(config, device)
        results.require_room()
        config = dataclasses.replace(config, data=config.data.with_absolute_paths()).on_the_unit_scale(None)
        checks.check(config, device, world.size, resuming=False)
        config, data, opening = _opened(config, world)
        folder = world.gather(folders.make(config.output_dir, "train") if world.leads else None)[0]
        config, store = dataclasses.replace(config, output_dir=str(folder)), folder / folders.SEARCH_FOLDER
        if world.leads:
            held.enter_context(folders.locked(folder))
            folders.for_training(str(folder), config.resume)  # Another run may have come meanwhile.
            held.enter_context(results.claimed(folder))
            logs.write_to(folder / "train.log")
            # With it, `resume=FOLDER` alone can go on, though there is no checkpoint yet.
            folders.write_config(store / folders.REQUEST_FILE, config)
        try:
            search = _searched(Tester(config, data, device, world, store), opening)
        except KeyboardInterrupt:
            log.warning(f"Interrupted. What has been tried is saved. {how_to_go_on(folder)}")
            raise
        return _chosen(search)


def _opened(config: TrainConfig, world: World) -> tuple[TrainConfig, Dataset, float]:
    """The config with a hold-out of a useful size, its data, and the seconds that opening the data took."""
    started, given = clock.seconds(), config.data
    with silenced():
        data = training.data_for(config, None).data
    is_open = isinstance(given, FileData) and given.val_fraction == FileData.val_fraction and not given.folds
    wanted = min(_MOST_HELD_OUT, max(_FEWEST_HELD_OUT, _HELD_OUT_PER_MINUTE * (config.train.minutes or 0)))
    if is_open and data.pool and len(data.pool.images) * config.data.hold_out.fraction > 1.5 * wanted:
        share = round(wanted / len(data.pool.images), 4)
        smaller: Any = {"val_fraction": max(0.0001, share)}
        return _opened(dataclasses.replace(config, data=dataclasses.replace(given, **smaller)), world)
    validation.require_a_score(config, data)
    return config, data, world.gather(clock.seconds() - started)[0]


def _searched(tester: Tester, opening: float) -> Search:
    config, data, world = tester.config, tester.data, tester.world
    assert config.auto and config.train.minutes and tester.store
    file, trials = tester.store / _TRIALS_FILE, list[Trial]()
    subject = [config.seed, config.monitor, config.auto, config.model, config.data, config.train.fit_head]
    asked = json.dumps([to_plain(subject), identity.fingerprint(data.train, data.classes)])
    asked = hashlib.sha256(asked.encode()).hexdigest()
    saved = world.gather(json.loads(file.read_bytes()) if world.leads and file.exists() else None)[0]
    if saved and saved["asked"] == asked:
        trials += map(Trial.load, saved["trials"])
        clock.add(saved["seconds"])
        log.info(f"Resuming the search after {len(trials)} trial(s).")

    def note_trial() -> None:
        log.info(trials[-1].described(config))
        if world.leads:
            records = list(map(dataclasses.asdict, trials))
            write_json(file, {"asked": asked, "seconds": clock.seconds(), "trials": records})

    log.info(
        f"Choosing a model for {len(data.train)} training images and {config.train.minutes:.3g} minutes."
    )
    search = Search(tester, config.auto, 60 * config.train.minutes, opening, trials, note_trial)
    search.run()
    return search


def _chosen(search: Search) -> Planned:
    tester, best = search.tester, search.best
    config, images = best.candidate.config(tester.config, tester.shapes), search.images_for_the_head()
    fine_tune = search.fine_tuning_may_help() if search.auto.fine_tune is None else search.auto.fine_tune
    config = dataclasses.replace(config, auto=None)
    config = config.with_train(fit_head=True if images == len(tester.data.train) else images)
    if not fine_tune:
        config = config.with_train(epochs=0, max_steps=None)
    else:
        config = _favouring_rare_classes(config, tester.data)
    takes_steps = config.train.epochs if config.train.max_steps is None else config.train.max_steps
    licence = licence_of(config.model)
    log.info(
        f"Chosen: {best.model} at {best.image_size[0]}x{best.image_size[1]}, "
        f"{'to be fine-tuned' if takes_steps else 'frozen, with a linear head'}. "
        f"The licence of its weights is {licence or 'not known'}. The validation images had no part in this."
    )
    records = [trial.in_a_summary() | {"chosen": trial is best} for trial in search.trials]
    for record, trial in zip(records, search.trials, strict=True):
        record["licence"] = licence_of(trial.candidate.config(tester.config, tester.shapes).model)
    return Planned(config, records)


def _favouring_rare_classes(config: TrainConfig, data: Dataset) -> TrainConfig:
    """As the fitted head does, which fine-tuning would otherwise undo. A balance of the user's stays."""
    loss = config.loss
    if not isinstance(loss, CrossEntropyLoss) or loss.class_weights or config.data.sampler != "uniform":
        return config
    shares = data.train.labels.bincount(minlength=len(data.classes)) / len(data.train)
    if ridge.are_balanced(shares):
        return config
    weights = tuple(round(each, 3) for each in ridge.boosts_for(shares).tolist())
    return dataclasses.replace(config, loss=dataclasses.replace(loss, class_weights=weights))
