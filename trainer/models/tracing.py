"""Records a model's calls to torch, each with its layer and line, so that a mistake can be pointed at."""

import inspect
import linecache
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainer.compat.torch_private import tree_leaves

# A line of torch's or of ours tells the user less than the line that called it.
_NOT_THE_MODELS = tuple(f"{Path(file).parent}{os.sep}" for file in (torch.__file__, __file__))
# These calls reshape, pool or limit values, which stay in their range.
_KEEPS_RANGE = re.compile(
    r"view|reshape|flatten|(un)?squeeze|permute|transpose|contiguous|clone|float|to|getitem"
    r"|mean|a?max|.*pool.*|clamp|clip"
)
# Rounding in fp32 changes a result by less than this share of its largest value.
_ROUNDING = 1e-4

Named = dict[int, tuple[Tensor, str]]  # tensors by `id`, each with where the model holds it


@dataclass
class Call:
    """One call to torch that gave a tensor of floats. Tensors are known by their `id`."""

    name: str
    place: str
    inputs: list[int]
    parameters: set[int]  # those of the inputs that are an `nn.Parameter`
    result: int
    output: Tensor  # a copy of the result

    def __str__(self) -> str:
        return f"{self.name} in {self.place}"


class Trace(TorchFunctionMode):
    """While it is entered, it adds each call that the `model` makes to `calls`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.failure: str | None = None  # the call that raised an error
        self._layers = {
            id(module): f"{type(module).__name__} layer {name}" if name else type(module).__name__
            for name, module in model.named_modules()
        }

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        try:
            result = func(*args, **(kwargs or {}))
        except Exception:
            self.failure = f"{name} in {self._place()}"
            raise
        output = result[0] if isinstance(result, tuple) and result else result
        has_values = isinstance(output, Tensor) and output.is_floating_point() and "empty" not in name
        if has_values and name != "get" and (place := self._place()):
            inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
            parameters = {id(each) for each in inputs if isinstance(each, nn.Parameter)}
            copy = output.detach().to_dense().clone()
            self.calls.append(Call(name, place, list(map(id, inputs)), parameters, id(output), copy))
        return result

    def _place(self) -> str | None:
        """The innermost layer that is running, and the line of the model's code. None outside the model."""
        frame, layer, line, found = inspect.currentframe(), None, "", None
        while frame:
            file = frame.f_code.co_filename
            if not line and not file.startswith(_NOT_THE_MODELS):
                code = linecache.getline(file, frame.f_lineno).strip()
                line = f" ({Path(file).name}, line {frame.f_lineno}{': ' if code else ''}{code})"
            if running := self._layers.get(id(frame.f_locals.get("self"))):
                layer = layer or running
                found = layer + line
                if line:
                    break
            frame = frame.f_back
        return found


def differ(found: Tensor, expected: Tensor, share: float = _ROUNDING) -> bool:
    """Whether the shapes differ, or a value by more than this share of the largest. A NaN equals a NaN."""
    if found.shape != expected.shape or not expected.numel():
        return found.shape != expected.shape
    found, expected = found.double(), expected.double()
    largest = float(expected.nan_to_num(0, 0, 0).abs().max())
    return not torch.allclose(found, expected, rtol=0, atol=share * largest, equal_nan=True)


def first_difference(first: list[Call], second: list[Call]) -> Call | None:
    """The call from which the `second` pass no longer repeats the `first`."""
    for one, other in zip(first, second, strict=False):
        if str(one) != str(other):  # One pass has skipped a step, which the longer one shows.
            return one if len(first) > len(second) else other
        if differ(one.output, other.output):
            return other
    return None


def first_mixing(pair: list[Call], alone: list[Call]) -> Call | None:
    """The call at which the second image of a `pair` first gets other values than it does `alone`."""
    for both, one in zip(pair, alone, strict=False):
        for dim, size in enumerate(both.output.shape):
            second = both.output.narrow(dim, 1, 1) if size == 2 else None
            if second is not None and second.shape == one.output.shape and differ(second, one.output):
                return both
    return None


def lost_batch(pair: list[Call], alone: list[Call]) -> Call | None:
    """The first call whose output has fewer dimensions for an image `alone` than for a `pair`."""
    matched = zip(pair, alone, strict=False)
    return next((one for both, one in matched if one.output.dim() < both.output.dim()), None)


def last_step(calls: list[Call], result: int) -> Call | None:
    """The call that gave the tensor `result` its values, apart from those that keep their range."""
    for call in reversed(calls):
        if call.result == result:
            if not _KEEPS_RANGE.fullmatch(call.name):
                return call
            result = call.inputs[0]
    return None


def plain_tensors(model: nn.Module) -> Named:
    """The tensors that the model holds and its `state_dict` lacks."""
    seen = {id(each) for each in (*model.modules(), *model.state_dict(keep_vars=True).values())}

    def search(name: str, value: Any) -> Iterator[tuple[Tensor, str]]:
        if id(value) in seen:
            return
        seen.add(id(value))
        if isinstance(value, Tensor):
            yield value, name
        elif isinstance(value, nn.Module):
            yield from ((each, name) for each in (*value.parameters(), *value.buffers()))
        elif isinstance(value, dict | list | tuple):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from search(f"{name}[{key!r}]", item)

    return {
        id(tensor): (tensor, where)
        for layer, module in model.named_modules()
        for name, value in [*module.named_buffers(recurse=False), *vars(module).items()]
        for tensor, where in search(f"{layer}.{name}".lstrip("."), value)
    }


def leaves_of(output: Tensor) -> list[Tensor]:
    """The tensors that a backward pass from `output` would give gradients to."""
    leaves, seen, waiting = [], set(), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if node.name().endswith("AccumulateGrad"):
                leaves.append(node.variable)  # type: ignore[attr-defined]
    return leaves
