"""Heat maps in an image's own coordinates, and pictures of them."""

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image
from torch import Tensor

from trainer.config.train import TrainConfig
from trainer.data.images import mode_for
from trainer.data.transforms.generators import global_ones_restored
from trainer.data.transforms.pipeline import Pipeline
from trainer.models.classifier import Classifier
from trainer.models.evidence import evidence
from trainer.runtime import device as hardware

_MOST_OPAQUE = 0.7


class HeatMaps:
    """`classifier` is under no policy."""

    def __init__(self, classifier: Classifier, config: TrainConfig) -> None:
        self.classifier, self.config = classifier, config
        with global_ones_restored():
            self._pipeline = Pipeline(config.data.eval_transforms, classifier.preprocessing)

    def view(self, image: Image.Image) -> tuple[Tensor, tuple[float, float, float, float]]:
        """The model's pixels as a batch of one, and the box of the whole image in them."""
        with global_ones_restored():
            seen, box = self._pipeline.view_of(
                image.convert(mode_for(self.classifier.preprocessing.channels))
            )
        return torch.from_numpy(np.atleast_3d(np.array(seen))).permute(2, 0, 1)[None], box

    def __call__(self, image: Image.Image, label: int) -> Tensor:
        """[height, width] of the image, from 0 to 1. What evaluation cuts off is 0."""

        def score(outputs: Tensor) -> Tensor:
            if self.config.scores_are_independent:
                return outputs[:, label]
            # A softmax ignores what raises all logits alike.
            others = torch.cat([outputs[:, :label], outputs[:, label + 1 :]], 1)
            return outputs[:, label] - others.logsumexp(1)

        pixels, box = self.view(image)
        with hardware.current(self.classifier.device):
            heat = evidence(self.classifier.model.eval(), self.classifier.normalize(pixels), score)
        placed = Image.fromarray(heat.cpu().numpy()).transform(
            image.size, Image.Transform.EXTENT, box, Image.Resampling.BILINEAR
        )
        heat = torch.from_numpy(np.array(placed))
        return heat / heat.max().clamp(min=torch.finfo(heat.dtype).tiny)


def overlay(image: Image.Image, heat: Tensor) -> Image.Image:
    """The image in grey, with the map over it from a clear violet to an opaque yellow."""
    levels = Image.fromarray((255 * heat).byte().numpy())
    colours = levels.convert("P")
    colours.putpalette(colormaps["plasma"](np.arange(256), bytes=True)[:, :3].tobytes())
    opacity = levels.point(lambda level: _MOST_OPAQUE * level)
    return Image.composite(colours.convert("RGB"), image.convert("L").convert("RGB"), opacity)
