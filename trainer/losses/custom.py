"""A user's own loss, with checks of what it returns."""

from typing import Any, get_args

import torch
from torch import Tensor, nn

from trainer.config.losses import Activation
from trainer.runtime.user_code import UserCode


class UserLoss(nn.Module):
    """Calls the user's loss on fp32 logits and keeps it in fp32, as our own losses are."""

    def __init__(self, inner: Any, code: UserCode) -> None:
        super().__init__()
        if not callable(inner) or isinstance(inner, type):
            raise code.wrong_result(inner, "a module or a function of (logits, targets)")
        self.inner, self.code = inner, code
        if any(map(nn.parameter.is_lazy, self.parameters())):
            raise code.error("has lazy parameters. Give them their sizes from num_classes.")
        stated = getattr(inner, "activation", None)
        self.activation = stated if isinstance(stated, str) else None
        if self.activation not in (None, *get_args(Activation)):
            raise code.error(f"has the activation {stated!r}. Choose from {', '.join(get_args(Activation))}.")

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        with torch.autocast(logits.device.type, enabled=False):  # A policy takes this to mean fp32.
            if torch.compiler.is_compiling():  # The first step, which is eager, has checked the result.
                return self.inner(logits.float(), targets).float().reshape(())
            with self.code.running():
                loss = self.inner(logits.float(), targets)
            if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.is_floating_point():
                raise self.code.wrong_result(loss, "the batch's mean as a tensor with one float")
            if logits.requires_grad and torch.is_grad_enabled() and not loss.requires_grad:
                raise self.code.error("returned a loss without a gradient. Does it call detach() or item()?")
            return loss.float().reshape(())
