"""Users' own callbacks. One that fails ends the run only once its steps are saved."""

import collections
import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from trainer.config.train import CallbackConfig
from trainer.distributed.world import World
from trainer.engine.callbacks.run import HOOKS, Callback, Run
from trainer.optim.packing import pack, unpack
from trainer.runtime.errors import suggest
from trainer.runtime.user_code import TargetError, UserCode


class UserCallbacks:
    """They run on the leading rank alone, unless their config says otherwise."""

    def __init__(self, configs: Sequence[CallbackConfig], world: World) -> None:
        self.failure: TargetError | None = None
        self._failed: set[str] = set()
        # A name outlasts the adding of other callbacks before a resume.
        self._by_name: dict[str, tuple[Any, UserCode]] = {}
        seen: collections.Counter[str] = collections.Counter()
        for config in configs:
            seen[config._target_] += 1
            if world.leads or config.every_rank:
                self._by_name[f"{config._target_}#{seen[config._target_]}"] = _built(config), config.code

    def _each(self, method: str, call: Callable[[str, Any], object]) -> None:
        for name, (callback, code) in self._by_name.items():
            if hasattr(callback, method) and (name not in self._failed or method in ("on_end", "state_dict")):
                try:
                    with code.running(f"in {method}"):
                        call(name, getattr(callback, method))
                except TargetError as error:
                    self.failure = self.failure or error
                    self._failed.add(name)

    def call(self, hook: str, run: Run, *given: Any) -> None:
        self._each(hook, lambda _, method: method(run, *copy.deepcopy(given)))
        if any(hasattr(callback, hook) for callback, _ in self._by_name.values()):
            run.training.step.enter_training_mode()  # It may have called eval() to look at some images.

    def named_state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        tensors: dict[str, Tensor] = {}
        rest: dict[str, Any] = {}
        self._each("state_dict", lambda name, state: rest.update({name: pack(state(), f"{name}/", tensors)}))
        return tensors, rest

    def load_named_state(self, tensors: Mapping[str, Tensor], rest: Mapping[str, Any]) -> None:
        self._each("load_state_dict", lambda name, load: name in rest and load(unpack(rest[name], tensors)))
        if self.failure:
            raise self.failure


def _built(config: CallbackConfig) -> Any:
    code = config.code
    callback = code(**config.arguments())
    own = [
        name for name in dir(callback) if name.startswith("on_") and inspect.ismethod(getattr(callback, name))
    ]
    if unknown := [name for name in own if name not in HOOKS]:
        way_out = suggest(unknown[0], HOOKS, cutoff=0.75) or f" The hooks are {', '.join(HOOKS)}."
        raise code.error(f"has {unknown[0]}, which would never be called.{way_out}")
    hooks = [hook for hook in HOOKS if hasattr(callback, hook)]
    if not hooks:
        raise code.wrong_result(callback, f"an object with any of {', '.join(HOOKS)}")
    for hook in hooks:
        given = list(inspect.signature(getattr(Callback, hook)).parameters)[1:]
        try:
            inspect.signature(getattr(callback, hook)).bind(*given)
        except TypeError:
            raise code.error(f"must take ({', '.join(given)}) in {hook}.") from None
    if hasattr(callback, "state_dict") != hasattr(callback, "load_state_dict"):
        raise code.error("needs both state_dict and load_state_dict, or neither.")
    return callback
