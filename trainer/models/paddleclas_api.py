"""`ampclas.paddleclas_model`."""

import os
from typing import Any

from torch import nn

from trainer.config.model import LibraryModel
from trainer.models import pretrained
from trainer.models.cards import Card
from trainer.models.paddleclas.catalogue import require_exact


def paddleclas_model(
    name: str,
    num_classes: int = 1000,
    weights: str | os.PathLike[str] | None = None,
    *,
    image_size: int | tuple[int, int] | None = None,
    **args: Any,
) -> nn.Module:
    """PaddleClas's architecture `name`, with the weights of a `.pdparams` file if one is given.

    It is in eval mode if it has weights. A head for another number of classes is new. `image_size` matters
    to transformers, and is the architecture's own by default. `args` are those of `model.args`.
    """
    side = image_size or require_exact(name, "name").size
    size = (side, side) if isinstance(side, int) else side
    config = LibraryModel(source="paddleclas", name=name, args=args, pretrained=os.fspath(weights or ""))
    pretrained.require_source(config, "weights")
    model = config.build(num_classes, 3, size)
    if weights:
        origin = str(pretrained.file_of(os.fspath(weights)))
        tensors = pretrained.read(config, Card(origin), model, size, "weights")
        found = pretrained.Pretrained(origin, tensors, classes=None)
        pretrained.load_matching(model.eval(), found, "weights", size, num_classes)
    return model
