"""Losses that read any float dtype, compute in fp32 and give gradients in the input's dtype."""

from trainer.losses import *  # noqa: F403
from trainer.losses import __all__ as __all__
