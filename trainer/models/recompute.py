"""Activation checkpointing: blocks keep only their inputs, and run again during the backward pass."""

import contextlib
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
            # The precision policy's wrapper must stay outermost, to save the buffers before they change.
            if hasattr(block.forward, "__wrapped__"):
                block.forward.__wrapped__ = _Segments(block)
            else:
                block.forward = _Segments(block)
        else:
            block.forward = _Recomputed(block.forward, [block])
    if not blocks:
        log.info(f"{_KEY} has no effect: the model has no sequence of blocks. Name modules in it instead.")


def _is_plain_sequence(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward


def repeated_blocks(module: nn.Module, listed: bool = False) -> Iterator[nn.Module]:
    """A model's blocks, such as a ResNet's residual blocks, and its flat sequences of layers.

    A block is an innermost member of a container that has layers inside. `listed` marks such a member.
    """
    if not any(list(child.parameters()) for child in module.children()):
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
        with _copied_buffers(self.modules):
            return self.forward(*args, **kwargs)


@contextlib.contextmanager
def _copied_buffers(modules: list[nn.Module]) -> Iterator[None]:
    """The second run of a block works on copies, or the norm statistics would count the batch twice."""
    tables = [buffer_table(part) for module in modules for part in module.modules()]
    originals = [dict(table) for table in tables]
    for table in tables:
        table.update({name: value.clone() for name, value in table.items() if value is not None})
    try:
        yield
    finally:
        for table, buffers in zip(tables, originals, strict=True):
            table.update(buffers)


def _in_turn(layers: list[nn.Module], x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x)
    return x


class _Segments:
    """A flat sequence, cut before each convolution or linear layer, since those never modify their input."""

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
