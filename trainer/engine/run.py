"""One training run from start to end: what it announces, and the summary that it always leaves."""

import contextlib
import dataclasses
import logging
from pathlib import Path
from typing import Any

from trainer import amp
from trainer.compat.dynamo_private import BackendCompilerFailed
from trainer.config import trust
from trainer.config.losses import loss_terms
from trainer.config.model import SmallCnn
from trainer.config.registry import Target, within
from trainer.config.train import TrainConfig
from trainer.data.loading.cache import CachedImages, fill
from trainer.data.readers.custom import CustomImages
from trainer.data.sources import FileImages
from trainer.data.split_record import names_of
from trainer.engine.healing import Search
from trainer.engine.loop import Loop
from trainer.engine.training import Training
from trainer.evaluation import results
from trainer.reporting import class_counts, provenance
from trainer.reporting.run_report import Report, RunReport, describe_metrics, write_settings
from trainer.reporting.spreadsheets import as_text, write_csv
from trainer.runs.run_folder import carry_over as carry_over
from trainer.runtime import device as hardware
from trainer.runtime import literals, shell
from trainer.runtime.errors import UserError, command_line, exhausted, first_line, resume_command
from trainer.runtime.files import write_json
from trainer.runtime.interrupts import stop_on_signals
from trainer.runtime.user_code import TargetError

log = logging.getLogger(__name__)


def train(
    training: Training, given: TrainConfig, folder: Path, search: Search | None = None
) -> dict[str, Any]:
    """Returns the summary. An interrupted run ends in KeyboardInterrupt, once it has been saved."""
    config = training.config = dataclasses.replace(training.config, output_dir=str(folder))
    leads, report = training.world.leads, Report(folder)
    if leads:
        write_settings(folder, training.settings())
        _announce(training, given, folder)
    if cached := [
        each for each in (training.data.train, training.data.val) if isinstance(each, CachedImages)
    ]:
        fill(cached, leads, training.world.any)
    if leads:
        steps = (training.resumed_step, training.progress.steps, training.total_steps)
        due = training.progress.evaluation_due
        report = RunReport(
            folder, training.data.classes, *steps, config.train.tensorboard, due, config.monitor
        )
        report.healed(training.progress.heals, training.step.scaler.skipped_steps)
    loop, status, failure = Loop(training, report, search), "failed", {}
    try:
        if leads:  # A run that is killed stays so, and never looks like the shorter one that it extends.
            write_json(folder / "summary.json", loop.summary("running"))
        with stop_on_signals() as stop:
            status = "completed" if loop.run(stop) else "interrupted"
    except KeyboardInterrupt:
        status = "interrupted"
    except Exception as error:
        explained = _explain(error, loop)
        failure = {"error": first_line(explained or error)}
        log.error(explained or error, exc_info=explained is None, extra={"console": False})
        if explained is None:
            raise
        if loop.saved_step and not isinstance(error, amp.PersistentOverflowError):
            kind = TargetError if isinstance(explained, TargetError) else UserError
            explained = kind(f"{explained}\n{_how_to_resume(loop, folder)}")
        raise explained from None
    finally:
        summary = loop.summary(status) | failure
        # On a full disk these fail too, which must not hide the first error.
        with contextlib.suppress(UserError, OSError) if failure else contextlib.nullcontext():
            try:
                if leads:
                    write_json(folder / "summary.json", summary)
            finally:
                report.close()
                loop.notify("on_end", summary)
    if status == "interrupted":
        log.warning(f"Interrupted at step {summary['steps']}. {_how_to_resume(loop, folder)}")
        raise KeyboardInterrupt
    _conclude(summary, training, folder)
    if training.callbacks.failure:  # It came too late to end the run.
        log.error(training.callbacks.failure, extra={"console": False})
        raise training.callbacks.failure
    return summary


def _how_to_resume(loop: Loop, folder: Path) -> str:
    saved = f"Step {loop.saved_step} is saved." if loop.saved_step else "No step is saved."
    if command := resume_command(folder):
        return f"{saved} To go on, run:\n  {command}"
    place = shell.quote(f"output_dir={literals.for_override(str(folder))}")
    return f"{saved} To go on, repeat the command with {place} resume=auto"


def _announce(training: Training, given: TrainConfig, folder: Path) -> None:
    step, data, policy = training.step, training.data, training.step.policy
    wanted, model = step.classifier.preprocessing, training.config.model
    parameters = sum(param.numel() for param in step.classifier.model.parameters())
    log.info(f"Run folder: {folder}")
    start = provenance.record(folder, step.classifier.device, training.world.size)
    versions = ", ".join(f"{name} {version}" for name, version in start["versions"].items())
    log.info(f"Command: {start['command']}\nVersions: {versions}", extra={"console": False})
    log.info(
        f"Data: {training.config.data.name}, {len(data.train)} training and {len(data.val)} validation "
        f"images, {len(data.classes)} classes, {wanted.channels}x{wanted.size[0]}x{wanted.size[1]}"
    )
    if not isinstance(data.train, CustomImages):  # Counting those would read every image.
        class_counts.announce(data.train.labels, data.val.labels, data.classes)
    if data.pool:
        held_out = names_of(data.val) if isinstance(data.val, FileImages) else ()
        write_csv(folder / "held_out.csv", ["path"], ([as_text(name)] for name in held_out))
    log.info(f"Model: {getattr(model, 'name', model.source)}, {parameters:,} parameters")
    if isinstance(model, SmallCnn) and not model.pretrained and isinstance(data.train, FileImages):
        log.info(
            "This small network starts from random weights. For photos, experiment=finetune learns far more."
        )
    precision = "O0, float32" if policy.level == "O0" else f"{policy.level}, {policy.dtype}"
    log.info(f"Precision: {precision}, on {hardware.describe(step.classifier.device)}")
    ranks = training.world.size
    if ranks > 1:
        batch = ranks * given.train.batch_size
        log.info(f"Ranks: {ranks} under {given.distributed.strategy}, with {batch} images in a batch")
    for note in training.idle_notes:
        log.info(note)
    _announce_balancing(given, training.config, data.classes)
    if policy.level != "O0" and policy.dtype == "float16" and not policy.scales_loss:
        log.warning("float16 without loss scaling loses small gradients. Set amp.loss_scale.enabled=true.")
    if training.progress.steps:
        log.info(f"Resuming after step {training.progress.steps} of {training.total_steps}.")


def _announce_balancing(given: TrainConfig, settled: TrainConfig, classes: list[str]) -> None:
    for asked, term in zip(loss_terms(given.loss), loss_terms(settled.loss), strict=True):
        if getattr(asked, "class_weights", None) == "balanced":
            weights = sorted(zip(vars(term)["class_weights"], classes, strict=True))
            log.info(
                "Class weights run from {:.3g} for {!r} to {:.3g} for {!r}.".format(*weights[0], *weights[-1])
            )
            if given.data.sampler == "balanced":
                log.warning(
                    "Both data.sampler and loss.class_weights are balanced, so rare classes count twice."
                )


def _conclude(summary: dict[str, Any], training: Training, folder: Path) -> None:
    log.info(
        f"Done: {summary['steps']} steps, {summary['skipped_steps']} skipped, loss scale "
        f"{training.step.scaler.get_scale():g}, {summary['train_images_per_s']:.0f} img/s."
    )
    if heals := summary["heals"]:
        overrides = shell.join(heals[-1]["overrides"])
        log.info(f"Overflow was healed {len(heals)} time(s). To start the next run cured, add: {overrides}")
    if summary["skipped_images"]:
        log.warning(
            f"{summary['skipped_images']} unreadable training image(s) were skipped. train.log names them."
        )
    if best := summary["best"]:
        scores = describe_metrics(summary["val"])
        log.info(
            f"Best: {scores} (epoch {best['epoch']}, {best['weights']} weights). Results are in {folder}"
        )
        results.announce(summary["assessment"])


def _explain(error: Exception, loop: Loop) -> UserError | None:
    """The error as a message for the user, if it is theirs to mend."""
    if isinstance(error, UserError):
        return error
    if isinstance(error, amp.PersistentOverflowError):
        path = loop.save(loop.training.overflow_checkpoint(loop.last_skipped_step), "overflow")
        arguments = [f"checkpoint={literals.for_override(str(path))}"]
        if target := getattr(loop.config.model, "_target_", None):
            arguments.append(f"model._target_={target}")
        if others := list(within((loop.config.loss, loop.config.optimizer), Target)):
            arguments.append(trust.override(others))
        return UserError(
            f"{error} To find the cause and a cure, run:\n  {command_line('diagnose', arguments)}"
        )
    if isinstance(error, BackendCompilerFailed):
        return UserError(
            f"train.compile: compiling failed ({first_line(error.inner_exception)}). Set it to false."
        )
    if "Expected more than 1 value per channel" in str(error):
        return UserError("train.batch_size: this model's batch norm needs at least 2 images in a batch.")
    advice = "Lower train.batch_size, and raise train.accumulate to make up for it."
    return exhausted(error, "Lower eval.batch_size." if loop.progress.evaluation_due else advice)
