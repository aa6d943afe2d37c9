"""Keeps the best weights, with a score that is theirs, and stops a run whose score has stalled."""

import contextlib
import dataclasses
import logging
import math
from typing import Any

from torch import Tensor

from trainer.config.train import PENALTIES
from trainer.data import identity
from trainer.engine import validation
from trainer.engine.callbacks.best_files import BestFiles
from trainer.engine.callbacks.hook import Hook
from trainer.engine.training import Training
from trainer.evaluation import calibration, pairing, report_page, thresholds
from trainer.evaluation.assessment import assess
from trainer.evaluation.operating_point import OperatingPoint
from trainer.evaluation.scoring import of_outputs
from trainer.evaluation.tally import Scores, describe_metrics
from trainer.models.temperature import Temperature
from trainer.reporting import metrics_file
from trainer.runs import folders, resuming
from trainer.runs.checkpoint import SECTIONS, Checkpoint
from trainer.runs.folders import checkpoint_in
from trainer.runs.opening import open_run
from trainer.runtime.errors import UserError
from trainer.runtime.files import set_aside

log = logging.getLogger(__name__)


class BestWeights(Hook):
    """A fold's run keeps its latest weights as the best, since nothing may be chosen on the fold."""

    def __init__(self, training: Training) -> None:
        self.training, self.progress, self.leads = training, training.progress, training.world.leads
        self.path, self.files = checkpoint_in(training.folder, "best"), BestFiles(training)
        self._is_a_fold = bool(training.config.data.folds)
        self._stray_step: int | None = None  # that of a best file which is not this run's best

    def on_start(self) -> None:
        """Sees to it that the best file, its score and its tables belong together, whatever came before."""
        training, progress, saved = self.training, self.progress, self._saved()
        best, was_due = progress.best, progress.evaluation_due
        found = saved and (saved.state["steps"], self._is_current(saved), saved.state.get("calibration"))
        step, is_current, calibrated = self._from_leader(found or (None, False, None))
        if self.leads:
            self.files.take_over(saved)
        if best and step is None:
            problem = "is damaged" if self.path.exists() else "is missing"
            log.warning(f"{self.path}, from step {best['step']}, {problem}. The best is now sought anew.")
            progress.best, progress.evaluation_due = None, True
        elif (
            not best
            or step != best["step"]
            or (self._is_a_fold and training.is_over and step != progress.steps)
        ):
            # A run that was killed between saving its best and its last checkpoint comes here too.
            self._stray_step = step
            progress.evaluation_due |= training.is_over
        elif calibrated or not is_current:  # Later epochs are compared with it before any temperature.
            self._score_again(best, expects_a_change=bool(calibrated) and is_current)
        else:
            progress.best = record = self._from_leader(saved and saved.state["best"])
            if saved:
                scores = Scores.load(record["val"], saved.tensors["scores"], saved.config.multilabel)
                self.files.write(scores or Scores(record["val"], {}), self.files.chosen)
        if self.leads and progress.evaluation_due and not was_due:
            metrics_file.rewind(training.folder, progress.steps, progress.steps, evaluation_due=True)

    def _is_current(self, saved: Checkpoint) -> bool:
        """Whether the file's answers are what today's images, in today's order, and settings would give."""
        images = (saved.state.get("best") or {}).get("images")
        same_images = images is not None and images == self.training.val_images
        same_paths = saved.state.get("paths") == identity.listing(self.training.data.val)
        return same_images and same_paths and not resuming.scores_otherwise(saved, self.training.config)

    def _score_again(self, best: dict[str, Any], expects_a_change: bool) -> None:
        weights = self._weights()
        scores = validation.scores_of(self.training, weights)
        if scores.metrics != best["val"] and not expects_a_change:
            log.info(f"On today's images and settings, the best has {describe_metrics(scores.metrics)}")
            self.progress.evaluation_due |= self.training.is_over  # The last weights may now be better.
        self._keep({key: best[key] for key in ("step", "epoch", "weights")}, weights, scores)

    def on_evaluation(self, scores: dict[str, Scores]) -> None:
        training, progress, monitor = self.training, self.progress, self.training.config.monitor
        usable = [name for name, each in scores.items() if len(each.overflowed) <= len(training.data.val) / 2]
        if not usable:
            progress.evaluations_since_best += 1
            return
        highest = max(usable, key=lambda name: _merit(scores[name].metrics, monitor))
        which = usable[-1] if self._is_a_fold else highest  # The last is the EMA, if there is one.
        merit = _merit(scores[which].metrics, monitor)
        to_beat = _merit(progress.best["val"], monitor) if progress.best and not self._is_a_fold else None
        # A tie that the loss breaks is worth keeping, but is no reason to train on.
        improved = to_beat is None or merit[0] > to_beat[0]
        progress.evaluations_since_best = 0 if improved else progress.evaluations_since_best + 1
        if to_beat is not None and merit <= to_beat and self._stray_step is None:
            return
        if self.leads and self._stray_step not in (None, progress.steps):
            log.info(f"The weights of step {self._stray_step} are kept as {set_aside(self.path)}.")
        self._stray_step = None
        position = {"step": progress.steps, "epoch": training.epoch, "weights": which}
        self._keep(position, training.weights(which), scores[which])

    def _keep(self, position: dict[str, Any], weights: dict[str, Tensor], scores: Scores) -> None:
        training, config, classes = self.training, self.training.config, self.training.data.classes
        self.progress.best = position | {
            "val": scores.metrics,
            "assessment": assess(scores, config.monitor, classes, config.multilabel),
            "images": training.val_images,
        }
        scores.pairing = pairing.record_of(scores, training.data.val, config)
        chosen = (
            None if self._is_a_fold else thresholds.chosen_on(scores.answers, config, classes, scores.groups)
        )
        if self.leads:
            self.files.remove_outdated()
        training.save(training.best_checkpoint(weights, scores, chosen), "best")
        if self.leads:
            self.files.write(scores, chosen)

    def on_finish(self) -> None:
        training, config = self.training, self.training.config
        if self.progress.best is None:
            raise UserError(
                "No evaluation gave finite outputs, so there are no best weights. Lower optimizer.lr."
            )
        temperature = self._calibrate() if config.eval.calibrate and not self._is_a_fold else None
        # The folds of `data.fold=all` share the threshold of their pool.
        has_thresholds = thresholds.applies(training.data.classes, config) and not self._from_leader(
            folders.is_pooled(config.output_dir)
        )
        has_mistakes = self._from_leader(
            training.live.best and report_page.shows_mistakes(training.live.best)
        )
        if not (has_thresholds or has_mistakes):
            return
        classifier = validation.in_fp32(training, self._weights())
        if temperature:
            temperature.attach_to(classifier.model)
        if has_thresholds:
            self._choose_thresholds_for_good(OperatingPoint(classifier, config, training.world))
        if has_mistakes and training.live.best:
            training.live.best.classifier = classifier

    def _calibrate(self) -> Temperature:
        """Fits a temperature to the best weights' outputs, and keeps the scores that they have under it."""
        training, config, best = self.training, self.training.config, self.progress.best
        images, evaluated = training.data.val, training.live.best
        assert best
        outputs = self._from_leader(evaluated and evaluated.scores.outputs)
        fitted = self._from_leader(calibration.fitted(outputs, images.labels, config) if self.leads else None)
        temperature, loss = calibration.temperature(fitted["temperature"], config), training.validation_loss
        scores = of_outputs(
            temperature(outputs), images, loss, config, training.data.classes, training.device
        )
        position = {key: best[key] for key in ("step", "epoch", "weights")}
        self._keep(position | {"calibration": fitted}, self._weights(), scores)
        return temperature

    def _choose_thresholds_for_good(self, point: OperatingPoint) -> None:
        training, config, data = self.training, self.training.config, self.training.data
        chosen = point.chosen_for_a_fold(data.train) if self._is_a_fold else point.chosen_on(data.val)
        assert chosen
        chosen = shown = point.measured_on(chosen, data.val) if self._is_a_fold else chosen
        if edited := self._from_leader(self.leads and self.files.edited_thresholds()):
            log.info(f"{thresholds.FILE} has been edited, so it stays. Delete it for the run's own choice.")
            shown = point.measured_on(edited, data.val)
        if (saved := self._saved()) and (evaluated := training.live.best):
            self.files.remove_thresholds()
            saved.config = dataclasses.replace(saved.config, eval=config.eval)
            saved.state["thresholds"] = dataclasses.asdict(chosen)
            saved.save(self.path)
            self.files.write(evaluated.scores, chosen)
            training.live.best = dataclasses.replace(evaluated, thresholds=shown)

    def on_heal(self) -> None:
        """The best checkpoint gets the cure too, so that it does not overflow when it is used."""
        if self.progress.best and (best := self._saved()):
            best.config = dataclasses.replace(best.config, amp=self.training.config.amp)
            best.state["heals"] = self.progress.heals
            best.save(self.path)

    def _saved(self) -> Checkpoint | None:
        """The best file, for the leader, unless it is missing or damaged. Other nodes may not see it."""
        if self.leads:
            with contextlib.suppress(UserError):
                return open_run(self.path, "best", sections=SECTIONS).saved
        return None

    def _weights(self) -> dict[str, Tensor]:
        saved = self._saved()
        if (weights := self._from_leader(saved and saved.tensors["model"])) is None:
            raise UserError(f"{self.path} has gone. A resume seeks the best anew.")
        return dict(weights)

    def _from_leader(self, value: Any) -> Any:
        return self.training.world.gather(value)[0]


class EarlyStopping(Hook):
    def __init__(self, training: Training) -> None:
        self.training = training

    def on_start(self) -> None:
        config, progress = self.training.config, self.training.progress
        if progress.has_stalled(config) and progress.steps < self.training.total_steps:
            patience = config.train.early_stopping
            log.info(f"Stopping early: {config.monitor} has not improved in {patience} evaluations.")
            self.training.live.stop_requested = True

    def on_evaluation(self, scores: dict[str, Scores]) -> None:
        self.on_start()


def _merit(metrics: dict[str, Any], monitor: str) -> tuple[float, ...]:
    """Higher is better. The loss breaks ties, and NaN is worst."""
    score = -metrics[monitor] if monitor in PENALTIES else metrics[monitor]
    return tuple(-math.inf if math.isnan(value) else value for value in (score, -metrics["loss"]))
