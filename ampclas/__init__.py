"""Image classifiers with per-operator control of mixed precision. What is named here is public.

Each name loads when it is first used, so importing this package does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ampclas import _shared_name

__all__ = [
    "Callback",
    "Predictor",
    "Run",
    "UserError",
    "amp",
    "check_data",
    "compare",
    "evaluate",
    "export",
    "load",
    "losses",
    "optim",
    "paddleclas_model",
    "shrink",
    "train",
]

_SUBMODULES = ("amp", "losses", "optim")
_HOMES = {
    **dict.fromkeys(
        ("train", "evaluate", "export", "shrink", "compare", "check_data"), "trainer.commands.api"
    ),
    "paddleclas_model": "trainer.models.paddleclas_api",
    "load": "trainer.inference.loading",
    "Predictor": "trainer.inference.predictions",
    **dict.fromkeys(("Callback", "Run"), "trainer.engine.callbacks.interface"),
    "UserError": "trainer.runtime.errors",
}

_shared_name.install()

if TYPE_CHECKING:
    from ampclas import amp, losses, optim
    from trainer.commands.api import check_data, compare, evaluate, export, shrink, train
    from trainer.engine.callbacks.interface import Callback, Run
    from trainer.inference.loading import load
    from trainer.inference.predictions import Predictor
    from trainer.models.paddleclas_api import paddleclas_model
    from trainer.runtime.errors import UserError
else:

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return importlib.import_module(f"ampclas.{name}")
        if name in _HOMES:
            return getattr(importlib.import_module(_HOMES[name]), name)
        raise AttributeError(f"module 'ampclas' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
