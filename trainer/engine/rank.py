"""One rank's part in a run: it builds the parts, takes the folder, runs the loop, and leaves a summary."""

import contextlib
import logging
import shutil
from collections.abc import Sequence
from typing import Any

import torch

from trainer.config.train import TrainConfig
from trainer.config.trust import Trust
from trainer.data.loading.cache import CachedImages, fill
from trainer.distributed import restarts
from trainer.distributed.world import World
from trainer.engine import announcing, build, checks, ending, validation
from trainer.engine.callbacks.best import BestWeights, EarlyStopping
from trainer.engine.callbacks.best_files import ReportPage
from trainer.engine.callbacks.checkpoints import Checkpoints
from trainer.engine.callbacks.hook import Hook
from trainer.engine.callbacks.latest import LatestWeights
from trainer.engine.callbacks.pacing import Pacer
from trainer.engine.callbacks.profiling import Profiler
from trainer.engine.callbacks.progress_log import ProgressLog
from trainer.engine.callbacks.user import UserCallbacks, build_callbacks
from trainer.engine.counting import CountedSteps
from trainer.engine.healing.healer import OverflowHealer
from trainer.engine.healing.memory import MemoryHealer
from trainer.engine.loop import Loop
from trainer.engine.training import Training
from trainer.reporting.logs import logging_to_console
from trainer.runs import folders
from trainer.runs.opening import open_to_resume
from trainer.runs.results import Results
from trainer.runtime.errors import UserError, first_line
from trainer.runtime.files import write_json
from trainer.runtime.forking import prepare_for_forks
from trainer.runtime.interrupts import StopRequest, stop_on_signals

log = logging.getLogger(__name__)


def train_as(
    world: World,
    config: TrainConfig,
    device: torch.device,
    output_dir: str | None,
    resume: str | None,
    tried: Sequence[dict[str, Any]] = (),
) -> dict[str, Any]:
    """Returns the summary. `output_dir` and `resume` are what `folders.for_training` made of the config's."""
    prepare_for_forks()
    with logging_to_console(silent=not world.leads) as logs, contextlib.ExitStack() as held:
        build.tune_device(config, device)
        # An existing folder is locked at once. A new one is made only when the config has proved sound.
        existing = folders.existing(output_dir) if world.leads else None
        if existing:
            held.enter_context(folders.locked(existing))
            resume = folders.for_training(output_dir, config.resume)[1]
        resume = world.gather(resume)[0]
        results = Results("train", output_dir, folders.RUN_FILES)
        results.require_room()
        resumed, last_is_damaged = None, False
        if resume:
            trust = Trust(factory=config.model.factory)
            resumed, last_is_damaged = open_to_resume(resume, trust, fall_back=config.resume == "auto")

        config = config.on_the_unit_scale(resumed.config if resumed else None)
        checks.check(config, device, world.size, resumed is not None)
        callbacks = build_callbacks(config.callbacks, world)
        training = Training(config, device, resumed, world)
        training.progress.tried += tried
        validation.require_a_score(training.config, training.data)
        users = UserCallbacks(callbacks, training)
        if resumed:
            users.load_state_from(resumed.saved)
            training.follow_changes(resumed.saved, auto_dtype=config.amp.dtype == "auto")
        data = training.data
        seen = (
            training.progress.steps,
            len(data.train),
            len(data.val),
            training.train_images,
            training.val_images,
        )
        if len(set(world.gather(seen))) > 1:
            raise UserError("The ranks see different data or checkpoints. Every node needs the same files.")

        folder = world.gather(folders.make(output_dir, "train") if world.leads else None)[0]
        training.write_to(folder)
        if world.leads:
            if not existing:
                held.enter_context(folders.locked(folder))
                folders.for_training(str(folder), None)  # Another run may have come and gone meanwhile.
            if world.watchdog:
                world.watchdog.reports_to(folder)
            held.enter_context(results.claimed(folder))
            folders.prepare(folder, resumed.path if resumed else None, last_is_damaged)
            restarts.remember(folder)
            logs.write_to(folder / "train.log")
            announcing.start(training, config)
        del resumed  # Its tensors have been copied into the model and the optimizer.
        splits = (training.data.train, training.data.val)
        if cached := [each for each in splits if isinstance(each, CachedImages) and len(each)]:
            fill(cached, world.leads, world.any)

        summary = _run(training, _hooks(training, users))
        if world.leads:
            restarts.forget()
            if search := folders.search_in(str(folder)):
                shutil.rmtree(search, ignore_errors=True)
        return summary


def _hooks(training: Training, users: UserCallbacks) -> list[Hook]:
    """In the order in which they are called."""
    log_lines, page = ([ProgressLog(training)], [ReportPage(training)]) if training.world.leads else ([], [])
    kept = BestWeights(training) if len(training.data.val) else LatestWeights(training)
    before_users = [kept, *log_lines, EarlyStopping(training)]
    pacer = [Pacer(training)] if training.config.train.minutes else []
    return [*before_users, users, Checkpoints(training, users), *pacer, Profiler(training), *page]


def make_loop(training: Training, hooks: Sequence[Hook], stop: StopRequest) -> Loop:
    step = MemoryHealer(training, hooks, CountedSteps(training, hooks))
    return Loop(training, hooks, step, OverflowHealer(training, hooks, step), stop)


def _run(training: Training, hooks: Sequence[Hook]) -> dict[str, Any]:
    """However the loop ends, summary.json says so, and the hooks are told."""
    status, failure = "failed", {}
    try:
        # A run that is killed keeps this status, and so never looks like the finished one that it extends.
        _write_summary(training, ending.summary(training, "running"))
        with stop_on_signals() as stop:
            if finished := make_loop(training, hooks, stop).run():
                _write_final_weights(training)
        status = "completed" if finished else "interrupted"
    except KeyboardInterrupt:
        status = "interrupted"
    except Exception as error:
        explained = ending.explain(error, training)
        failure = {"error": first_line(explained or error)}
        log.error(explained or error, exc_info=explained is None, extra={"console": False})
        if explained is None:
            raise
        raise explained from None
    finally:
        summary = ending.summary(training, status) | failure
        # On a full disk these writes fail too, which must not hide the first error.
        hidden = (UserError, OSError) if failure else ()
        with contextlib.suppress(*hidden), contextlib.ExitStack() as afterwards:
            for hook in reversed(hooks):
                afterwards.callback(hook.on_end, summary)
            _write_summary(training, summary)
    if status == "interrupted":
        log.warning(f"Interrupted at step {summary['steps']}. {ending.how_to_resume(training)}")
        raise KeyboardInterrupt
    announcing.end(training, summary)
    if late := training.live.callback_failure:  # It failed in on_end, too late to end the run.
        log.error(late, extra={"console": False})
        raise late
    return summary


def _write_summary(training: Training, summary: dict[str, Any]) -> None:
    if training.world.leads:
        write_json(training.folder / "summary.json", summary)


def _write_final_weights(training: Training) -> None:
    final = training.final_checkpoint()
    if training.world.leads:
        final.save_weights(training.folder / folders.WEIGHTS_FILE)
