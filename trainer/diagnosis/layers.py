"""Compares each layer of a trial with fp32."""

import math
from collections import defaultdict
from typing import Any

import torch

from trainer.diagnosis.trace import LOSS
from trainer.diagnosis.trial import Trial, flushed_share, relative_error


def layer_rows(trial: Trial) -> list[dict[str, Any]]:
    """A row for each module that runs an op of its own, in the order of the forward pass."""
    result, reference, limit = trial.trace, trial.reference, torch.finfo(trial.policy.low).max
    peaks: dict[str, float] = {}
    for op in reference.ops:
        if op.module != LOSS and op.dtype is not None and op.dtype.is_floating_point:
            # The peaks come from the fp32 pass, which has the true size of a value that overflowed.
            peaks[op.module] = max(peaks.get(op.module, 0.0), op.peak if math.isfinite(op.peak) else 0.0)
    parameters = defaultdict(list)
    for name in reference.gradients:
        parameters[name.rpartition(".")[0]].append(name)

    rows = []
    for module, peak in peaks.items():
        row: dict[str, Any] = {"module": module, "headroom": limit / peak if peak else None}
        row |= dict.fromkeys(("output_error", "gradient_cosine", "flushed_share"))
        if module in result.outputs and module in reference.outputs:
            row["output_error"] = relative_error(result.outputs[module], reference.outputs[module])
        if names := [name for name in parameters[module] if name in result.gradients]:
            actual, expected = (
                torch.cat([trace.gradients[name].flatten() for name in names]).cpu().double()
                for trace in (result, reference)
            )
            if expected.any():
                cosine = actual @ expected / (actual.norm() * expected.norm())
                row["gradient_cosine"] = float(cosine.nan_to_num(0))
                row["flushed_share"] = flushed_share(actual, expected)
        rows.append(row | {"concern": _concern(row)})
    return rows


def _concern(row: dict[str, Any]) -> float:
    """The worst of a row's measures, each scaled so that 1 is a failure."""
    error, cosine, headroom = row["output_error"] or 0.0, row["gradient_cosine"], row["headroom"]
    # The layers after an overflow are all non-finite, and must not outrank the one that caused it.
    return max(
        min(error, 1.0),
        0.0 if cosine is None else min(1 - cosine, 1.0),
        row["flushed_share"] or 0.0,
        1 / (headroom or math.inf),
    )
