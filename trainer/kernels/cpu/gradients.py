"""The backward passes that a C kernel cannot serve: a second derivative, and a batch of gradients."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from trainer.compat.torch_private import is_batched_by_autograd
from trainer.kernels.first_use import is_transformed


def needs_torch(grad: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return False
    return torch.is_grad_enabled() or is_transformed() or is_batched_by_autograd(grad)


def by_torch(
    function: Callable[..., Tensor], inputs: Sequence[Tensor | None], grad: Tensor
) -> list[Tensor | None]:
    """The gradient of each input that needs one, found by running `function` again on fp32 copies."""
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        wide = [None if each is None else each.to(torch.float32, copy=True) for each in inputs]
        result = function(*wide)
    wanted = {index: each for index, each in enumerate(wide) if each is not None and each.requires_grad}
    grads = torch.autograd.grad(result, list(wanted.values()), grad.float(), create_graph=again)
    by_index = dict(zip(wanted, grads, strict=True))
    return [by_index.get(index) for index in range(len(inputs))]
