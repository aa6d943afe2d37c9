"""`ampclas infer`."""

import contextlib
import logging
from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING, Any

from trainer.commands import folders
from trainer.config import trust
from trainer.config.after_training import InferConfig, for_inference, idle_after_training
from trainer.config.schema import parse
from trainer.reporting.logs import logging_to_console
from trainer.runtime.errors import UserError

if TYPE_CHECKING:
    from trainer.inference.predictions import Answer

log = logging.getLogger(__name__)

_PRINTED = 10


def main(values: dict[str, Any]) -> dict[str, Any]:
    request = parse(InferConfig, values)

    from trainer import amp
    from trainer.engine import classifier
    from trainer.evaluation import thresholds
    from trainer.inference import inputs, loading, prediction_files
    from trainer.runs import checkpoint
    from trainer.runtime import device as hardware

    with logging_to_console():
        paths = inputs.find_inputs([request.input] if isinstance(request.input, str) else request.input)
        device = hardware.resolve(request.device)
        run = checkpoint.load(request.checkpoint, "checkpoint")
        config = for_inference(run.config, request.amp)
        if request.embeddings and config.amp.level != "O0":
            raise UserError("embeddings: they are computed in fp32. Leave out the amp keys.")
        for note in idle_after_training(config, amp=request.amp):
            log.info(note)
        top_k = request.top_k
        if request.format == "csv" and not config.multilabel:
            if top_k not in (None, 1):
                log.info("top_k has no effect: format=csv names the best class, and scores them all.")
            top_k = 1
        hardware.tune(device, config.train.autotune, config.train.tf32, config.train.keep_freed_memory)
        predictor = loading.restore(run, device, trust.named_in(values), request.model._target_)
        predictor.batch_size, predictor.workers = request.batch_size, request.workers
        predictor.thresholds = thresholds.requested(request.thresholds, run)
        amp.decorate(predictor.module, classifier.make_policy(config.amp, device))

        target = folders.make(request.output_dir, "infer") / f"predictions.{request.format}"
        answers = predictor.answers(paths, top_k, request.threshold, request.embeddings)
        if request.embeddings:
            answers = prediction_files.saving_embeddings(
                target.with_name("embeddings.npy"), answers, len(paths)
            )
        problems: list[str] = []
        write = prediction_files.write_csv if request.format == "csv" else prediction_files.write_jsonl
        with contextlib.closing(_shown(answers, run.classes, problems)) as shown:
            write(target, shown, run.classes)
        written = f"{target}{' and embeddings.npy' * request.embeddings}"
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
            log.info(f"{answer.path}: {', '.join(best) or 'none'}")
        yield answer
