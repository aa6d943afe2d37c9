"""`ampclas export`."""

import logging
from typing import Any

from trainer.commands import folders
from trainer.config import trust
from trainer.config.after_training import ExportConfig, for_inference, idle_after_training
from trainer.config.registry import Target, within
from trainer.config.schema import parse, to_plain
from trainer.config.transforms import Resize
from trainer.reporting.logs import logging_to_console
from trainer.runtime.errors import UserError, require_extra
from trainer.runtime.files import write_json

log = logging.getLogger(__name__)


def main(values: dict[str, Any]) -> dict[str, Any]:
    request = parse(ExportConfig, values)
    if request.format == "onnx":
        require_extra("export", "format=onnx", "onnx", "onnxscript", "onnxruntime")

    from trainer.checkpoints import checkpoint
    from trainer.engine import classifier
    from trainer.inference import exporting
    from trainer.runtime import device as hardware

    with logging_to_console():
        run = checkpoint.load(request.checkpoint, "checkpoint")
        # float16 is what inference runtimes have kernels for.
        config, wanted = for_inference(run.config, request.amp, "float16"), run.preprocessing
        policy = classifier.make_policy(config.amp, hardware.resolve("cpu"))
        if request.format == "onnx" and policy.level != "O0" and policy.dtype == "bfloat16":
            raise UserError("amp.dtype: onnxruntime cannot run a bfloat16 graph. Use float16, or format=pt2.")
        for note in idle_after_training(config, amp=request.amp):
            log.info(note)
        target = trust.model_target(run.config.model, request.model._target_, trust.named_in(values))
        model = classifier.restore(run, hardware.resolve("cpu"), target, "model._target_").model
        for step in within(config.data.eval_transforms, Target):
            log.warning(
                f"{step._target_} is not in the exported file. Apply it to each image, as model.json lists."
            )
        folder = folders.make(request.output_dir, "export")
        path = folder / f"model.{request.format}"
        difference, stats = exporting.export(model, policy, (wanted.channels, *wanted.size), path)
        log.info(f"Calls in the exported graph:\n{stats.table()}")
        description = {
            "classes": run.classes,
            "amp": to_plain(policy),
            "op_stats": stats.counts,
            "multilabel": config.multilabel,
            "activation": None if config.outputs_probabilities else config.activation,
            "preprocessing": {
                **to_plain(wanted),
                "scale": 1 / 255,
                "intensity_range": config.data.intensity_range,
                "layout": "NCHW",
                "transforms": to_plain(config.data.eval_transforms or (Resize(),)),
            },
        }
        write_json(folder / "model.json", description)
        log.info(f"Wrote {path} and model.json. Its output is within {difference:.1e} of the model's.")
        return {"status": "completed"}
