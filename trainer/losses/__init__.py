"""Losses that read any float dtype, compute in fp32 and give gradients in the input's dtype."""

from trainer.losses.functional import binary_cross_entropy, binary_cross_entropy_with_logits, cross_entropy
from trainer.losses.modules import BinaryCrossEntropy, CrossEntropy

__all__ = [
    "BinaryCrossEntropy",
    "CrossEntropy",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
]
