"""Gives an ONNX network the outputs `novelty` and `unknown`, in place of its `features`."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper

from trainer.data.sources import sample_of
from trainer.evaluation.scoring import batches_for
from trainer.features.novelty import FALSE_ALARMS, Reference
from trainer.inference import unknown
from trainer.inference.image_input import Builder
from trainer.inference.sessions import open_session
from trainer.models.classifier import Classifier
from trainer.runs.opening import SavedRun
from trainer.runtime.errors import UserError

_LARGEST_DIFFERENCE = 1e-3  # between two novelties


def for_int8(reference: Reference, path: Path, run: SavedRun) -> Reference:
    """Rounding makes every image look a little newer, so the file's own features set its threshold."""
    session, images = open_session(path), run.images("val")
    images = images.subset(torch.tensor(sample_of(len(images), unknown.HELD_OUT)))
    prepare = Classifier(torch.nn.Identity(), run.classes, run.preprocessing)
    batches = batches_for(prepare, images, run.config, 8, run.config.data.workers)
    features = [session.run(["features"], {"images": prepare(each.pixels).numpy()})[0] for each in batches]
    return reference.for_novelties(reference.novelty(torch.from_numpy(np.concatenate(features))))


def add(path: Path, reference: Reference, shape: tuple[int, ...]) -> dict[str, Any]:
    """Rewrites and checks the file, which takes images of that `shape`. Returns its part of model.json."""
    given = {"images": np.random.default_rng(0).standard_normal((2, *shape), "f")}
    expected = reference.novelty(torch.from_numpy(open_session(path).run(["features"], given)[0]))

    # Products take the place of sums and means, whose operators differ between opsets.
    node = Builder("novelty")
    squares = node("MatMul", node("Mul", "features", "features"), np.ones((reference.known.shape[1], 1), "f"))
    direction = node("Div", "features", node("Add", node("Sqrt", squares), np.array(1e-12, "f")))

    def mean_cosine(others: torch.Tensor, count: int) -> str:
        largest = node("TopK", node("MatMul", direction, others.T.numpy()), [count])
        node.nodes[-1].output.append(f"{largest}_places")
        return node("MatMul", largest, np.full(count, 1 / count, "f"))

    nearest = mean_cosine(reference.known, reference.neighbours)
    lead = node("Relu", node("Sub", mean_cosine(reference.blanks, 1), nearest))
    node("Add", node("Sub", np.array(1, "f"), nearest), lead, output="novelty")
    node("Greater", "novelty", reference.threshold.numpy(), output="unknown")

    model = onnx.load(path, load_external_data=False)
    model.graph.node.extend(node.nodes)
    model.graph.initializer.extend(node.constants)
    del model.graph.output[1:]
    for name, kind in (("novelty", TensorProto.FLOAT), ("unknown", TensorProto.BOOL)):
        model.graph.output.append(helper.make_tensor_value_info(name, kind, ["batch"]))
    path.write_bytes(model.SerializeToString())
    actual = open_session(path).run(["novelty"], given)[0]
    if not (difference := np.abs(actual - expected.numpy()).max()) <= _LARGEST_DIFFERENCE:
        raise UserError(f"unknown: the file's novelty is off by {difference:.3g}, so it was not kept.")
    threshold = float(reference.threshold)
    return {"threshold": threshold, "false_alarms": FALSE_ALARMS, "known_images": len(reference.known)}
