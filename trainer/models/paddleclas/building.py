"""Builds a PaddleClas architecture with fresh weights."""

import inspect
from typing import Any

from torch import nn

from trainer.config.model import LibraryModel
from trainer.models.libraries import from_library
from trainer.models.paddleclas.catalogue import require_exact
from trainer.models.paddleclas.changes import ARGS, CHANGES

_TIMM_NAMES = {"dropout_prob": "drop_rate", "class_expand": "head_hidden_size"}


def paddleclas_architecture(
    name: str, args: dict[str, Any], classes: int, channels: int, size: tuple[int, int]
) -> nn.Module:
    """`args` are the options of the family's change, and arguments of the library's constructor."""
    row = require_exact(name, "model.name")
    change = CHANGES.get(row.family, lambda model, name: None)
    options = {key: args[key] for key in list(inspect.signature(change).parameters)[2:] if key in args}
    # Unlike PaddleClas, timm starts residual branches at zero. Without that, early steps overflow float16.
    matching = {key: value for key, value in row.args.items() if key != "zero_init_last"}
    given = {_TIMM_NAMES.get(key, key): value for key, value in args.items() if key not in options}
    from_torchvision = row.source == "torchvision" or row.family == "ShuffleNetV2"
    base = LibraryModel(
        source="torchvision" if from_torchvision else "timm",
        name=row.library_name,
        args=matching | ARGS.get(row.family, {}) | given,
    )
    model = from_library(base, classes, channels, size)
    change(model, name, **options)
    return model
