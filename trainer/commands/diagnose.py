"""`ampclas diagnose`."""

import dataclasses
import logging
from typing import Any

from trainer.commands import folders
from trainer.config import diagnose, trust
from trainer.config.schema import to_plain
from trainer.config.train import parse_train_config
from trainer.reporting.diagnosis import as_html, as_text
from trainer.reporting.logs import logging_to_console
from trainer.runtime.files import replacing, write_json

log = logging.getLogger(__name__)


def main(values: dict[str, Any]) -> dict[str, Any]:
    request, values = diagnose.split(given := values)
    effort = request.diagnose
    if request.checkpoint is None:
        config = parse_train_config(values)

    from trainer.diagnosis import comparison, findings, subject
    from trainer.diagnosis.trial import Bench
    from trainer.engine import checks, classifier
    from trainer.runs import checkpoint
    from trainer.runtime import device as hardware

    with logging_to_console():
        run, target = None, values["model"].get("_target_")
        if request.checkpoint is not None:
            run = checkpoint.load(
                request.checkpoint, "checkpoint", sections=("model", "loss", "batch", "split")
            )
            config = diagnose.on_top_of(run.config, values, request.overridden)
            named = trust.named_in(given)
            reads = None if run.tensors["batch"] else dataclasses.replace(config.data, eval_transforms=())
            trust.require_named((config.loss, config.optimizer, reads), named, run.path)
            target = trust.model_target(run.config.model, target, named)
            for key in request.overridden:
                if key.startswith("model.") and key != "model._target_":
                    log.info(f"{key} has no effect: the model is the checkpoint's.")
        if config.distill.enabled:
            log.info("distill has no effect: a diagnosis covers the student and its loss on the labels.")
        if config.data.cache:
            log.info("data.cache has no effect: a diagnosis reads only a few batches.")
        if values.get("callbacks"):
            log.info("callbacks has no effect: it is for train.")
        if values.get("profile"):
            log.info("profile has no effect: it is for train.")
        device = hardware.resolve(config.device)
        hardware.tune(device, config.train.autotune, config.train.tf32, config.train.keep_freed_memory)
        if run is None:
            checks.check_model(config.model, "model", needs_weights=True)
        checks.check_optimizer(config.optimizer, device, sharded=False)
        policy = classifier.make_policy(config.amp, device)
        bench = Bench(subject.prepare(config, run, target, effort.batches, device))
        found, cured = findings.examine(bench, policy, effort.trials)
        diagnosis = {**found, "amp": to_plain(policy), "comparison": [], "verdict": None}
        if cured and effort.timed_steps:
            autocast = effort.autocast
            if autocast is None:
                autocast = device.type != "cpu" or hardware.cpu_has_low_matmul(policy.low)
            rows = comparison.compare(bench, cured, config.optimizer, effort.timed_steps, autocast)
            diagnosis |= {"comparison": rows, "verdict": comparison.verdict(rows)}

        folder = folders.make(config.output_dir, "diagnose")
        write_json(folder / "diagnosis.json", diagnosis)
        with replacing(folder / "diagnosis.html") as scratch:
            scratch.write_text(as_html(diagnosis), encoding="utf-8")
        log.info(f"\n{as_text(diagnosis)}\n\nThe full report is {folder / 'diagnosis.html'}")
        return {"status": "completed"}
