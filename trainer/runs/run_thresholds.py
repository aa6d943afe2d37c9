"""The thresholds of a saved run: those that its user edited, or else those that training chose."""

import math

from trainer.evaluation import thresholds
from trainer.evaluation.tally import Scores
from trainer.evaluation.thresholds import Thresholds
from trainer.runs.checkpoint import Checkpoint
from trainer.runs.folders import checkpoint_in


def of_run(saved: Checkpoint) -> Thresholds | None:
    """Only the best weights have any. `saved` must have been opened with its `scores`."""
    return edited(saved) or recorded(saved)


def recorded(saved: Checkpoint) -> Thresholds | None:
    if "thresholds" in saved.state:
        return saved.state["thresholds"] and Thresholds(**saved.state["thresholds"])
    scores = Scores.load({}, saved.tensors["scores"], saved.config.multilabel)
    return thresholds.chosen_on(scores.answers, saved.config, saved.classes) if scores else None


def edited(saved: Checkpoint) -> Thresholds | None:
    """The run's thresholds.json, if it is for these weights and is not known to be training's own choice."""
    path, best = saved.folder / thresholds.FILE, saved.best_of_the_run()
    is_the_best = saved.path == checkpoint_in(saved.folder, "best") or (
        best and saved.has_the_weights_of(best)
    )
    if not (is_the_best and path.is_file()):
        return None
    found = thresholds.read(path, saved.classes)
    return None if decide_alike(found, recorded(saved)) else found


def decide_alike(first: Thresholds, second: Thresholds | None) -> bool:
    if second is None or first.positive != second.positive:
        return False
    return all(map(math.isclose, first.values, second.values))
