"""`train.compile`: one static graph for each usual shape of batch, and eager mode for the others."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainer.amp.forwards import PolicyForward
from trainer.amp.mode import active_mode, enter_scope
from trainer.compat import dynamo_private
from trainer.compat.torch_private import modes_set_aside

Forward = Callable[[Tensor, Tensor, Tensor | None], Tensor]

_MOST_GRAPHS = 256  # Blocks of many shapes, at several image sizes, share one function.


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # Inductor would otherwise drop each cast down and back up, and with it any overflow. A graph for
    # dynamic shapes would lose its choice of layouts.
    dynamo_private.keep_casts_on_a_cpu()
    return torch.compile(function, dynamic=False, options={"emulate_precision_casts": True})


class Compiler:
    """Compiles `forward` whole, or else the `parts` of the model that lie between collectives."""

    def __init__(self, forward: Forward, model: nn.Module, parts: Sequence[nn.Module]) -> None:
        self.active = False
        self._eager, self._forward = forward, forward if parts else _compiled(forward)
        root = _policy_forward(model.forward)
        for part in parts:
            part.forward = _CompiledPart(part.forward, root, self)

    @contextlib.contextmanager
    def batch(self, usual: bool) -> Iterator[Forward]:
        """Yields the forward function for one batch. Run the backward pass inside too: it may recompute."""
        self.active = usual
        limits = {"recompile_limit": _MOST_GRAPHS, "accumulated_recompile_limit": _MOST_GRAPHS}
        try:
            with dynamo_private.config.patch(limits):
                yield self._forward if usual else self._eager
        finally:
            self.active = False


def _policy_forward(forward: Any) -> PolicyForward:
    return forward if isinstance(forward, PolicyForward) else _policy_forward(forward.forward)


class _CompiledPart:
    def __init__(self, forward: Callable[..., Any], root: PolicyForward, compiler: Compiler) -> None:
        self.forward, self.root, self.compiler = forward, root, compiler

        def in_scope(*args: Any, **kwargs: Any) -> Any:
            with enter_scope(root.policy, False, root.rollback):
                return forward(*args, **kwargs)

        self.compiled = _compiled(in_scope)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        mode = active_mode()
        if not self.compiler.active or (
            mode and (mode.scope.policy is not self.root.policy or mode.in_fp32_region())
        ):
            return self.forward(*args, **kwargs)
        self.root.remember_buffers()
        # A mode around compiled code would be shown the calls that Inductor makes.
        with modes_set_aside() if mode else contextlib.nullcontext():
            return self.compiled(*args, **kwargs)
