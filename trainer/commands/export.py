"""`ampclas export`."""

import dataclasses
import logging
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer.commands import folders
from trainer.config import trust
from trainer.config.after_training import ExportConfig, for_inference, idle_after_training, overridden
from trainer.config.registry import Target, within
from trainer.config.schema import parse, to_plain
from trainer.config.train import TrainConfig
from trainer.reporting.logs import logging_to_console
from trainer.runtime.errors import UserError, require_extra
from trainer.runtime.files import write_json

if TYPE_CHECKING:
    from trainer.data.sources import Dataset
    from trainer.runs.checkpoint import Checkpoint

log = logging.getLogger(__name__)


def main(values: dict[str, Any]) -> dict[str, Any]:
    request = parse(ExportConfig, values)
    if request.format == "onnx":
        require_extra("export", "format=onnx", "onnx", "onnxscript", "onnxruntime")

    from trainer.engine import classifier
    from trainer.evaluation import thresholds
    from trainer.inference import description, exporting
    from trainer.runs import checkpoint
    from trainer.runtime import device as hardware

    with logging_to_console():
        run = checkpoint.load(request.checkpoint, "checkpoint", sections=("model", "loss", "split"))
        # float16 is what inference runtimes have kernels for.
        config, named = for_inference(run.config, request.amp, "float16"), trust.named_in(values)
        policy = classifier.make_policy(config.amp, hardware.resolve("cpu"))
        if request.format == "onnx" and policy.level != "O0" and policy.dtype == "bfloat16":
            raise UserError("amp.dtype: onnxruntime cannot run a bfloat16 graph. Use float16, or format=pt2.")
        sections = {"amp": request.amp, "data": request.data if request.quantize else {}}
        for note in (*request.idle_keys(), *idle_after_training(config, **sections)):
            log.info(note)
        if request.format == "timm" and config.model.source != "timm":
            raise UserError(f"format=timm: this run's model is {config.model.source}. Use onnx or pt2.")
        chosen = thresholds.requested(request.thresholds, run)
        if chosen and request.quantize:
            log.warning("The thresholds were not chosen on the int8 model, whose scores differ a little.")
        if request.quantize:
            config = overridden(config, data=request.data)
            data = _open_data(run, config, named)
        target = trust.model_target(run.config.model, request.model._target_, named)
        model = classifier.restore(run, hardware.resolve("cpu"), target, "model._target_").model
        for step in within(config.data.eval_transforms, Target):
            log.warning(
                f"{step._target_} is not in the exported file. Apply it to each image, as model.json lists."
            )

        folder = folders.make(request.output_dir, "export")
        path, shape = (
            folder / f"model.{request.format}",
            (run.preprocessing.channels, *run.preprocessing.size),
        )
        about = description.describe(run, chosen) | {"amp": to_plain(policy)}
        if request.quantize:
            from trainer.inference.int8.quantizing import quantize

            with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch:
                fp32 = Path(scratch) / path.name
                about["op_stats"] = exporting.export(model, policy, shape, fp32)[1].counts
                about["quantization"] = quantize(fp32, path, run, config, data, request)
        elif request.format == "timm":
            from trainer.inference import timm_folder

            path = timm_folder.export(model, run, folder)
        else:
            difference, stats = exporting.export(model, policy, shape, path)
            about["op_stats"] = stats.counts
            log.info(f"Calls in the exported graph:\n{stats.table()}")
            log.info(f"The file's output is within {difference:.1e} of the model's.")
        write_json(folder / "model.json", about)
        if request.format == "onnx":
            description.write_script(folder / "predict.py")
        beside = {
            "onnx": "model.json and predict.py",
            "pt2": "model.json",
            "timm": "config.json and model.json",
        }
        log.info(f"Wrote {path}, with {beside[request.format]}.")
        return {"status": "completed"}


def _open_data(run: "Checkpoint", config: TrainConfig, named: set[str]) -> "Dataset":
    from trainer.runs import run_data

    reads = dataclasses.replace(config.data, train_transforms=())
    trust.require_named((reads, config.loss if config.monitor == "loss" else None), named, run.path)
    try:
        data, _ = run_data.for_training(config.data, run)
    except UserError as error:
        raise UserError(
            f"{error}\nquantize needs the run's training and validation images. "
            "If they have moved, add data.root=FOLDER."
        ) from None
    if data.classes != run.classes:
        raise UserError("data: quantize needs images of the run's own classes, in the same order.")
    return data
