"""`train.cuda_graphs`: replays whole steps, from the forward pass to the loss scale and the EMA.

A graph repeats the same kernels on the same addresses, and runs no Python. So a step is captured only once it
has shown that it decides nothing on the host, and graphs are dropped when the host's side of the run changes.
"""

import collections
import logging
import pickle
import random
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer import amp, optim
from trainer.compat.torch_private import buffer_table, parameter_table
from trainer.distributed.replica import Replica
from trainer.engine.objective import Objective
from trainer.optim.master_weights import Stepper
from trainer.runtime import cuda_graphs
from trainer.runtime.errors import UserError, first_line, is_out_of_memory

log = logging.getLogger(__name__)

_WARM_UP_STEPS = 3  # of each shape, in which kernels are chosen, built and checked
_MOST_GRAPHS = 16
_MOST_CHANGES_IN_A_ROW = 10  # of the host's state, before a run is taken to change it for ever


class Inputs(NamedTuple):
    """A batch as the model and the loss take it."""

    images: Tensor
    labels: Tensor
    features: Tensor | None  # the teacher's
    weight: float  # its share of the step's images
    ends_step: bool
    is_usual: bool  # whether it has a shape that is worth compiling

    @property
    def tensors(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if isinstance(value, Tensor)}

    @property
    def shape(self) -> Hashable:
        """All but the values in its tensors. Mixed labels have another shape than plain ones."""
        forms = ((each.shape, each.stride(), each.dtype) for each in self.tensors.values())
        return *forms, self.weight, self.ends_step, self.is_usual


Compute = Callable[[Iterable[Inputs]], Tensor]


class _Graph(NamedTuple):
    replay: Callable[[], None]
    inputs: list[Inputs]
    settings: Tensor  # the optimizer's learning rates
    results: tuple[Tensor, Tensor, Tensor]  # the loss, whether the step was skipped, and the gradients' norm
    kept: object  # what else the graph reads, which must not be freed


def obstacle(device: torch.device, ranks: int, optimizer: Stepper) -> str | None:
    """Why a run's steps cannot be replayed, as far as is known before the first."""
    if not cuda_graphs.are_supported(device):
        return "it is for an NVIDIA GPU"
    if ranks > 1:
        return "it serves a run of one process"
    if not isinstance(optimizer, optim.MultiPrecisionOptimizer):
        return "only optimizer=adamw, momentum and rmsprop skip a step without asking the host"
    return None


class StepGraphs:
    """Takes a step eagerly or by a graph, with the same result. `on_replay` is called after each replay."""

    def __init__(
        self,
        replica: Replica,
        objective: Objective,
        optimizer: optim.MultiPrecisionOptimizer,
        scaler: amp.LossScaler,
        on_replay: Callable[[], None],
    ) -> None:
        self.replica, self.optimizer, self.scaler, self.on_replay = replica, optimizer, scaler, on_replay
        teachers = [objective.teacher.classifier.model] if objective.teacher else []
        self._networks = [replica.model, objective.loss, *teachers]
        self._recorder: cuda_graphs.Recorder | None = None
        self._has_given_up = False
        self._changes = 0
        self.hold_memory = False
        self.forget()

    def forget(self) -> None:
        self._graphs: dict[Hashable, _Graph] = {}
        self._warm_ups: collections.Counter[Hashable] = collections.Counter()
        self._modules = [module for network in self._networks for module in network.modules()]
        self._state: list[Any] = []
        # torch refuses a pool of memory once its last graph is gone, so the next graph needs a new recorder.
        self._recorder = None if self.hold_memory else self._recorder
        self.hold_memory = False

    def __call__(self, compute: Compute, inputs: list[Inputs], may_replay: bool) -> Tensor:
        """The step's loss. `compute` takes the step eagerly."""
        self._follow_changes()
        if self._has_given_up or not may_replay:
            return compute(inputs)
        shape = tuple(each.shape for each in inputs)
        is_ready = self._warm_ups[shape] >= _WARM_UP_STEPS and len(self._graphs) < _MOST_GRAPHS
        if shape not in self._graphs and is_ready:
            self._graphs[shape] = self._capture(compute, inputs)
        if graph := self._graphs.get(shape):
            return self._replay(graph, inputs)
        return self._warm_up(compute, inputs, shape)

    def _follow_changes(self) -> None:
        """A callback may have frozen a layer or changed a rate of dropout, or a model may count its calls."""
        if self._has_given_up:
            return
        if self._host_state() == self._state:
            self._changes = 0
            return
        self.forget()
        self._state, self._changes = self._host_state(), self._changes + 1
        if self._changes > _MOST_CHANGES_IN_A_ROW:
            self._give_up("The model, the loss or a callback changes a setting or a tensor in every step")

    def _host_state(self) -> list[Any]:
        state = self.optimizer.host_state()
        for module in self._modules:
            tables = (vars(module), parameter_table(module), buffer_table(module))
            state += [_gist(value) for table in tables for value in table.values()]
            state += map(id, module.children())
        return state

    def _warm_up(self, compute: Compute, inputs: list[Inputs], shape: Hashable) -> Tensor:
        device = inputs[0].images.device
        self._recorder = self._recorder or cuda_graphs.Recorder(device)
        generators = _host_generators()
        loss, wait = self._recorder.warm_up(lambda: compute(inputs))
        self._warm_ups[shape] += 1
        if self._warm_ups[shape] == _WARM_UP_STEPS:  # The earlier ones may wait, to check a new kernel.
            if wait:
                self._give_up(f"The host waits for the GPU at {wait}")
            elif _host_generators() != generators:
                self._give_up("The model or the loss draws random numbers on the host")
        return loss

    def _capture(self, compute: Compute, inputs: list[Inputs]) -> _Graph:
        assert self._recorder
        self.hold_memory = True
        fixed = [
            each._replace(**{name: value.clone() for name, value in each.tensors.items()}) for each in inputs
        ]
        settings = self.optimizer.settings_on(inputs[0].images.device)
        try:
            with self.optimizer.capturing(settings) as kept:
                replay, loss = self._recorder.capture(lambda: compute(fixed))
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            reason = first_line(error.__context__ or error)
            raise UserError(
                f"train.cuda_graphs: the step cannot be captured ({reason}). Set it to false."
            ) from error
        return _Graph(replay, fixed, settings, (loss, self.scaler.skipped, self.replica.grad_norm), kept)

    def _replay(self, graph: _Graph, inputs: list[Inputs]) -> Tensor:
        for fixed, given in zip(graph.inputs, inputs, strict=True):
            for name, value in given.tensors.items():
                fixed.tensors[name].copy_(value)
        graph.settings.copy_(self.optimizer.settings_on(graph.settings.device))
        graph.replay()
        # The log reads these some steps later, when another replay has overwritten the graph's own.
        loss, skipped, norm = (each.clone() for each in graph.results)
        self.scaler.skipped = self.optimizer.skipped = skipped
        self.replica.grad_norm = self.optimizer.grad_norm = norm
        self.on_replay()
        return loss

    def _give_up(self, reason: str) -> None:
        log.warning(f"train.cuda_graphs has no further effect. {reason}, which a graph cannot repeat.")
        self._has_given_up = True
        self.forget()


def _gist(value: object) -> object:
    """Enough of a module's attribute to see that it has changed. Hooks are kept in dicts."""
    if isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        return value.data_ptr(), value.requires_grad
    return len(value) if isinstance(value, list | dict) else None


def _host_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))
