"""Pictures of what the model is given."""

import numpy as np
import torch
from PIL import Image

from trainer.config.data import DataConfig
from trainer.config.transforms import CenterCrop, CustomTransform, Letterbox
from trainer.data.images import from_pixels
from trainer.data.loading.batches import load_batches, without_unreadable
from trainer.data.loading.order import TrainingOrder
from trainer.data.sources import Dataset, Images
from trainer.data.transforms.device_stage import Augment, Normalize
from trainer.data.transforms.pipeline import Pipeline, Preprocessing

_BATCHES = 2
_SHOWN = 16  # images of a batch


def caption(label: torch.Tensor, classes: list[str]) -> str:
    if label.dim() == 0:
        return classes[int(label)]
    largest = label.argsort(descending=True, stable=True)[:6]
    shares = [(classes[place], float(label[place])) for place in largest if label[place] >= 0.005]
    return ", ".join(name if share > 0.995 else f"{name} {share:.0%}" for name, share in shares) or "none"


def training_batches(
    data: Dataset, config: DataConfig, wanted: Preprocessing, order: TrainingOrder
) -> list[list[tuple[Image.Image, str]]]:
    """The start of a run's first batches, after every augmentation, with their labels."""
    cpu, pipeline = torch.device("cpu"), Pipeline(config.train_transforms, wanted, config.decodes_fast)
    normalize, augment, batches = Normalize(wanted, cpu, False), Augment(config, len(data.classes)), []
    requests = list(order.requests(0, _BATCHES))[:_BATCHES]
    for batch in map(without_unreadable, load_batches(data.train, pipeline, requests, 0, cpu, strict=False)):
        images, labels = augment(normalize(batch.pixels), batch.labels, batch.request.seed)
        pixels = ((images[:_SHOWN] * normalize.std + normalize.mean) * 255).round().clamp(0, 255).byte()
        pictures = map(from_pixels, pixels.permute(0, 2, 3, 1).numpy())
        captions = (caption(label, data.classes) for label in labels[:_SHOWN])
        batches.append(list(zip(pictures, captions, strict=True)))
    return batches


def evaluation_crop(
    images: Images, row: int, config: DataConfig, wanted: Preprocessing
) -> tuple[Image.Image, Image.Image, float | None]:
    """The image with what is cut off in red, the model's input, and the share that is kept, if known."""
    image, pipeline = images.image(row), Pipeline(config.eval_transforms, wanted)
    given, whole = pipeline.transform(image), image.convert("RGB")
    kinds = {type(step) for step in config.eval_transforms}
    if CustomTransform in kinds or {Letterbox, CenterCrop} <= kinds:
        return whole, given, None
    whole.thumbnail((512, 512))
    if CenterCrop not in kinds:
        return whole, given, 1.0
    # The steps are run on pictures of each pixel's own position, to see which positions are left.
    ramps = np.meshgrid(*((np.arange(side, dtype=np.float32) + 0.5) / side for side in whole.size))
    across, down = (np.asarray(pipeline.transform(Image.fromarray(ramp))) for ramp in ramps)
    kept = np.ones(ramps[0].shape, dtype=bool)
    for ramp, left, side, own in zip(ramps, (across, down), wanted.size[::-1], whole.size, strict=True):
        margin = max(np.ptp(left) / max(1, side - 1), 1 / own) / 2
        kept &= (ramp >= left.min() - margin) & (ramp <= left.max() + margin)
    reddened = np.asarray(whole) // 2 + np.array([110, 0, 0], np.uint8)
    pixels = np.where(kept[..., None], np.asarray(whole), reddened)
    return Image.fromarray(pixels), given, float(kept.mean())
