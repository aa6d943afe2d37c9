"""Calibrates and searches on training images, and keeps the file if the validation set accepts it."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from trainer.config.after_training import ExportConfig
from trainer.config.train import PENALTIES, TrainConfig
from trainer.data.loading.batches import load_batches
from trainer.data.loading.order import Request
from trainer.data.sources import ArrayImages, Dataset, Images
from trainer.data.transforms.device_stage import Normalize
from trainer.data.transforms.pipeline import Pipeline
from trainer.evaluation.tally import Scores
from trainer.inference.int8.calibration import Statistics
from trainer.inference.int8.graph import Graph
from trainer.inference.int8.judge import Judge, Verdict
from trainer.inference.int8.search import Search
from trainer.inference.sessions import latencies
from trainer.runs.opening import SavedRun
from trainer.runtime import device as hardware
from trainer.runtime.errors import UserError
from trainer.runtime.progress import progress_bar

log = logging.getLogger(__name__)

_SEARCHED = 512  # training images on which the search scores each candidate
_PROBES = 16  # of those, on which each layer's own error is measured
_READ_AT_ONCE = 16
_CPU = torch.device("cpu")


def quantize(
    fp32: Path, target: Path, run: SavedRun, data: Dataset, request: ExportConfig
) -> tuple[dict[str, Any], Scores]:
    """Writes `target`, and returns what model.json says of it and its validation scores.

    The folder of `fp32` is scratch space.
    """
    if any(file != fp32 for file in fp32.parent.iterdir()):
        raise UserError("quantize: this model is over 2 GB, which is the most that one ONNX file holds.")
    config, graph = run.config, Graph(fp32)
    if not graph.layers:
        raise UserError("quantize: this model has no convolution or linear layer with fixed weights.")
    log.info(f"Scoring fp32 on {len(data.val)} validation images.")
    validation = Judge(fp32, data.val, run)
    if not math.isfinite(validation.score_fp32):
        raise UserError(f"quantize: the validation {config.monitor} is undefined in fp32, so no drop can be.")

    order = np.random.default_rng(config.seed).permutation(len(data.train)).tolist()
    normalize = Normalize(run.preprocessing, _CPU, channels_last=False)
    statistics = Statistics(graph.model, graph.activations(), graph.layer_inputs())
    log.info(f"Calibrating on {min(len(order), request.calibration_images)} training images.")
    for pixels, _ in _read(data.train, order[: request.calibration_images], run, "calibrating"):
        statistics.add(normalize(pixels[None]).numpy())

    # From the other end, so that the search meets images that calibration has not, where there are enough.
    sample = _stored(_read(data.train, order[-_SEARCHED:], run, "reading"), run, fp32.with_name("pixels"))
    prepared = dataclasses.replace(config, data=dataclasses.replace(config.data, eval_transforms=()))
    log.info(f"Searching on {len(sample)} training images.")
    training = Judge(fp32, sample, run.under(prepared))

    def holds(model: onnx.ModelProto, what: str) -> bool:
        verdict = training(model.SerializeToString())
        log.info(f"  training images, {what}: {_compared(config, training, verdict)}")
        return verdict.holds(request.max_drop) or math.isnan(training.score_fp32)

    probes = normalize(sample.pixels[:_PROBES]).numpy()
    search = Search(graph, statistics, probes, not config.scores_are_independent, holds)
    candidate, tried = fp32.with_name("int8.onnx"), []
    for chosen in search.choices():
        onnx.save(search.model(chosen), candidate)
        onnx.checker.check_model(candidate, full_check=True)
        verdict = validation(candidate)
        names = [name for name in graph.layers if name in chosen] + graph.always_float
        log.info(
            f"  validation images, {len(chosen)} layer(s) in float: {_compared(config, validation, verdict)}"
        )
        tried.append((verdict, names))
        if verdict.holds(request.max_drop):
            break
    else:
        verdict, names = min(tried, key=lambda each: np.nan_to_num(each[0].drop, nan=np.inf))
        _warn_if_too_few(config, validation, verdict, request.max_drop)
        raise UserError(
            f"max_drop={request.max_drop:g} cannot be held, so no model was written. The closest was "
            f"{_compared(config, validation, verdict)}, a drop of {verdict.drop:.3g}, with these layers in "
            f"float: {', '.join(names) or 'none'}. Raise max_drop, or export without quantize."
        )

    slow, fast = latencies([fp32, candidate], probes[:1])
    result = {
        "dtype": "int8",
        "monitor": config.monitor,
        "max_drop": request.max_drop,
        "score_fp32": validation.score_fp32,
        "score": verdict.score,
        "agreement": verdict.agreement,
        "margin": None if config.monitor in PENALTIES else validation.margin(verdict.agreement),
        "validation_images": len(data.val),
        "validation_tries": len(tried),
        "calibration_images": statistics.images,
        "float_layers": names,
        "int8_layers": len(graph.layers) - len(chosen),
        "bytes": candidate.stat().st_size,
        "size_ratio": candidate.stat().st_size / fp32.stat().st_size,
        "latency_ms_fp32": slow * 1e3,
        "latency_ms": fast * 1e3,
        "speed_up": slow / fast,
        "timed_on": hardware.describe(_CPU),
    }
    candidate.replace(target)
    _report(result, _compared(config, validation, verdict))
    _warn_if_too_few(config, validation, verdict, request.max_drop)
    return result, verdict.scores


def _read(images: Images, indices: list[int], run: SavedRun, purpose: str) -> Iterator[tuple[Tensor, Tensor]]:
    """Each image's pixels, prepared as for evaluation, and its label. Unreadable files are skipped."""
    parts = [indices[start : start + _READ_AT_ONCE] for start in range(0, len(indices), _READ_AT_ONCE)]
    pipeline = Pipeline(run.config.data.eval_transforms, run.preprocessing)
    skipped: dict[int, str] = {}
    batches = load_batches(
        images, pipeline, [Request(part, part) for part in parts], run.config.data.workers, _CPU, False
    )
    with contextlib.closing(batches):
        for batch in progress_bar(batches, purpose, len(parts), unit="batch"):
            skipped |= batch.unreadable
            rows = zip(batch.request.indices, batch.pixels, batch.labels, strict=True)
            yield from ((pixels, label.clone()) for index, pixels, label in rows if index not in skipped)
    if skipped:
        problem = f"{len(skipped)} training image(s) cannot be read, such as {next(iter(skipped.values()))}"
        if len(skipped) == len(indices):
            raise UserError(problem)
        log.warning(problem)


def _stored(rows: Iterator[tuple[Tensor, Tensor]], run: SavedRun, path: Path) -> ArrayImages:
    """The images, kept in a file: every trial reads them, and large ones would fill the memory."""
    labels = []
    with path.open("wb") as file:
        for pixels, label in rows:
            file.write(pixels.numpy().tobytes())
            labels.append(label)
    shape = (len(labels), run.preprocessing.channels, *run.preprocessing.size)
    return ArrayImages(torch.from_numpy(np.memmap(path, np.uint8, "c", shape=shape)), torch.stack(labels))


def _compared(config: TrainConfig, judge: Judge, verdict: Verdict) -> str:
    return f"{config.monitor} {verdict.score:.4f} against {judge.score_fp32:.4f} in fp32"


def _report(result: dict[str, Any], scores: str) -> None:
    log.info(
        f"int8: {scores}, and the same answer for {result['agreement']:.1%} of the validation images.\n"
        f"Size: {result['bytes'] / 1e6:.3g} MB, {result['size_ratio']:.2f}x that of fp32.\n"
        f"Latency for one image: {result['latency_ms']:.3g} ms against {result['latency_ms_fp32']:.3g} ms, "
        f"{result['speed_up']:.2f}x the speed, on {result['timed_on']}.\n"
        f"{result['int8_layers']} layers are in int8. "
        f"Left in float: {', '.join(result['float_layers']) or 'none'}."
    )
    if result["speed_up"] < 1.05:  # Less is within the noise of the timing.
        log.warning(
            "int8 is not faster than fp32 on this machine. Export without quantize, unless size matters or "
            "the file will run on a processor that is faster at int8."
        )


def _warn_if_too_few(config: TrainConfig, judge: Judge, verdict: Verdict, max_drop: float) -> None:
    if (margin := judge.margin(verdict.agreement)) > max_drop:
        by = "" if config.monitor in PENALTIES else f" The measured drop may be off by about {margin:.3g}."
        log.warning(
            f"The validation set is too small to show a drop of {max_drop:g}: it has {len(judge.images)} "
            f"images.{by}"
        )
