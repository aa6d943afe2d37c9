"""`ampclas infer`."""

import contextlib
import logging
from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING, Any

from trainer.commands import Command
from trainer.config.after_training import InferConfig, for_inference, idle_after_training
from trainer.config.schema import parse
from trainer.config.trust import Trust
from trainer.reporting.logs import logging_to_console
from trainer.runs.results import Results
from trainer.runtime.errors import UserError

if TYPE_CHECKING:
    from trainer.inference.predictions import Answer

log = logging.getLogger(__name__)

COMMAND = Command("classify image files and folders", batch_size_key="batch_size")
_PRINTED = 10


def main(values: dict[str, Any]) -> dict[str, Any]:
    request = parse(InferConfig, values)

    from trainer import amp
    from trainer.engine import build
    from trainer.inference import deciding, inputs, prediction_files
    from trainer.inference.predictions import Predictor
    from trainer.runs.opening import open_run
    from trainer.runtime import device as hardware

    with logging_to_console():
        paths = inputs.find_inputs([request.input] if isinstance(request.input, str) else request.input)
        device = hardware.resolve(request.device)
        run = open_run(request.checkpoint, "checkpoint", Trust.of(values), deciding.SECTIONS)
        files = [f"predictions.{request.format}", *(["embeddings.npy"] if request.embeddings else [])]
        output = Results("infer", request.output_dir, files, run.saved.identity)
        output.require_room()
        config = for_inference(run.config, request.amp)
        for key in ("embeddings", "heatmaps", "unknown"):
            if getattr(request, key) and config.amp.level != "O0":
                raise UserError(f"{key}: that is computed in fp32. Leave out the amp keys.")
        for idle in idle_after_training(config, amp=request.amp):
            log.info(idle)
        top_k = request.top_k
        if request.format == "csv" and not config.multilabel:
            if top_k not in (None, 1):
                log.info("top_k has no effect: format=csv names the best class, and scores them all.")
            top_k = 1
        build.tune_device(config, device)
        thresholds = request.thresholds if request.threshold is None else False
        predictor = Predictor.of(
            run, device, request.batch_size, request.workers, thresholds, request.page, request.unknown
        )
        if config.amp.level != "O0":
            amp.decorate(predictor.module, build.make_policy(config.amp, device))

        problems: list[str] = []
        write = prediction_files.write_csv if request.format == "csv" else prediction_files.write_jsonl
        with output.writing() as folder, contextlib.ExitStack() as held:
            answers = predictor.answers(paths, top_k, request.threshold, request.embeddings)
            if request.embeddings:
                answers = prediction_files.saving_embeddings(folder / files[1], answers, len(paths))
            if request.heatmaps:
                names = prediction_files.overlay_names(paths)
                overlays = Results("infer", str(folder / "heatmaps"), names, run.saved.identity)
                place = held.enter_context(overlays.writing())
                answers = prediction_files.saving_overlays(
                    [place / name for name in names], answers, predictor
                )
            with contextlib.closing(_shown(answers, run.classes, problems)) as shown:
                write(folder / files[0], shown, run.classes)
        written = " and ".join(
            [str(folder / files[0]), *files[1:], *(["heatmaps"] if request.heatmaps else [])]
        )
        log.info(f"Classified {len(paths) - len(problems)} of {len(paths)} images. Results are in {written}")
        if problems:
            raise UserError(
                "\n".join([f"{len(problems)} of the images have no prediction:", *problems[:_PRINTED]])
            )
        return {"status": "completed"}


def _shown(
    answers: Iterable["Answer"], classes: list[str], problems: list[str]
) -> Generator["Answer", None, None]:
    """Prints the first few answers, and adds each error to `problems`."""
    for index, answer in enumerate(answers):
        if answer.error:
            problems.append(answer.error)
        elif index < _PRINTED:
            best = (f"{classes[label]} {answer.scores[label]:.3f}" for label in answer.labels[:3])
            mark = " (unknown)" if answer.novelty and answer.novelty[1] else ""
            log.info(f"{answer.path}: {', '.join(best) or 'none'}{mark}")
        yield answer
