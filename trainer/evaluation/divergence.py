"""Tells from its losses whether training has blown up, at any precision."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from trainer.evaluation.answers import Answers

BLOWN_UP = 20  # A loss has blown up when it is this many times that of guessing.
REMEDY = "Lower optimizer.lr, or add a warm-up or optimizer.clip_norm."
_FAR_WORSE = 2  # times the loss of guessing. A model that has merely learnt little stays below that.
_RECOVERED = 0.9  # times the loss of guessing, below which a run has learnt something again


class BlowUp(NamedTuple):
    step: int
    loss: float  # the highest
    lasts: bool  # whether the latest loss is still no better than guessing

    @property
    def verdict(self) -> str:
        """For a run that has ended. One that goes on may yet recover."""
        if not self.lasts:
            return f"The training loss blew up to {self.loss:.3g} before it came down again. {REMEDY}"
        return f"Training diverged by step {self.step}, and its loss reached {self.loss:.3g}. {REMEDY}"


def blow_up(records: Sequence[dict[str, Any]]) -> BlowUp | None:
    """From the lines of a run's metrics.jsonl, in which a loss that is not finite is None."""
    lines = [record for record in records if record["split"] == "train"]
    losses = {line["step"]: line["loss"] for line in lines if line["loss"] is not None}
    # The first loss is that of guessing, unless the run started from weights that were good already.
    guessing = max(next(iter(losses.values()), 0), math.log(2))
    steps = [step for step, loss in losses.items() if loss > BLOWN_UP * guessing]
    if not steps:
        return None
    latest = lines[-1]["loss"]
    return BlowUp(steps[0], max(losses.values()), latest is None or latest > _RECOVERED * guessing)


def is_worse_than_guessing(answers: Answers, multilabel: bool) -> bool:
    """Whether the log loss is far above that of equal scores for all answers, or is not finite."""
    guessing = math.log(2 if multilabel else max(2, len(answers.samples)))
    return not answers.loss.mean() <= _FAR_WORSE * guessing
