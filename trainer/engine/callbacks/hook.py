"""The moments of a run at which the loop calls the trainer's own hooks."""

from typing import Any

from trainer import amp
from trainer.evaluation.tally import Scores


class Hook:
    """Users' callbacks are all behind one hook, and have the smaller interface of `interface.Callback`."""

    def on_start(self) -> None:
        """Before the first step, also of a resumed run."""

    def on_count(self, stats: amp.OperatorStats) -> None:
        """With the operator calls of the first step under each policy."""

    def on_step(self) -> None:
        """After each optimizer step."""

    def on_log(self, record: dict[str, Any]) -> None:
        """With the figures of the steps since the last log line."""

    def on_heal(self) -> None:
        """After the run has been put under a policy that cures an overflow."""

    def on_new_settings(self) -> None:
        """After the run has changed a key of `train`: to fit in memory, or to settle `compile=auto`."""

    def on_evaluation(self, scores: dict[str, Scores]) -> None:
        """With the scores of the `raw` weights, and those of the `ema` if there is one."""

    def on_pause(self) -> None:
        """After a log line, and after any evaluation that follows it."""

    def on_finish(self) -> None:
        """After the last step and its evaluation, unless the run was interrupted or has failed."""

    def on_end(self, summary: dict[str, Any]) -> None:
        """However the run ended."""
