"""Says when a model has auxiliary heads, since the loss reads only the first output."""

import logging

import torch
from torch import Tensor, nn

from trainer.runtime.errors import UserError, first_line

log = logging.getLogger(__name__)


def note_further_heads(model: nn.Module, shape: tuple[int, ...], classes: int) -> None:
    if (count := _count_heads(model, shape, classes)) > 1:
        log.warning(
            f"model: in training it gives {count} sets of class scores, and the loss reads only the first. "
            "Its auxiliary heads are not trained, and only cost time."
        )
    elif getattr(model, "aux_logits", None) is False:
        log.info("model: it is built without its auxiliary heads, so there is no auxiliary loss.")


@torch.no_grad()
def _count_heads(model: nn.Module, shape: tuple[int, ...], classes: int) -> int:
    """How many sets of class scores the model gives in training."""
    layers = [each for each in model.modules() if isinstance(each, nn.Linear | nn.Conv2d)]
    if sum(len(layer.weight) == classes for layer in layers) < 2:
        return 1
    # Only the outermost module is put in training mode, so that no batch norm updates its statistics.
    model.eval().training = True
    try:
        with torch.random.fork_rng(devices=[]):
            output = model(torch.zeros(2, *shape))
    except RuntimeError as error:
        raise UserError(
            f"model: in training it fails on images of shape {list(shape)} ({first_line(error)}). "
            "Check data.image_size: auxiliary heads need large images."
        ) from None
    finally:
        model.training = False
    outputs = list(output.values()) if isinstance(output, dict) else output
    if not isinstance(outputs, tuple | list):
        return 1
    nested = [item for each in outputs for item in (each if isinstance(each, tuple | list) else [each])]
    return sum(isinstance(each, Tensor) and each.shape == (2, classes) for each in nested)
