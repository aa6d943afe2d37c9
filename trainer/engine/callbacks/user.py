"""Users' own callbacks. One that fails ends the run only once its steps are saved."""

import collections
import copy
import inspect
import logging
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from trainer.config.train import CallbackConfig
from trainer.distributed.world import World
from trainer.engine.callbacks.hook import Hook
from trainer.engine.callbacks.interface import Callback, Run
from trainer.engine.training import Training
from trainer.evaluation.tally import Scores
from trainer.optim.packing import pack, unpack
from trainer.runs.checkpoint import Checkpoint
from trainer.runtime.errors import suggest
from trainer.runtime.user_code import TargetError, UserCode

log = logging.getLogger(__name__)

_STOP = "stop"  # Where a checkpoint keeps a stop. The callbacks' own names all hold a #.
HOOKS = [name for name in vars(Callback) if name.startswith("on_")]

Built = dict[str, tuple[Any, UserCode]]


def build_callbacks(configs: Sequence[CallbackConfig], world: World) -> Built:
    """This rank's callbacks. Their names stay the same if other callbacks are added before a resume."""
    built: Built = {}
    seen: collections.Counter[str] = collections.Counter()
    for config in configs:
        seen[config._target_] += 1
        if world.leads or config.every_rank:
            built[f"{config._target_}#{seen[config._target_]}"] = _built(config), config.code
    return built


class UserCallbacks(Hook):
    def __init__(self, callbacks: Built, training: Training) -> None:
        self.callbacks, self.training, self.run = callbacks, training, Run(training, self._stop)
        self._failed: set[str] = set()
        self._asked_to_stop = False  # by a callback on this rank, or before the run was resumed

    def _stop(self) -> None:
        self._asked_to_stop = self.training.live.stop_requested = True

    def on_start(self) -> None:
        if self.training.live.stop_requested and self._asked_to_stop:
            log.info("A callback has stopped this run. To go on, raise train.epochs or train.max_steps.")
        self._call("on_start")

    def on_step(self) -> None:
        if self._asked_to_stop:  # The run may have been saved between the wish and the next log line.
            self._stop()
        self._call("on_step")

    def on_log(self, record: dict[str, Any]) -> None:
        self._call("on_log", record)

    def on_evaluation(self, scores: dict[str, Scores]) -> None:
        for which in scores:
            self._call("on_evaluation", self.training.validation_record(which))

    def on_pause(self) -> None:
        self._call("on_pause")

    def on_end(self, summary: dict[str, Any]) -> None:
        self._call("on_end", summary)

    def add_state_to(self, checkpoint: Checkpoint) -> None:
        tensors: dict[str, Tensor] = {}
        rest: dict[str, Any] = {}
        self._each("state_dict", lambda name, state: rest.update({name: pack(state(), f"{name}/", tensors)}))
        training = self.training
        if training.config.callbacks and any(training.world.gather(self._asked_to_stop)):
            rest[_STOP] = {"total_steps": training.total_steps, "has_ended": training.live.stopped_early}
        checkpoint.tensors["callbacks"], checkpoint.state["callbacks"] = tensors, rest

    def load_state_from(self, checkpoint: Checkpoint) -> None:
        tensors, rest = checkpoint.tensors["callbacks"], checkpoint.state["callbacks"]
        self._each("load_state_dict", lambda name, load: name in rest and load(unpack(rest[name], tensors)))
        if self.training.live.callback_failure:
            raise self.training.live.callback_failure
        stop = rest.get(_STOP)
        if stop and self.training.config.callbacks and stop["total_steps"] == self.training.total_steps:
            self._asked_to_stop, self.training.live.stop_requested = True, stop["has_ended"]

    def _call(self, hook: str, *given: Any) -> None:
        self._each(hook, lambda _, method: method(self.run, *copy.deepcopy(given)))
        if any(hasattr(callback, hook) for callback, _ in self.callbacks.values()):
            self.training.step.enter_training_mode()  # A callback may have called eval() to look at images.

    def _each(self, method: str, call: Callable[[str, Any], object]) -> None:
        """Calls `call` with each callback's name and method. One that has failed is only saved and ended."""
        live = self.training.live
        for name, (callback, code) in self.callbacks.items():
            if hasattr(callback, method) and (name not in self._failed or method in ("on_end", "state_dict")):
                try:
                    with code.running(f"in {method}"):
                        call(name, getattr(callback, method))
                except TargetError as error:
                    live.callback_failure = live.callback_failure or error
                    self._failed.add(name)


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
