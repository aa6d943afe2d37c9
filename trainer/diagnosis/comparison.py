"""Measures what each level costs and gains on this model and machine."""

import contextlib
import statistics
import time
import weakref
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trainer import amp
from trainer.amp import fp32_convolution
from trainer.compat.torch_private import CAST_OP, TorchDispatchMode, storage_identity, tree_leaves
from trainer.config.optimizers import OptimizerConfig
from trainer.diagnosis.randomness import SameInEveryDtype
from trainer.diagnosis.trace import Trace
from trainer.diagnosis.trial import FP32, Bench, gradient_error
from trainer.optim.building import build_optimizer
from trainer.runtime import device as hardware

_WORTHWHILE = 0.9  # A level must save a tenth of the time or memory to count as a gain.


class _Allocations(TorchDispatchMode):
    """Counts the bytes of the live tensors that were made in this mode. It works alike on every device."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = self.casts = 0
        self._known: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.casts += func is CAST_OP and result.dtype != args[0].dtype
        given = _sizes((args, kwargs))
        for storage in _storages(result):
            identity = storage_identity(storage)
            if identity not in given and identity not in self._known:
                self._known.add(identity)
                self.live += storage.nbytes()
                weakref.finalize(storage, self._release, identity, storage.nbytes())
        self.peak = max(self.peak, self.live)
        return result

    def _release(self, identity: int, size: int) -> None:
        self._known.discard(identity)
        self.live -= size


def _storages(values: Any) -> list[torch.UntypedStorage]:
    tensors = (each for each in tree_leaves(values) if isinstance(each, Tensor))
    return [tensor.untyped_storage() for tensor in tensors if tensor.layout is torch.strided]


def _sizes(values: Any) -> dict[int, int]:
    """The bytes of each distinct storage among nested values, by the storage's identity."""
    return {storage_identity(storage): storage.nbytes() for storage in _storages(values)}


class _Contender:
    """A training step under one policy, or under torch.autocast to `autocast`."""

    def __init__(
        self, bench: Bench, policy: amp.Policy, config: OptimizerConfig, autocast: torch.dtype | None = None
    ) -> None:
        self.subject, self.policy, self.autocast = bench.subject, policy, autocast
        self.model, self.reference = self.subject.under(policy), bench.references[0]
        self.optimizer = build_optimizer(config, self.model)
        scales_loss = autocast or policy.scales_loss
        self.scale = min(65536.0, bench.safe_scale(autocast or policy.low)) if scales_loss else 1.0
        self.seconds: list[float] = []

    def forward(self) -> Tensor:
        device = self.subject.device.type
        with torch.autocast(device, self.autocast) if self.autocast else contextlib.nullcontext():
            return self.subject.forward(self.model, self.policy, self.subject.samples[0])

    def update(self) -> None:
        self.optimizer.step(loss_scale=torch.tensor(self.scale))
        self.optimizer.zero_grad()

    def inspect(self) -> dict[str, Any]:
        """Take a first step, and return its peak memory, its number of casts and its gradient's error."""
        with _Allocations() as allocations:
            alike = SameInEveryDtype(self.subject.samples[0].seed, self.subject.device)
            with alike, amp.collect_operator_stats() as stats:
                loss = self.forward()
            casts = allocations.casts if self.autocast else sum(stats.counts.get("cast", {}).values())
            (loss * self.scale).backward()
        gradients = {
            n: p.grad.to_dense().float() / self.scale
            for n, p in self.model.named_parameters()
            if p.grad is not None
        }
        self.update()
        held = _sizes((self.model.state_dict(), self.optimizer.state_dict()))
        return {
            "peak_tensor_bytes": allocations.peak + sum(held.values()),
            "casts": casts,
            "gradient_error": gradient_error(Trace(gradients=gradients), self.reference),
        }

    def time_a_step(self) -> None:
        hardware.synchronize(self.subject.device)
        started = time.perf_counter()
        (self.forward() * self.scale).backward()
        self.update()
        hardware.synchronize(self.subject.device)
        self.seconds.append(time.perf_counter() - started)


def compare(
    bench: Bench, policy: amp.Policy, optimizer: OptimizerConfig, steps: int, autocast: bool
) -> list[dict[str, Any]]:
    """A row of measurements for each setting. The settings take turns, to share the machine's noise."""
    contenders = {"fp32": _Contender(bench, FP32, optimizer)}
    if autocast:
        contenders["torch.autocast"] = _Contender(bench, FP32, optimizer, policy.low)
    contenders["O1"] = _Contender(bench, replace(policy, level="O1", use_promote=True), optimizer)
    for name, promote in (("O2", True), ("O2, use_promote=false", False)):
        contenders[name] = _Contender(bench, replace(policy, level="O2", use_promote=promote), optimizer)
    rows = [{"setting": name, **contender.inspect()} for name, contender in contenders.items()]
    if bench.subject.device.type == "cpu":
        # Training in fp32 uses this faster convolution, so O2 must not get the credit for it.
        fp32_convolution.install(contenders["fp32"].model)
    for _ in range(1 + steps):  # The first round warms up.
        for contender in contenders.values():
            contender.time_a_step()
    loading = bench.subject.load_seconds
    for row, contender in zip(rows, contenders.values(), strict=True):
        row["rounds_seconds"] = rounds = contender.seconds[1:]
        seconds = statistics.median(rounds)
        row["spread"] = (max(rounds) - min(rounds)) / seconds if rounds[1:] else None
        row["step_seconds"], row["images_per_s"] = seconds, len(bench.subject.samples[0].images) / seconds
        row["data_wait"] = None if loading is None else loading / (loading + seconds)
    return rows


def verdict(rows: list[dict[str, Any]]) -> str:
    """A sentence on whether O2 is worth using. It decides only if every round of timings agrees."""
    fp32, o1, o2 = (next(row for row in rows if row["setting"] == name) for name in ("fp32", "O1", "O2"))
    memory = [o2["peak_tensor_bytes"] / row["peak_tensor_bytes"] for row in (fp32, o1)]
    rounds = list(zip(fp32["rounds_seconds"], o1["rounds_seconds"], o2["rounds_seconds"], strict=True))
    verdicts = {_verdict([own / first, own / second], memory) for first, second, own in rounds}
    ratios = sorted(own / first for first, _, own in rounds)
    spread = f" ({ratios[0]:.2f}x to {ratios[-1]:.2f}x in {len(ratios)} rounds)" if len(ratios) > 1 else ""
    figures = (
        f"it takes {statistics.median(ratios):.2f}x the time{spread} and {memory[0]:.2f}x the memory of fp32"
    )
    if len(verdicts) > 1:
        return f"The timings are too noisy to say whether O2 is worth it: {figures}. Try a quiet machine."
    return f"{verdicts.pop()}: {figures}."


def _verdict(time: list[float], memory: list[float]) -> str:
    """`time` and `memory` each hold O2's ratio to fp32, and then its ratio to O1."""
    if time[0] > _WORTHWHILE and memory[0] > _WORTHWHILE:
        return "O2 is not worth it for this model on this machine"
    if time[0] > _WORTHWHILE:
        return "O2 is not worth it here unless memory is short"
    if time[1] > _WORTHWHILE and memory[1] > _WORTHWHILE:
        return "O2 is not worth it over O1, which gains as much"
    return "O2 is worth it"
