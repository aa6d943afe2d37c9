"""`ampclas.load`: opens a run for making predictions."""

import os
from collections.abc import Sequence

import torch

from trainer.config.schema import Count, convert
from trainer.config.trust import Trust
from trainer.data.transforms.generators import global_ones_restored
from trainer.inference import deciding
from trainer.inference.predictions import Predictor
from trainer.runs.opening import open_run
from trainer.runtime import device as hardware
from trainer.runtime import forking


def load(
    run: str | os.PathLike[str],
    device: str | torch.device = "auto",
    targets: str | Sequence[str] = (),
    batch_size: int = 64,
    thresholds: bool | str | os.PathLike[str] | None = None,
    page: int | None = None,
    unknown: bool = False,
) -> Predictor:
    """A predictor in fp32, from a run folder's best weights or from one checkpoint file.

    `targets` names the run's own code that may be called, such as its model's factory. `thresholds` is
    True for the run's own, False for none, or a thresholds.json. By default they are used if the run has
    a target recall or specificity. `page` takes the place of the run's `data.page`. With `unknown`, each
    answer says whether the picture is unlike the training images. A mistake raises `UserError`.
    """
    batch_size = convert(Count, batch_size, "batch_size")
    opened = open_run(run, "run", Trust.of({"targets": targets}), deciding.SECTIONS)
    opened.require_trusted(opened.config.model, opened.config.data.eval_transforms)
    found = hardware.find(str(device))
    # Building a model draws weights, from the caller's generator.
    with global_ones_restored(), hardware.current(found):
        predictor = Predictor.of(
            opened, found, batch_size, 0, thresholds, page, convert(bool, unknown, "unknown")
        )
    forking.prepare_for_forks()
    forking.end_idle_threads()  # A server that is written in C may fork without telling Python.
    return predictor
