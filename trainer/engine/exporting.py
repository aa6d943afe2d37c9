"""Writes a model as ONNX or torch.export, and keeps the file only if running it agrees with the model."""

import contextlib
import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainer.errors import UserError, first_line
from trainer.models.factory import logits_of, place

# Of the largest output. Another order of fp32 sums stays far below it; a wrong graph lands far above.
TOLERANCE = 1e-3
_TRACED_BATCH, _CHECKED_BATCHES = 2, (1, 5)


class _LogitsOnly(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return logits_of(self.model(images))


def export(model: nn.Module, image_shape: tuple[int, ...], path: Path) -> float:
    """The format follows from the suffix. Returns the largest difference from the model's output."""
    model = _LogitsOnly(place(model, torch.device("cpu"), channels_last=False)).eval()
    generator = torch.Generator().manual_seed(0)
    example, *checks = (
        torch.randn(batch, *image_shape, generator=generator) for batch in (_TRACED_BATCH, *_CHECKED_BATCHES)
    )
    write = _write_onnx if path.suffix == ".onnx" else _write_pt2
    # A folder, because ONNX puts the weights of a model over 2 GB in a second file.
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        try:
            with _quiet_exporters():
                run = write(model, example, Path(scratch) / path.name)
                outputs = [run(images) for images in checks]
        except Exception as error:  # The exporters and the runtime each have errors of their own.
            cause = first_line(error.__cause__ or error)
            raise UserError(f"format={path.suffix[1:]}: this model cannot be exported ({cause}).") from None
        with torch.no_grad():
            difference = max(
                _compare(output, model(images)) for output, images in zip(outputs, checks, strict=True)
            )
        for file in Path(scratch).iterdir():
            file.replace(path.with_name(file.name))
    return difference


def _compare(actual: Tensor, expected: Tensor) -> float:
    difference = float((actual - expected).abs().max()) if actual.shape == expected.shape else torch.inf
    if not difference <= TOLERANCE * float(expected.abs().max()):
        raise UserError(
            f"The exported file differs from the model by {difference:.3g} on a batch of {len(expected)}, "
            "so it was not kept. Is the model random in eval mode, or does it branch on its input?"
        )
    return difference


def _write_onnx(model: nn.Module, example: Tensor, path: Path) -> Callable[[Tensor], Tensor]:
    import onnx
    import onnxruntime

    program: Any = torch.onnx.export(
        model,
        (example,),
        input_names=["images"],
        output_names=["logits"],
        dynamic_shapes=({0: "batch"},),
        dynamo=True,
        verbose=False,
    )
    program.save(path, external_data=False)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


def _write_pt2(model: nn.Module, example: Tensor, path: Path) -> Callable[[Tensor], Tensor]:
    program = torch.export.export(model, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    torch.export.save(program, path)
    loaded = torch.export.load(path).module()
    return lambda images: loaded(images).detach()


@contextlib.contextmanager
def _quiet_exporters() -> Iterator[None]:
    """They warn about their own internals. The comparison is what tells whether the file is right."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)
