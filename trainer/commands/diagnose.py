"""`ampclas diagnose`."""

import dataclasses
import logging
from typing import Any

from trainer.commands import Command, Origin, open_keys
from trainer.config import diagnose
from trainer.config.schema import to_plain
from trainer.config.trust import Trust
from trainer.reporting.diagnosis import as_html, as_text
from trainer.reporting.logs import logging_to_console
from trainer.runs.results import Results
from trainer.runtime.files import replacing, write_json

log = logging.getLogger(__name__)


def _with_origin(values: dict[str, Any], origin: Origin) -> dict[str, Any]:
    return open_keys.with_stated_keys(values, origin) | {"overridden": origin.overridden}


COMMAND = Command("find what overflows in 16 bits, and the overrides that cure it", with_origin=_with_origin)


def main(values: dict[str, Any]) -> dict[str, Any]:
    trust = Trust.of(values)
    request, values = diagnose.split(values)
    effort, run = request.diagnose, None
    if request.checkpoint is None:
        config = open_keys.training_config(values | {"targets": request.targets}, request.stated)

    from trainer.diagnosis import comparison, findings
    from trainer.diagnosis.trial import Bench
    from trainer.engine import build, checks, subjects
    from trainer.runs.opening import open_run
    from trainer.runtime import device as hardware

    with logging_to_console():
        if request.checkpoint is not None:
            run = open_run(request.checkpoint, "checkpoint", trust, ("model", "loss", "batch", "split"))
            run.require_one_model("checkpoint")
            config = diagnose.on_top_of(run.config, values, request.overridden)
            run = run.under(config)
            # A checkpoint that holds its batches needs no data, and so none of the data's code.
            data = (
                None if run.saved.tensors["batch"] else dataclasses.replace(config.data, eval_transforms=())
            )
            run.require_trusted(config.loss, config.optimizer, data)
            for key in request.overridden:
                if key.startswith("model.") and key != "model._target_":
                    log.info(f"{key} has no effect: the model is the checkpoint's.")
        if config.distill.enabled:
            log.info("distill has no effect: a diagnosis covers the student and its loss on the labels.")
        if config.data.cache:
            log.info("data.cache has no effect: a diagnosis reads only a few batches.")
        for key in ("callbacks", "profile"):
            if values.get(key):
                log.info(f"{key} has no effect: it is for train.")
        output = Results("diagnose", config.output_dir, ("diagnosis.json", "diagnosis.html"))
        output.require_room()
        device = hardware.resolve(config.device)
        build.tune_device(config, device)
        if run is None:
            checks.check_model(config.model, "model", needs_weights=True)
        checks.check_optimizer(config.optimizer, device, sharded=False)
        policy = build.make_policy(config.amp, device)
        bench = Bench(subjects.prepare(config, run, effort.batches, device))
        found, cured = findings.examine(bench, policy, effort.trials)
        diagnosis = {**found, "amp": to_plain(policy), "comparison": [], "verdict": None}
        if cured and effort.timed_steps:
            autocast = effort.autocast
            if autocast is None:
                autocast = device.type != "cpu" or hardware.cpu_has_low_matmul(policy.low)
            rows = comparison.compare(bench, cured, config.optimizer, effort.timed_steps, autocast)
            diagnosis |= {"comparison": rows, "verdict": comparison.verdict(rows)}

        with output.writing() as folder:
            write_json(folder / "diagnosis.json", diagnosis)
            with replacing(folder / "diagnosis.html") as scratch:
                scratch.write_text(as_html(diagnosis), encoding="utf-8")
        log.info(f"\n{as_text(diagnosis)}\n\nThe full report is {folder / 'diagnosis.html'}")
        return {"status": "completed"}
