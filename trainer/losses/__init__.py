"""Losses that read any float dtype, compute in fp32 and give gradients in the input's dtype."""

from trainer.losses.functional import binary_cross_entropy, binary_cross_entropy_with_logits, cross_entropy
from trainer.losses.modules import Asymmetric, BinaryCrossEntropy, CrossEntropy, Distillation, WeightedSum

__all__ = [
    "Asymmetric",
    "BinaryCrossEntropy",
    "CrossEntropy",
    "Distillation",
    "WeightedSum",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
]
