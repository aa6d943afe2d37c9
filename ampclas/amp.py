"""Per-operator mixed precision for any `nn.Module`, in any training loop."""

from trainer.amp import *  # noqa: F403
from trainer.amp import __all__ as __all__
