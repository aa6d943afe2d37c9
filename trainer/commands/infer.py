"""`ampclas infer`."""

import logging
from typing import Any

from trainer.commands import folders
from trainer.config import trust
from trainer.config.after_training import InferConfig, for_inference, idle_after_training
from trainer.config.schema import parse
from trainer.reporting.logs import logging_to_console
from trainer.runtime.errors import UserError
from trainer.runtime.files import replacing, to_json

log = logging.getLogger(__name__)

_PRINTED = 10


def main(values: dict[str, Any]) -> dict[str, Any]:
    request = parse(InferConfig, values)

    from trainer import amp
    from trainer.checkpoints import checkpoint
    from trainer.engine import classifier
    from trainer.inference import predictions
    from trainer.runtime import device as hardware

    with logging_to_console():
        paths = predictions.find_inputs([request.input] if isinstance(request.input, str) else request.input)
        device = hardware.resolve(request.device)
        run = checkpoint.load(request.checkpoint, "checkpoint")
        config = for_inference(run.config, request.amp)
        for note in idle_after_training(config, amp=request.amp):
            log.info(note)
        hardware.tune(device, config.train.autotune, config.train.tf32, config.train.keep_freed_memory)
        named = trust.named_in(values)
        trust.require_named(config.data.eval_transforms, named, run.path)
        factory = trust.model_target(run.config.model, request.model._target_, named)
        model = classifier.restore(run, device, factory, "model._target_")
        amp.decorate(model.model, classifier.make_policy(config.amp, device))

        target = folders.make(request.output_dir, "infer") / "predictions.jsonl"
        problems = []
        with replacing(target) as scratch, scratch.open("w", encoding="utf-8") as file:
            for index, record in enumerate(predictions.classify(model, paths, run.classes, config, request)):
                file.write(to_json(record))
                if "error" in record:
                    problems.append(record["error"])
                elif index < _PRINTED:
                    best = zip(record["labels"][:3], record["scores"], strict=False)
                    log.info(
                        f"{record['path']}: " + (", ".join(f"{name} {p:.3f}" for name, p in best) or "none")
                    )
        log.info(f"Classified {len(paths) - len(problems)} of {len(paths)} images. Results are in {target}")
        if problems:
            raise UserError(
                "\n".join([f"{len(problems)} of the images have no prediction:", *problems[:_PRINTED]])
            )
        return {"status": "completed"}
