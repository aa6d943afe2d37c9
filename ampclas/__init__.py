"""Image classifiers with per-operator control of mixed precision. What is named here is public.

Each name loads when it is first used, so importing this package does not import torch.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from trainer.compat.moved import Aliases
from trainer.runtime.errors import UserError

__all__ = [
    "Callback",
    "Predictor",
    "Run",
    "UserError",
    "amp",
    "load",
    "losses",
    "optim",
    "paddleclas_model",
    "train",
]

_PACKAGES = ("amp", "losses", "optim")
_HOMES = {
    "train": "trainer.commands.api",
    "paddleclas_model": "trainer.models.paddleclas_api",
    "load": "trainer.inference.loading",
    "Predictor": "trainer.inference.predictions",
    **dict.fromkeys(("Callback", "Run"), "trainer.engine.callbacks.run"),
}

sys.meta_path.insert(0, Aliases({f"ampclas.{name}": [f"trainer.{name}"] for name in _PACKAGES}))

if TYPE_CHECKING:
    from trainer import amp, losses, optim
    from trainer.commands.api import train
    from trainer.engine.callbacks.run import Callback, Run
    from trainer.inference.loading import load
    from trainer.inference.predictions import Predictor
    from trainer.models.paddleclas_api import paddleclas_model
else:

    def __getattr__(name: str) -> Any:
        if name in _PACKAGES:
            return importlib.import_module(f"trainer.{name}")
        if name in _HOMES:
            return getattr(importlib.import_module(_HOMES[name]), name)
        raise AttributeError(f"module 'ampclas' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
