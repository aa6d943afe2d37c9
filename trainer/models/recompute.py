"""Activation checkpointing: blocks keep only their inputs, and run again during the backward pass."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trainer.compat.torch_private import Convolution, buffer_table, child_table, in_backward_pass
from trainer.config.patterns import select

log = logging.getLogger(__name__)

_KEY = "train.activation_checkpointing"


def recompute_activations(model: nn.Module, patterns: Sequence[str] = ()) -> None:
    """Checkpoint the named modules, or else the model's repeated blocks. Call it after `amp.decorate`."""
    modules = dict(model.named_modules())
    if patterns:
        select(modules, patterns, _KEY)
        named = [name for name in modules if any(fnmatchcase(name, pattern) for pattern in patterns)]
        blocks = [modules[name] for name in named if not any(name.startswith(f"{other}.") for other in named)]
    else:
        blocks = list(repeated_blocks(model))
    for block in blocks:
        if _is_plain_sequence(block) and not patterns:
            # The policy's own wrapper stays outermost, so that the step's buffers are saved first.
            owner: Any = block.forward if hasattr(block.forward, "__wrapped__") else None
            segments = _Segments(block)
            if owner is None:
                block.forward = segments
            else:
                owner.__wrapped__ = segments
        else:
            block.forward = _Recomputed(block.forward, [block])
    if not blocks:
        log.info(f"{_KEY} has no effect: the model has no sequence of blocks. Name modules in it instead.")


def _is_plain_sequence(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward


def _has_inner_weights(module: nn.Module) -> bool:
    return any(True for child in module.children() for _ in child.parameters())


def repeated_blocks(module: nn.Module, listed: bool = False) -> Iterator[nn.Module]:
    """The innermost members of containers that have layers of their own, and flat sequences of layers."""
    if not _has_inner_weights(module):
        return
    container = isinstance(module, nn.Sequential | nn.ModuleList)
    inner = [block for child in module.children() for block in repeated_blocks(child, container)]
    holds_blocks = any(not _is_plain_sequence(block) for block in inner)
    if listed and not container and not holds_blocks:
        yield module
    elif inner:
        yield from inner
    elif _is_plain_sequence(module):
        yield module


class _Recomputed:
    def __init__(self, forward: Callable[..., Any], modules: list[nn.Module]) -> None:
        self.forward, self.modules = forward, modules

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.forward(*args, **kwargs)
        return checkpoint(self._run, *args, use_reentrant=False, **kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        # A compiled graph updates its buffers once by itself, but a block with a graph break runs eagerly.
        if torch.compiler.is_compiling() or not in_backward_pass():
            return self.forward(*args, **kwargs)
        with _KeptBuffers(self.modules):
            return self.forward(*args, **kwargs)


class _KeptBuffers:
    """A second run would count its batch twice in the norm statistics, so it works on copies."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self.owners = [part for module in modules for part in module.modules() if buffer_table(part)]

    def __enter__(self) -> None:
        self.originals = [dict(buffer_table(owner)) for owner in self.owners]
        for owner in self.owners:
            buffer_table(owner).update(
                {name: value.clone() for name, value in buffer_table(owner).items() if value is not None}
            )

    def __exit__(self, *_: object) -> None:
        for owner, buffers in zip(self.owners, self.originals, strict=True):
            buffer_table(owner).update(buffers)


def _in_turn(layers: list[nn.Module], x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x)
    return x


class _Segments:
    """A flat sequence, cut before each convolution or linear layer. Those never write to their input."""

    def __init__(self, sequence: nn.Module) -> None:
        runs: list[list[nn.Module]] = [[]]
        for layer in child_table(sequence).values():
            if isinstance(layer, Convolution | nn.Linear):
                runs.append([])
            runs[-1].append(layer)
        self.lead = runs[0]
        self.segments = [_Recomputed(functools.partial(_in_turn, run), run) for run in runs[1:]]

    def __call__(self, input: Tensor) -> Tensor:
        x = _in_turn(self.lead, input)
        for segment in self.segments:
            x = segment(x)
        return x
