"""Writes a model as ONNX or torch.export, and keeps the file only if running it agrees with the model."""

import contextlib
import functools
import logging
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainer import amp
from trainer.models.factory import logits_of, place
from trainer.runtime.errors import UserError, first_line
from trainer.runtime.files import replacing_in

Features = Callable[[nn.Module, Tensor], tuple[Tensor, Tensor]]  # gives the logits too

ONNX_DATA_FILE = "model.onnx.data"  # ONNX puts the weights of a model over 2 GB in a second file.

# Relative to the largest output. Another order of fp32 sums stays far below, and a wrong graph far above.
_FP32_TOLERANCE = 1e-3
# In units of a 16-bit dtype's epsilon. A runtime may fuse two ops in each layer, and skip a rounding.
_LOW_TOLERANCE = 16
_OLDEST_OPSET = 18  # that torch writes. onnx_options.py converts to older ones.
_TRACED_BATCH = 2
_CHECKED_BATCHES = (1, 5)


class LogitsOnly(nn.Module):
    """Takes fp32 images and returns only the class scores, in fp32, whatever the policy."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return logits_of(self.model(images)).float()


class _WithFeatures(LogitsOnly):
    def __init__(self, model: nn.Module, find: Features) -> None:
        super().__init__(model)
        self.find = find

    def forward(self, images: Tensor) -> Any:
        return self.find(self.model, images)


def export(
    model: nn.Module,
    policy: amp.Policy,
    image_shape: tuple[int, ...],
    path: Path,
    opset: int | None = None,
    features: Features | None = None,
) -> tuple[float, amp.OperatorStats]:
    """Write the format of `path`'s suffix. Returns the largest error of the file, and its operator counts.

    With a function that finds them, an ONNX file in fp32 also gives the `features`.
    """
    amp.decorate(place(model, torch.device("cpu"), channels_last=False), policy)
    traced = (_WithFeatures(model, features) if features else LogitsOnly(model)).eval()
    model = LogitsOnly(model).eval()
    generator = torch.Generator().manual_seed(0)
    example, *checks = (
        torch.randn(batch, *image_shape, generator=generator) for batch in (_TRACED_BATCH, *_CHECKED_BATCHES)
    )
    with torch.no_grad():
        # This runs before the export, so that the policy learns which ops lack a 16-bit kernel.
        expected = [model(images) for images in checks]
    if not all(output.isfinite().all() for output in expected):
        raise UserError(
            f"The model's output is not finite at amp.level={policy.level}. Run diagnose on this checkpoint."
        )
    tolerance = _FP32_TOLERANCE if policy.level == "O0" else _LOW_TOLERANCE * torch.finfo(policy.low).eps
    write = functools.partial(_write_onnx, opset=opset) if path.suffix == ".onnx" else _write_pt2
    with replacing_in(path.parent) as scratch:
        try:
            with quiet_exporters():
                batch = torch.export.Dim.DYNAMIC
                program = torch.export.export(traced, (example,), dynamic_shapes=({0: batch},))
                stats = amp.graph_operator_stats(program)
                _forget_the_source(program)
                run = write(program, scratch / path.name)
                outputs = [run(images) for images in checks]
                del run  # A runtime may keep its files mapped, and Windows would not move them.
        except Exception as error:  # The exporters and the runtime each have errors of their own.
            cause = first_line(error.__cause__ or error)
            raise UserError(f"format={path.suffix[1:]}: this model cannot be exported ({cause}).") from None
        difference = max(compare(*pair, tolerance) for pair in zip(outputs, expected, strict=True))
    return difference, stats


def compare(actual: Tensor, expected: Tensor, tolerance: float = _FP32_TOLERANCE) -> float:
    """The largest difference between a file's output and its model's, or an error if it is large."""
    difference = float((actual - expected).abs().max()) if actual.shape == expected.shape else torch.inf
    if not difference <= tolerance * float(expected.abs().max()):
        raise UserError(
            f"The exported file differs from the model by {difference:.3g} on a batch of {len(expected)}, "
            "so it was not kept. Is the model random in eval mode, or does it branch on its input?"
        )
    return difference


def _forget_the_source(program: torch.export.ExportedProgram) -> None:
    """Each node quotes the lines of code that made it, with their comments and the paths of their files."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)


def _write_onnx(
    program: torch.export.ExportedProgram, path: Path, opset: int | None
) -> Callable[[Tensor], Tensor]:
    import onnx

    from trainer.inference.sessions import open_session

    converted: Any = torch.onnx.export(
        program,
        input_names=["images"],
        output_names=["logits", "features"][: len(program.graph_signature.user_outputs)],
        dynamic_shapes=({0: "batch"},),
        opset_version=opset and max(opset, _OLDEST_OPSET),
        verbose=False,
    )
    # The conversion traces the graph again, and notes its source anew. The modules' names are of use later.
    for node in converted.model.graph.all_nodes():
        node.doc_string = None
        for key in node.metadata_props.keys() - {"pkg.torch.onnx.name_scopes"}:
            del node.metadata_props[key]
    converted.save(path, external_data=False)
    onnx.checker.check_model(path, full_check=True)
    session = open_session(path)
    return lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


def _write_pt2(program: torch.export.ExportedProgram, path: Path) -> Callable[[Tensor], Tensor]:
    # On Windows, torch cannot open a path with letters outside the system's code page.
    with path.open("wb") as file:
        torch.export.save(program, file)
    with path.open("rb") as file:
        loaded = torch.export.load(file).module()
    return lambda images: loaded(images).detach()


@contextlib.contextmanager
def quiet_exporters() -> Iterator[None]:
    """The exporters warn about their own internals. `compare` is what tells whether a file is right."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)
