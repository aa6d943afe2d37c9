"""Exports the student's run, times the file, and adds the comparison with the teacher to the run's files."""

import json
import logging
from pathlib import Path
from typing import Any

import torch

from trainer.config.after_training import ExportConfig
from trainer.config.shrink import ShrinkConfig
from trainer.config.trust import Trust
from trainer.evaluation import report_page
from trainer.evaluation.results import Evaluated
from trainer.inference.shipping import export_run
from trainer.plans.shrink.planning import Plan
from trainer.plans.shrink.timing import Stopwatch
from trainer.reporting.metrics_file import thinned_records
from trainer.runs import run_thresholds
from trainer.runs.opening import open_run
from trainer.runtime.errors import UserError, first_line
from trainer.runtime.files import write_json

log = logging.getLogger(__name__)

EXPORT_FOLDER = "export"
_LEAST_SPEED_UP = 1.05  # Less is within the noise of a timing.


def finished(request: ShrinkConfig, trust: Trust, summary: dict[str, Any], plan: Plan) -> dict[str, Any]:
    """The run's summary with its `shrink` section."""
    folder, monitor = Path(summary["output_dir"]), summary["monitor"]
    run = open_run(folder, "output_dir", trust, ("model", "split", "scores"))
    try:
        about = _exported(request, trust, folder, plan.tries_int8)
    except UserError as error:
        raise UserError(
            f"The student is trained and saved in {folder}, but its export failed. {error}"
        ) from None
    int8, file = about.get("quantization"), folder / EXPORT_FOLDER / "model.onnx"
    stopwatch = Stopwatch(tuple(plan.record["frame_size"]), run.preprocessing.channels)
    result = {
        "model": run.config.model.title,
        "image_size": list(run.preprocessing.size),
        "dtype": "int8" if int8 else "float32",
        "score": int8["score"] if int8 else summary["val"][monitor],
        "latency_ms": stopwatch.of_files(file)[0],
        **plan.record,
    }
    summary = summary | {"shrink": result}
    write_json(folder / "summary.json", summary)
    if scores := run.validation_scores(summary["val"]):
        chosen, counted = run_thresholds.recorded(run.saved), folder / "op_stats.json"
        evaluated = Evaluated(run.config, run.classes, "val", run.images("val"), scores, chosen)
        evaluated.classifier = run.classifier(torch.device("cpu"))
        operators = json.loads(counted.read_bytes()) if counted.exists() else {}
        report_page.write(folder, evaluated, summary, thinned_records(folder), operators)
    _announce(result, monitor, file)
    return summary


def _exported(request: ShrinkConfig, trust: Trust, folder: Path, tries_int8: bool) -> dict[str, Any]:
    """What model.json holds."""
    keys: dict[str, Any] = {
        "checkpoint": str(folder),
        "output_dir": str(folder / EXPORT_FOLDER),
        "input": "image",
    }
    if tries_int8:
        try:
            about = export_run(ExportConfig(**keys, quantize="int8", max_drop=request.max_drop), trust)
            if about["quantization"]["speed_up"] >= _LEAST_SPEED_UP:
                return about
        except UserError as error:
            log.info(f"int8 is not taken: {first_line(error)}")
    return export_run(ExportConfig(**keys), trust)


def _announce(result: dict[str, Any], monitor: str, file: Path) -> None:
    def described(who: str) -> str:
        score, ms = result[f"{who}score"], result[f"{who}latency_ms"]
        return f"{monitor} {'undefined' if score is None else f'{score:.4f}'} in {ms:.3g} ms"

    log.info(
        f"On the validation images, {file} has {described('')}, and the teacher {described('teacher_')}. "
        f"That is {result['teacher_latency_ms'] / result['latency_ms']:.1f}x the speed."
    )
    if result["latency_ms"] > result["asked_latency_ms"]:
        log.warning(
            f"The file now misses latency_ms={result['asked_latency_ms']:g}, which its network met when it "
            "was chosen. If other work has slowed the machine since, repeat the command with resume=auto."
        )
