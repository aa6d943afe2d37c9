"""The random generators that a transform may draw from: the global ones, and any that it holds itself."""

import contextlib
import gc
import random
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

OwnGenerator = random.Random | np.random.Generator | np.random.RandomState | torch.Generator

# Python's and numpy's global generators are the objects to which their functions are bound.
_BOUND: tuple[Any, ...] = (random.random, np.random.random)
_GLOBAL = (*(function.__self__ for function in _BOUND), torch.default_generator)
_MOST_SEARCHED = 100_000  # objects. A transform may hold a large table, and the nearest come first.


def seed_global(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


@contextlib.contextmanager
def global_ones_restored() -> Iterator[None]:
    """The caller's random numbers go on after the block as if it had not run."""
    of_python, of_numpy, of_torch = random.getstate(), np.random.get_state(False), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        torch.set_rng_state(of_torch)


def held_by(transform: object) -> list[OwnGenerator]:
    """The generators in a transform's attributes and closures, and in the variables of its own module."""
    module = getattr(transform, "__module__", None)
    queue, seen, found = [transform], {id(transform), *map(id, _GLOBAL)}, []
    for item in queue:
        if isinstance(item, OwnGenerator):
            found.append(item)
        elif len(queue) < _MOST_SEARCHED:
            fresh = {id(each): each for each in _parts_of(item, module) if id(each) not in seen}
            seen.update(fresh)
            queue += fresh.values()
    return found


def _parts_of(item: object, module: str | None) -> list[Any]:
    """What `item` refers to. Only the code of `module` is followed, or the search would cover the process."""
    if isinstance(item, types.FunctionType):
        names = item.__code__.co_names if item.__module__ == module else ()
        return [item.__closure__, item.__defaults__, item.__kwdefaults__, *map(item.__globals__.get, names)]
    if isinstance(item, type):
        return list(vars(item).values()) if item.__module__ == module else []
    return [] if isinstance(item, types.ModuleType | types.FrameType) else gc.get_referents(item)


def seed_own(generator: OwnGenerator, seed: int) -> None:
    """In place, since several parts of a transform may share the generator."""
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        bits.state = type(bits)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)
