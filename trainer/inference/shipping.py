"""Writes a saved run as a model file, with the files that describe it."""

import dataclasses
import logging
import tempfile
from pathlib import Path
from typing import Any

import torch

from trainer.config.after_training import ExportConfig, for_inference, idle_after_training, overridden
from trainer.config.registry import Target, within
from trainer.config.schema import to_plain
from trainer.config.trust import Trust
from trainer.data.sources import Dataset
from trainer.engine.build import make_policy
from trainer.inference import deciding, description, exporting, unknown
from trainer.runs.opening import SavedRun, open_run
from trainer.runs.results import Results, is_the_users
from trainer.runtime.errors import UserError
from trainer.runtime.files import remove, replacing_in, write_json

log = logging.getLogger(__name__)

_CPU = torch.device("cpu")
_SCRIPT = "predict.py"
_SECOND_SCRIPT = "predict.new.py"
# For each format, the model's file and then those that come with it.
_FILES = {
    "onnx": ("model.onnx", "model.json", _SCRIPT),
    "pt2": ("model.pt2", "model.json"),
    "timm": ("model.safetensors", "config.json", "model.json"),
}


def export_run(request: ExportConfig, trust: Trust) -> dict[str, Any]:
    """Returns what model.json holds, and the folder, which is no part of a file that users hand on."""
    run = open_run(request.checkpoint, "checkpoint", trust, ("loss", *deciding.SECTIONS))
    # float16 is what inference runtimes have kernels for.
    run = run.under(for_inference(run.config, request.amp, "float16"))
    policy = make_policy(run.config.amp, _CPU)
    if request.format == "onnx" and policy.level != "O0" and policy.dtype == "bfloat16":
        raise UserError("amp.dtype: onnxruntime cannot run a bfloat16 graph. Use float16, or format=pt2.")
    sections = {"amp": request.amp, "data": request.data if request.reads_images else {}}
    for idle in (*request.idle_keys(), *idle_after_training(run.config, **sections)):
        log.info(idle)
    if request.format == "timm" and run.config.model.source != "timm":
        raise UserError(f"format=timm: this run's model is {run.config.model.source}. Use onnx or pt2.")
    if request.format == "timm":
        run.require_one_model("format=timm")
    name, *beside = _FILES[request.format]
    if (
        _SCRIPT in beside
        and request.output_dir
        and is_the_users(Path(request.output_dir, _SCRIPT).expanduser())
    ):
        beside[-1] = _SECOND_SCRIPT
        log.warning(
            f"{_SCRIPT} is kept, since it may hold changes of yours. This model's is {_SECOND_SCRIPT}."
        )
    files = (name, *beside, *([exporting.ONNX_DATA_FILE] if request.format == "onnx" else []))
    # An int8 model has thresholds of its own, so it cannot share a model.json with a float one.
    identity = f"{run.saved.identity}-{request.quantize}" if request.quantize else run.saved.identity
    output = Results("export", request.output_dir, files, identity)
    output.require_room()
    if request.reads_images:
        run = run.under(overridden(run.config, data=request.data))
    if request.format == "onnx":
        from trainer.inference import onnx_options

        onnx_options.require_possible(request, run)
    if request.quantize:
        data = _data_to_quantize_on(run)
    classifier = run.classifier(_CPU)
    model, chosen = classifier.model, deciding.thresholds_for(run, classifier, request.thresholds)
    for step in within(run.config.data.eval_transforms, Target):
        log.warning(
            f"{step._target_} is not in the exported file. Apply it to each image, as model.json lists. "
            "Any absolute path among its arguments is left out there."
        )

    reference = unknown.reference_of(run, classifier) if request.unknown else None
    features = classifier.find_features if reference else None
    shape = (run.preprocessing.channels, *run.preprocessing.size)
    about: dict[str, Any] = {"amp": to_plain(policy)}
    # Exporting casts the model, so what the predictor answers is noted first.
    examples = onnx_options.examples(run, classifier) if request.input == "image" else []
    with output.writing() as folder:
        with replacing_in(folder) as scratch:
            if request.quantize:
                from trainer.inference.int8.quantizing import quantize

                with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as trials:
                    fp32 = Path(trials) / name
                    about["op_stats"] = exporting.export(model, policy, shape, fp32, request.opset, features)[
                        1
                    ].counts
                    about["quantization"], scores = quantize(fp32, scratch / name, run, data, request)
                chosen = chosen and deciding.for_int8(chosen, run, scores, request.thresholds)
            elif request.format == "timm":
                from trainer.inference import timm_folder

                timm_folder.export(classifier, run, scratch)
            else:
                difference, stats = exporting.export(
                    model, policy, shape, scratch / name, request.opset, features
                )
                about["op_stats"] = stats.counts
                log.info(f"Calls in the exported graph:\n{stats.table()}")
                log.info(f"The file's output is within {difference:.1e} of the model's.")
            about = description.describe(run, chosen) | about
            if reference:
                from trainer.inference import novelty_outputs

                if request.quantize:
                    reference = novelty_outputs.for_int8(reference, scratch / name, run)
                about["unknown"] = novelty_outputs.add(scratch / name, reference, shape)
            if request.opset or examples:
                about |= onnx_options.apply(scratch / name, request, run.config, about, examples)
            has_second_file = (scratch / exporting.ONNX_DATA_FILE).exists()
        if request.format == "onnx" and not has_second_file:
            remove(folder / exporting.ONNX_DATA_FILE)  # It held the weights of the model that was replaced.
        write_json(folder / "model.json", about)
        if request.format == "onnx":
            description.write_script(folder / beside[-1])
    log.info(f"Wrote {folder / name}, with {' and '.join(beside)}.")
    return {"status": "completed", "output_dir": str(folder), **about}


def _data_to_quantize_on(run: SavedRun) -> Dataset:
    config = run.config
    scoring_loss = config.loss if config.monitor == "loss" else None
    run.require_trusted(dataclasses.replace(config.data, train_transforms=()), scoring_loss)
    try:
        data = run.dataset()
    except UserError as error:
        raise UserError(
            f"{error}\nquantize needs the run's training and validation images. "
            "If they have moved, add data.root=FOLDER."
        ) from None
    if data.classes != run.classes:
        raise UserError("data: quantize needs images of the run's own classes, in the same order.")
    return data
