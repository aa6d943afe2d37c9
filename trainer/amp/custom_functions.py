"""Makes `torch.amp.custom_fwd` and `custom_bwd` follow a policy, as they follow `torch.autocast`.

Those decorators only ask whether autocast is on, and torch does not show an autograd function to a mode.
So each autograd function that uses them is wrapped. Outside a policy the wrappers do nothing.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from trainer.amp.mode import active_mode, enter_scope
from trainer.amp.operands import cast

# Every function that a decorator returns has the same code object, by which we recognise it.
_FORWARD = torch.amp.custom_fwd(lambda: None, device_type="cpu").__code__
_BACKWARD = torch.amp.custom_bwd(lambda: None, device_type="cpu").__code__

_newest: type | None = None  # the autograd function that was defined last, as of `adopt_new`


def adopt_new() -> None:
    """Wrap the functions that have been defined since the last call."""
    global _newest
    if (newest := torch.autograd.Function.__subclasses__()[-1]) is not _newest:
        _newest = newest
        adopt()


def adopt(base: Any = torch.autograd.Function) -> None:
    """Wrap the decorated `forward` and `backward` of every subclass of `base`."""
    for function in base.__subclasses__():
        for name, code, wrap in (("forward", _FORWARD, _forward), ("backward", _BACKWARD, _backward)):
            if (
                name in vars(function)
                and getattr(method := getattr(function, name), "__code__", None) is code
            ):
                setattr(function, name, staticmethod(functools.wraps(method)(wrap(method))))
        adopt(function)


def _forward(decorated: Any) -> Callable[..., Any]:
    cast_inputs = inspect.getclosurevars(decorated).nonlocals["cast_inputs"]

    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        ctx.ampclas_policy, mode = None, active_mode()
        if mode is None or (policy := mode.scope.policy) is None or policy.level == "O0":
            return decorated(ctx, *args, **kwargs)
        fp32 = mode.in_fp32_region()
        if cast_inputs is None or fp32:
            ctx.ampclas_policy = policy, fp32
            return decorated(ctx, *args, **kwargs)
        # A function that asks for fp32 may also read 16-bit weights that are not among its arguments.
        fp32 = cast_inputs is torch.float32
        ctx.ampclas_policy = (policy, True) if fp32 else None
        with enter_scope(policy if fp32 else None, fp32, None):
            return decorated(ctx, *cast(args, cast_inputs), **cast(kwargs, cast_inputs))

    return forward


def _backward(decorated: Any) -> Callable[..., Any]:
    def backward(ctx: Any, *grads: Any) -> Any:
        if (scope := getattr(ctx, "ampclas_policy", None)) is None:
            return decorated(ctx, *grads)
        with enter_scope(scope[0], scope[1], None):
            # The decorator would turn autocast off around `backward`, which a policy takes to mean fp32.
            return decorated.__wrapped__(ctx, *grads)

    return backward
