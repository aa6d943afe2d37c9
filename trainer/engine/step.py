"""One optimizer step. With one of our own optimizers, nothing here waits for the device."""

import functools
import math
import random
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer import amp, optim
from trainer.compat.torch_private import unseen_by_modes
from trainer.data.loading.batches import Batch
from trainer.data.loading.order import Size
from trainer.distributed.exchange import Exchange
from trainer.distributed.replica import Replica
from trainer.engine.compiling import Compiler
from trainer.engine.graphs import Inputs, StepGraphs
from trainer.engine.objective import Objective
from trainer.engine.renamed_state import under_current_names
from trainer.models.classifier import Classifier
from trainer.models.factory import logits_of
from trainer.optim import rollback
from trainer.optim.building import loss_parameters
from trainer.optim.master_weights import Stepper
from trainer.runtime import device as hardware

_NOT_TIMED = nullcontext()
# Operator statistics describe the model, its loss and its optimizer, not our bookkeeping.
_outside_statistics = unseen_by_modes


def untimed(_phase: str) -> AbstractContextManager[None]:
    return _NOT_TIMED


@dataclass
class TrainingStep:
    classifier: Classifier
    replica: Replica
    frozen_norms: list[nn.Module]
    objective: Objective
    optimizer: Stepper
    schedule: optim.Schedule
    scaler: amp.LossScaler
    ema: optim.EMA | None
    seed: int = 0
    exchange: Exchange | None = None
    graphs: StepGraphs | None = None

    def __post_init__(self) -> None:
        self._compiler: Compiler | None = None
        self._usual_shapes: Collection[tuple[int, Size | None]] = ()
        self.phase: Callable[[str], AbstractContextManager[None]] = untimed  # The profiler replaces it.
        self.is_updating = False  # If a step fails while this is set, some weights may have changed.
        self._images = 0

    def compile(self, usual_shapes: Collection[tuple[int, Size | None]]) -> None:
        """Batches of another length or image size, such as a short last one, stay eager."""
        self._compiler = Compiler(self._compute_loss, self.replica.model, self.replica.parts_to_compile())
        self._usual_shapes = usual_shapes
        if self.graphs:
            self.graphs.forget()

    @property
    def is_compiled(self) -> bool:
        return self._compiler is not None

    def enter_training_mode(self) -> None:
        self.replica.model.train()
        self.objective.loss.train()
        for norm in self.frozen_norms:
            norm.eval()

    def __call__(self, index: int, batches: Iterator[Batch], rate_of: int = 0) -> tuple[Tensor, int]:
        """Take step `index` with as many batches as it needs. Returns its loss and its count of images.

        A step that is taken late gets the learning rate of the later step `rate_of`.
        """
        self._images = 0
        with _outside_statistics():
            self.objective.weigh_step(index)
        self.schedule.apply(self.optimizer, max(index, rate_of))
        inputs, compute = self._inputs_of_one_step(batches), functools.partial(self._compute, index)
        if self.graphs:
            return self.graphs(compute, list(inputs), may_replay=self.phase is untimed), self._images
        return compute(inputs), self._images

    def _inputs_of_one_step(self, batches: Iterator[Batch]) -> Iterator[Inputs]:
        while True:
            with self.phase("data"), _outside_statistics():
                if (batch := next(batches, None)) is None:
                    return
                images, labels = self.inputs(batch)
                features = self.objective.features_for(batch, images.device)
            self._images += len(batch.labels)
            request = batch.request
            is_usual = (len(batch.labels), request.size) in self._usual_shapes
            yield Inputs(images, labels, features, request.weight, request.ends_step, is_usual)
            if request.ends_step:
                return

    def _compute(self, index: int, inputs: Iterable[Inputs]) -> Tensor:
        """The part of a step that a CUDA graph can hold. Returns the loss."""
        with _outside_statistics():
            self.objective.begin_step()
        losses = [self._backward(each) for each in inputs]
        with self.phase("optimizer"):
            with _outside_statistics():
                loss = torch.stack(losses).sum() if len(losses) > 1 else losses[0]
                if self.exchange:
                    self.exchange.require_every_rank()
            if isinstance(self.optimizer, optim.MasterWeights):
                self._seed_ranks_alike(index)
            self.is_updating = True
            loss = self.replica.update(self.optimizer, self.scaler, loss)
            self.scaler.update()
            if self.ema:
                self.ema.update(self.scaler.skipped)
            with _outside_statistics():
                self.objective.end_step(self.scaler.skipped)
            self.is_updating = False
        return loss

    def abandon(self) -> None:
        """Undoes a step that failed before its update: its gradients go, and norm statistics are put back."""
        self.optimizer.zero_grad()
        self.replica.model.zero_grad()
        skipped = torch.ones((), dtype=torch.bool, device=self.classifier.device)
        rollback.end_step(self.replica.model.parameters(), skipped)
        self.objective.end_step(skipped)

    def inputs(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.objective.inputs(batch, self.classifier.normalize(batch.pixels))

    def rehearse(self, index: int, batches: list[Batch]) -> None:
        """Goes through a step without changing anything: its loss is made NaN, so the update is skipped."""
        state, graphs, self.graphs = self.scaler.state_dict(), self.graphs, None
        spoilt = (batch._replace(request=batch.request._replace(weight=math.nan)) for batch in batches)
        try:
            self(index, spoilt)
        finally:
            self.graphs = graphs
        self.scaler.load_state_dict(state)

    def saved_state(self) -> tuple[dict[str, Any], dict[str, dict[str, Tensor]]]:
        """The state of the scaler, the optimizer and the EMA: what JSON can hold, and the whole tensors."""
        whole = self.replica.whole
        owned, rest = self.optimizer.named_state(self._trained())
        moments = {path: whole(path.rpartition("/")[0], value) for path, value in owned.items()}
        averages = self.ema.state_dict() if self.ema else {}
        ema = {key: whole(key.removeprefix("weights/"), value) for key, value in averages.items()}
        return {"scaler": self.scaler.state_dict(), "optimizer": rest}, {"optimizer": moments, "ema": ema}

    def load_state(self, state: dict[str, Any], tensors: dict[str, dict[str, Tensor]]) -> None:
        part = self.replica.part
        rest, tensors = under_current_names(self.replica.model, state["optimizer"], tensors)
        owned = {path: part(path.rpartition("/")[0], value) for path, value in tensors["optimizer"].items()}
        self.optimizer.load_named_state(self._trained(), owned, rest)
        if self.ema and (averages := tensors["ema"].items()):
            self.ema.load_state_dict(
                {key: part(key.removeprefix("weights/"), value) for key, value in averages}
            )
        self.scaler.load_state_dict(state["scaler"])

    def _trained(self) -> dict[str, Tensor]:
        """What this rank's optimizer steps, by name."""
        return self.replica.owned_parameters() | loss_parameters(self.objective.loss, self.replica.model)

    def _seed_ranks_alike(self, index: int) -> None:
        """An optimizer that draws random numbers would otherwise take the ranks' weights apart."""
        seed = self.seed << 32 | index
        random.seed(seed)
        np.random.seed([self.seed, index])
        hardware.seed(random.getrandbits(63), self.classifier.device)

    def _backward(self, inputs: Inputs) -> Tensor:
        way = self._compiler.batch(inputs.is_usual) if self._compiler else nullcontext(self._compute_loss)
        match = self.objective.match
        with self.replica.batch(inputs.ends_step), way as forward:
            with self.phase("forward"), match.watching(self.replica.model) if match else nullcontext():
                loss = forward(inputs.images, inputs.labels, inputs.features)
            with _outside_statistics():
                loss = loss if inputs.weight == 1 else loss * inputs.weight
            with self.phase("backward"):
                self.scaler.scale(loss).backward()
        return loss.detach()

    def _compute_loss(self, images: Tensor, labels: Tensor, features: Tensor | None) -> Tensor:
        return self.objective(logits_of(self.replica.forward(images)), images, labels, features)


def of_one_step(batches: Iterator[Batch]) -> list[Batch]:
    taken = [next(batches)]
    while not taken[-1].request.ends_step:
        taken.append(next(batches))
    return taken
