"""How a run ended: its summary, and what a user can do about an error."""

import contextlib
from typing import Any

from trainer import amp
from trainer.compat.dynamo_private import BackendCompilerFailed
from trainer.config import trust
from trainer.config.registry import Target, within
from trainer.config.schema import to_plain
from trainer.engine import micro_batches
from trainer.engine.training import Training
from trainer.evaluation import results
from trainer.runtime import device as hardware
from trainer.runtime.errors import UserError, command_line, exhausted, first_line
from trainer.runtime.literals import for_override
from trainer.runtime.resume_hint import how_to_go_on
from trainer.runtime.user_code import TargetError


def summary(training: Training, status: str) -> dict[str, Any]:
    """What summary.json holds."""
    progress, live, peak_memory = training.progress, training.live, None
    with contextlib.suppress(RuntimeError):  # After some errors, a GPU answers no call.
        peak_memory = hardware.peak_memory_bytes(training.device)
        live.skipped_steps = training.step.scaler.skipped_steps
    idle = {each.key for each in training.idle_keys}
    if progress.promote_decided == 0:
        idle.add("amp.use_promote")
    best = progress.best
    chosen = live.best and live.best.thresholds
    return {
        "status": status,
        "output_dir": str(training.folder),
        "steps": progress.steps,
        "skipped_steps": live.skipped_steps,
        "skipped_images": len(training.skipped_images.reasons),
        "stopped_early": live.stopped_early,
        "classes": training.data.classes,
        "monitor": training.config.monitor,
        **results.in_a_summary("val", best and best["val"], training.data.val, training.val_images),
        "assessment": best and best["assessment"],
        **(chosen.in_a_summary() if chosen else {}),
        **({"calibration": best["calibration"]} if best and "calibration" in best else {}),
        **(live.best.subgroups() if live.best and status == "completed" else {}),
        "best": best and {key: best[key] for key in ("step", "epoch", "weights")},
        "last": progress.last,
        "train_images_per_s": progress.images_per_s,
        "peak_memory_bytes": peak_memory,
        "ranks": training.world.size,
        "amp": to_plain(training.config.amp),
        "heals": progress.heals,
        "micro_batch": training.config.train.images_per_pass,
        "compiled": training.config.train.compile is True,
        "cuda_graphs": {"replayed_steps": live.replayed_steps},
        "no_effect": sorted(idle),
        "promote_decided_calls": progress.promote_decided,
        **({"auto": progress.tried} if progress.tried else {}),
    }


def how_to_resume(training: Training) -> str:
    step = training.live.saved_step
    saved = f"Step {step} is saved." if step else "No step is saved."
    return f"{saved} {how_to_go_on(training.folder)}"


def explain(error: Exception, training: Training) -> UserError | None:
    """The error as a message that says what to do next, or None if it is not the user's to mend."""
    if isinstance(error, amp.PersistentOverflowError):
        return UserError(f"{error} To find the cause and a cure, run:\n  {_saved_for_diagnose(training)}")
    explained = _as_user_error(error, training)
    if explained and training.live.saved_step:
        kind = TargetError if isinstance(explained, TargetError) else UserError
        return kind(f"{explained}\n{how_to_resume(training)}")
    return explained


def _saved_for_diagnose(training: Training) -> str:
    """Saves the weights and the batches that overflowed, and returns the command that examines them."""
    config = training.config
    path = training.save(training.overflow_checkpoint(training.live.last_skipped_step), "overflow")
    arguments = [f"checkpoint={for_override(str(path))}"]
    if config.model.factory:
        arguments.append(f"model._target_={config.model.factory}")
    if others := list(within((config.loss, config.optimizer), Target)):
        arguments.append(trust.override(others))
    return command_line("diagnose", arguments)


def _as_user_error(error: Exception, training: Training) -> UserError | None:
    if isinstance(error, UserError):
        return error
    if isinstance(error, BackendCompilerFailed):
        reason = first_line(error.inner_exception)
        return UserError(f"train.compile: compiling failed ({reason}). Set it to false.")
    if "Expected more than 1 value per channel" in str(error):
        return UserError("train.batch_size: this model's batch norm needs at least 2 images in a batch.")
    if training.progress.evaluation_due:
        return exhausted(error, "Lower eval.batch_size.")
    return exhausted(error, micro_batches.advice(training))
