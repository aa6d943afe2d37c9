"""`ampclas export`."""

import logging
from typing import Any

from trainer.commands import folders
from trainer.config.after_training import ExportConfig
from trainer.config.schema import parse, to_plain
from trainer.config.transforms import Resize
from trainer.errors import require_extra
from trainer.reporting.files import write_json
from trainer.reporting.logs import logging_to_console

log = logging.getLogger(__name__)


def main(values: dict[str, Any]) -> dict[str, Any]:
    request = parse(ExportConfig, values)
    if request.format == "onnx":
        require_extra("export", "format=onnx", "onnx", "onnxscript", "onnxruntime")

    from trainer import device as hardware
    from trainer.engine import checkpoint, classifier, exporting

    with logging_to_console():
        run = checkpoint.load(request.checkpoint, "checkpoint")
        config, wanted = run.config, run.preprocessing
        model = classifier.restore(
            run, hardware.resolve("cpu"), request.model._target_, "model._target_"
        ).model
        folder = folders.make(request.output_dir, "export")
        path = folder / f"model.{request.format}"
        difference = exporting.export(model, (wanted.channels, *wanted.size), path)
        activation = "sigmoid" if config.scores_are_independent else "softmax"
        description = {
            "classes": run.classes,
            "multilabel": config.multilabel,
            "activation": None if config.outputs_probabilities else activation,
            "preprocessing": {
                **to_plain(wanted),
                "scale": 1 / 255,
                "layout": "NCHW",
                "transforms": to_plain(config.data.eval_transforms or (Resize(),)),
            },
        }
        write_json(folder / "model.json", description)
        log.info(f"Wrote {path} and model.json. Its output is within {difference:.1e} of the model's.")
        return {"status": "completed"}
