"""The state of a run, apart from its weights and its optimizer."""

from dataclasses import dataclass, field
from typing import Any

from trainer.config.train import TrainConfig
from trainer.engine.symptoms import Symptoms
from trainer.evaluation.results import Evaluated
from trainer.runtime.user_code import TargetError


@dataclass
class Progress:
    """How far a run has come. Each last checkpoint holds it."""

    steps: int = 0
    best: dict[str, Any] | None = None  # the step, the weights and the scores of the best evaluation
    last: dict[str, Any] = field(default_factory=dict)  # the latest metrics, under `raw` and `ema`
    evaluations_since_best: int = 0
    evaluation_due: bool = False  # The evaluation after the latest step has yet to be finished.
    # These two are saved for the summary of a resumed run that has no step left to take.
    images_per_s: float = 0.0
    promote_decided: int | None = None
    symptoms: Symptoms = field(default_factory=Symptoms)
    heals: list[dict[str, Any]] = field(default_factory=list)
    unhealed: dict[str, Any] = field(default_factory=dict)  # what the healed keys of `amp` were at first
    chose_compile: bool = False  # whether `train.compile` was `auto`, and is now what the run chose
    tried: list[dict[str, Any]] = field(default_factory=list)  # by the search that chose the settings

    def has_stalled(self, config: TrainConfig) -> bool:
        """A fold's run never has, since its length may not be chosen on the fold."""
        patience = config.train.early_stopping
        return patience is not None and not config.data.folds and self.evaluations_since_best >= patience


@dataclass
class LiveState:
    """What the loop and its hooks tell each other. No checkpoint holds it."""

    saved_step: int
    # The steps up to this one are slow, since they warm up, compile or are profiled. Each gets a log line
    # of its own, and none counts towards the run's speed.
    warm_steps: int
    next_log_step: int = 0  # a step after which a timed run wants a log line, to look at the clock
    save_due: bool = False
    has_unsaved_scoring: bool = False  # The `eval` keys are not those of the last checkpoint.
    stop_requested: bool = False  # by a callback on this rank
    stopped_early: bool = False  # by a callback on any rank
    callback_failure: TargetError | None = None
    # As of the latest log line. A device that has failed may not answer when the summary is written.
    skipped_steps: int = 0
    last_skipped_step: int = 0
    replayed_steps: int = 0  # by CUDA graphs, in this process
    best: Evaluated | None = None
