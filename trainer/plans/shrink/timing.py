"""Times a model in onnxruntime as its exported file will run: on one thread, from the pixels of one image."""

import io
import math
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from trainer.config.train import TrainConfig
from trainer.data.transforms.pipeline import Preprocessing
from trainer.inference import description, exporting, image_input
from trainer.inference.int8.calibration import Statistics
from trainer.inference.int8.graph import Graph
from trainer.inference.sessions import latencies, open_session
from trainer.models.classifier import Classifier
from trainer.runtime.errors import UserError, first_line

_QUICK_ROUNDS = 3


@dataclass
class Stopwatch:
    """The weights do not matter to a model's time, so those of a model that is timed may be random."""

    frame_size: tuple[int, int]
    channels: int
    last_export_seconds: float = 0.0

    def of_files(self, *files: Path | bytes, **settings: Any) -> list[float]:
        """In milliseconds, for files of `input=image`."""
        pixels = np.random.default_rng(0).integers(
            256, size=(*self.frame_size, self.channels), dtype=np.uint8
        )
        return [1e3 * seconds for seconds in latencies(files, pixels, threads=1, **settings)]

    def quickly(self, file: bytes) -> float:
        return self.of_files(file, rounds=_QUICK_ROUNDS)[0]

    def file_of(self, classifier: Classifier, config: TrainConfig) -> bytes:
        try:
            file = _with_image_input(self._network(classifier), classifier, config)
            open_session(file)
            return file
        except Exception as error:  # The exporter and the runtime each have errors of their own.
            raise UserError(
                f"{config.model.title} cannot be traced for onnxruntime ({first_line(error)})."
            ) from None

    def int8_speed_up(self, classifier: Classifier, config: TrainConfig) -> float:
        """With every layer in int8, which is the most that can be hoped for."""
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            onnx.save(self._network(classifier), path := Path(scratch, "model.onnx"))
            graph = Graph(path)
        statistics = Statistics(graph.model, graph.activations(), ())
        statistics.add(_example(classifier.preprocessing).numpy())
        networks = graph.model, graph.quantized(graph.layers, statistics.ranges(2))
        files = (_with_image_input(each, classifier, config) for each in networks)
        slow, fast = self.of_files(*files, rounds=_QUICK_ROUNDS)
        return slow / fast

    def _network(self, classifier: Classifier) -> onnx.ModelProto:
        """torch's tracing exporter takes a small part of the time of the one that writes the final file."""
        started, file = time.perf_counter(), io.BytesIO()
        with exporting.quiet_exporters(), torch.no_grad():
            torch.onnx.export(
                exporting.LogitsOnly(classifier.model).eval(),
                (_example(classifier.preprocessing),),
                file,  # type: ignore[arg-type]
                input_names=["images"],
                output_names=["logits"],
                opset_version=20,
                dynamo=False,
            )
        self.last_export_seconds = time.perf_counter() - started
        return onnx.load_from_string(file.getvalue())


@torch.no_grad()
def in_torch(classifier: Classifier) -> float:
    """The milliseconds of a model that cannot be traced, without its preprocessing."""
    threads, pixels, least = torch.get_num_threads(), classifier.blank_pixels()[:1], math.inf
    torch.set_num_threads(1)
    try:
        for _ in range(_QUICK_ROUNDS):
            started = time.perf_counter()
            classifier(pixels)
            least = min(least, time.perf_counter() - started)
    finally:
        torch.set_num_threads(threads)
    return 1e3 * least


def _example(wanted: Preprocessing) -> torch.Tensor:
    return torch.randn(1, wanted.channels, *wanted.size, generator=torch.Generator().manual_seed(0))


def _with_image_input(network: onnx.ModelProto, classifier: Classifier, config: TrainConfig) -> bytes:
    image_input.wrap(network, description.of_model(config, classifier.preprocessing, classifier.classes))
    return network.SerializeToString()
