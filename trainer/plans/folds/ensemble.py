"""Joins the best checkpoints of a cross-validation's folds into one."""

import dataclasses
from typing import Any

from trainer.config.amp import AmpConfig
from trainer.config.data import FileData
from trainer.data.split_record import SplitRecord
from trainer.evaluation.results import Evaluated
from trainer.models.ensemble import prefix_of
from trainer.runs.checkpoint import Checkpoint


def joined(folds: list[Checkpoint], pooled: Evaluated, summary: dict[str, Any]) -> Checkpoint:
    """It stands alone, as a run that has trained on every image and whose scores are the pooled ones."""
    first, members = folds[0], [each.config for each in folds]
    whole: dict[str, Any] = {"folds": None, "fold": 0}
    whole |= {"val_fraction": 0.0} if isinstance(first.config.data, FileData) else {}
    config = dataclasses.replace(
        first.config,
        eval=pooled.config.eval,
        data=dataclasses.replace(first.config.data, **whole),
        amp=_with_every_heal([each.amp for each in members]),
    )
    state = {
        "weights": first.state["weights"],
        "steps": first.state["steps"],
        "heals": summary["heals"],
        "thresholds": pooled.thresholds and dataclasses.asdict(pooled.thresholds),
        "calibration": summary.get("calibration"),
    }
    tensors = {
        "model": {
            prefix_of(number) + name: value
            for number, each in enumerate(folds)
            for name, value in each.tensors["model"].items()
        },
        "loss": first.tensors["loss"],
        "split": SplitRecord.of_all([SplitRecord.load(each.tensors["split"]) for each in folds]).state_dict(),
        "scores": pooled.scores.state_dict(),
    }
    return Checkpoint(config, first.classes, first.preprocessing, state, tensors, members=members)


def _with_every_heal(sections: list[AmpConfig]) -> AmpConfig:
    """What any fold computes in fp32, the ensemble does too."""
    return dataclasses.replace(
        sections[0],
        fp32_modules=tuple(
            prefix_of(number) + name for number, each in enumerate(sections) for name in each.fp32_modules
        ),
        custom_black_list=tuple(dict.fromkeys(name for each in sections for name in each.custom_black_list)),
        custom_white_list=tuple(
            name
            for name in sections[0].custom_white_list
            if all(name in each.custom_white_list for each in sections)
        ),
    )
