"""The last part of the pipeline, which runs on the device: normalising, erasing and mixing."""

import random

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms import v2

from trainer.config.data import DataConfig
from trainer.config.transforms import Masking
from trainer.data.transforms.masks import apply_mask
from trainer.data.transforms.pipeline import Preprocessing
from trainer.runtime import device as hardware


class Normalize:
    def __init__(self, preprocessing: Preprocessing, device: torch.device, channels_last: bool) -> None:
        self.device = device
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        self.mean, self.std = (
            torch.tensor(values, device=device)[:, None, None]
            for values in (preprocessing.mean, preprocessing.std)
        )

    def __call__(self, pixels: Tensor) -> Tensor:
        pixels = hardware.upload(pixels, self.device)
        # `empty` gives even a one-channel batch the strides by which convolutions choose their layout.
        images = torch.empty(pixels.shape, device=self.device, memory_format=self.layout).copy_(pixels)
        return images.div_(255).sub_(self.mean).div_(self.std)


class Augment:
    """Masks and mixes a batch. Each batch seeds the global generators, so its dropout repeats too."""

    def __init__(self, config: DataConfig, classes: int) -> None:
        self.mix = config.mix
        self.masks = [step for step in config.train_transforms if isinstance(step, Masking)]
        self.mixup, self.cutmix = (
            kind(alpha=alpha, num_classes=classes) if alpha else None
            for kind, alpha in ((v2.MixUp, self.mix.mixup_alpha), (v2.CutMix, self.mix.cutmix_alpha))
        )

    def __call__(self, images: Tensor, labels: Tensor, seed: int) -> tuple[Tensor, Tensor]:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        hardware.seed(seed, images.device)
        for step in self.masks:
            apply_mask(step, images)
        mixer = self.mixup or self.cutmix
        if mixer and random.random() < self.mix.p:
            if self.cutmix and random.random() < self.mix.cutmix_share:
                mixer = self.cutmix
            images, labels = mixer(images, labels)
        return images, labels
