"""Makes a model's random ops act alike in every dtype, so that they are not mistaken for a fault.

From the same seed, a GPU draws different masks for different dtypes.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trainer.runtime import device as hardware

_DROPOUT_NAMES = "dropout dropout1d dropout2d dropout3d feature_dropout alpha_dropout feature_alpha_dropout"
_DROPOUTS = {
    getattr(owner, name + suffix)
    for owner in (F, torch)
    for name in _DROPOUT_NAMES.split()
    for suffix in ("", "_")
    if hasattr(owner, name + suffix)
}
# The position of `dropout_p` among each function's arguments.
_ATTENTIONS = {F.scaled_dot_product_attention: 4, F.multi_head_attention_forward: 10}
_DRAWS = {torch.rand, torch.randn, torch.rand_like, torch.randn_like, torch.bernoulli, Tensor.bernoulli}
_DRAWS_IN_PLACE = {Tensor.bernoulli_, Tensor.uniform_, Tensor.normal_}


class SameInEveryDtype(TorchFunctionMode):
    """Turns dropout off. Other random numbers, as in stochastic depth, are drawn in fp32 and rounded."""

    def __init__(self, seed: int, device: torch.device) -> None:
        super().__init__()
        self.seed, self.device = seed, device

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            return args[0] if args else kwargs["input"]
        if (place := _ATTENTIONS.get(func)) is not None:
            if len(args) > place:
                return func(*args[:place], 0.0, *args[place + 1 :], **kwargs)
            return func(*args, **kwargs | {"dropout_p": 0.0})
        if func not in _DRAWS and func not in _DRAWS_IN_PLACE:
            return func(*args, **kwargs)
        self.seed += 1
        hardware.seed(self.seed, self.device)
        like = args[0] if args and isinstance(args[0], Tensor) else None
        dtype = kwargs.get("dtype") or (torch.float32 if like is None else like.dtype)
        if dtype not in (torch.float16, torch.bfloat16):
            return func(*args, **kwargs)
        wide = args if like is None else (like.float(), *args[1:])
        drawn = func(*wide, **kwargs | ({"dtype": torch.float32} if "dtype" in kwargs else {}))
        return args[0].copy_(drawn) if func in _DRAWS_IN_PLACE else drawn.to(dtype)
