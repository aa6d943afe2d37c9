"""For a run without validation images, whose latest weights are the ones to use."""

import contextlib

from trainer.engine.callbacks.hook import Hook
from trainer.engine.training import Training
from trainer.evaluation.tally import Scores
from trainer.runs.folders import checkpoint_in
from trainer.runs.opening import open_run
from trainer.runtime.errors import UserError


class LatestWeights(Hook):
    """They are saved as the best, with the EMA if there is one, and with fresh norm statistics."""

    def __init__(self, training: Training) -> None:
        self.training, self.progress = training, training.progress

    def on_start(self) -> None:
        step = None
        if self.training.world.leads:
            with contextlib.suppress(UserError):
                step = open_run(checkpoint_in(self.training.folder, "best"), "best").saved.state["steps"]
        if self.training.world.gather(step)[0] != self.progress.steps:
            self.progress.evaluation_due |= self.training.is_over

    def on_evaluation(self, scores: dict[str, Scores]) -> None:
        training, which = self.training, "ema" if self.training.step.ema else "raw"
        position = {"step": self.progress.steps, "epoch": training.epoch, "weights": which}
        self.progress.best = position | dict.fromkeys(("val", "assessment", "images"))
        training.save(training.best_checkpoint(training.weights(which), Scores({}, {}), None), "best")
