"""Times the trainer's own step at O2 beside a plain loop of timm's model, on one batch in memory."""

import contextlib
import gc
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import timm
import torch
import torch.nn.functional as F

from trainer.commands import api
from trainer.commands.check_device import parts
from trainer.commands.check_device.jobs import NotApplicableError, require
from trainer.commands.check_device.report import AUTOCAST, Row
from trainer.engine.counting import CountedSteps
from trainer.engine.training import Training
from trainer.runtime import cuda_graphs
from trainer.runtime import device as hardware
from trainer.runtime.errors import is_out_of_memory
from trainer.runtime.timing import sample_seconds

_FP32 = "torch in fp32"
_LOSS_SCALE = 128  # so low that no step overflows, since a skipped step does less work
_ROUNDS = 3
_STEPS_TO_CAPTURE = 6
_LR = 1e-5
# A GPU's largest batch, and the GiB for each image. Our step and the peer's each keep their own memory.
_BATCHES = {"resnet50": (256, 0.14), "vit_base_patch16_224": (128, 0.25)}
_FIXED_GIB = 4  # for the weights and the optimizers


def rows(
    device: torch.device,
    model: str,
    dtype: str,
    compiled: bool,
    batch_size: int | None,
    image_size: int = 224,
) -> Iterator[Row]:
    """Yields a row for each peer, and on a GPU one more for our step as a CUDA graph."""
    hardware.tune(hardware.resolve(str(device)), autotune=True, tf32=None)
    batch_size = batch_size or _batch_that_fits(device, model)
    work: Row = {"model": model, "dtype": dtype, "batch_size": batch_size, "image_size": image_size}
    mode = "compiled" if compiled else "eager"
    try:
        ours = _Ours(device, f"train.compile={compiled}", **work)
        for peer in _peers(device, compiled):
            theirs = _plain_step(device, compiled, peer == AUTOCAST, **work)
            yield work | {"mode": mode, "peer": peer} | _timed(ours, theirs, device)
        if cuda_graphs.are_supported(device):
            del ours
            gc.collect()
            torch.cuda.empty_cache()
            ours = _Ours(device, f"train.compile={compiled}", "train.cuda_graphs=true", **work)
            for _ in range(_STEPS_TO_CAPTURE):
                ours()
            require(ours.training.live.replayed_steps, "The step was not replayed as a graph.")
            yield work | {"mode": f"{mode} + graphs", "peer": peer} | _timed(ours, theirs, device)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise NotApplicableError(f"A batch of {batch_size} does not fit. Lower batch_size.") from None


def _batch_that_fits(device: torch.device, model: str) -> int:
    if device.type != "cuda":
        return min(16, max(2, torch.get_num_threads()))
    # Free memory could change between two timings, whose batches would then differ.
    gib = torch.cuda.get_device_properties(device).total_memory / 2**30
    batch_size, gib_per_image = _BATCHES[model]
    while batch_size > 2 and _FIXED_GIB + batch_size * gib_per_image > gib:
        batch_size //= 2
    return batch_size


def _peers(device: torch.device, compiled: bool) -> list[str]:
    """On a CPU, fp32 can beat autocast. Without AVX-512, autocast takes about a minute for a step."""
    if device.type != "cpu":
        return [AUTOCAST]
    peers = [AUTOCAST, _FP32] if hardware.processor.vectors == "avx512" else [_FP32]
    return peers[:1] if compiled else peers


class _Ours:
    """A step as `train` takes it, from uint8 pixels on the device."""

    def __init__(
        self, device: torch.device, *overrides: str, model: str, dtype: str, batch_size: int, image_size: int
    ) -> None:
        keys = ["model=timm", f"model.name={model}", "model.trial=false", f"optimizer.lr={_LR}"]
        keys += ["data=custom", f"data._target_={parts.__name__}.Noise", f"data.args.count={batch_size}"]
        keys += [f"data.image_size={image_size}", "data.workers=0", f"train.batch_size={batch_size}"]
        keys += [f"amp.dtype={dtype}", f"amp.loss_scale.init={_LOSS_SCALE}", "train.max_steps=10000"]
        self.training = Training(api.training_config(*keys, *overrides), device)
        self._step = CountedSteps(self.training, hooks=[])
        with contextlib.closing(self.training.remaining_batches()) as batches:
            self._batch = next(batches)
        self.training.step.enter_training_mode()
        self()  # The first step counts its calls, and is never compiled.

    def __call__(self) -> None:
        self._step(self.training.progress.steps, iter([self._batch]))
        self.training.progress.steps += 1


def _plain_step(
    device: torch.device,
    compiled: bool,
    autocast: bool,
    *,
    model: str,
    dtype: str,
    batch_size: int,
    image_size: int,
) -> Callable[[], None]:
    """A step with channels_last and fused AdamW, on images that are already normalised."""
    layout: dict[str, Any] = {"device": device, "memory_format": torch.channels_last}
    sized: dict[str, Any] = {"img_size": image_size} if "vit" in model else {}
    net: Any = timm.create_model(model, num_classes=parts.CLASSES, **sized).to(**layout)
    images = torch.randn(batch_size, 3, image_size, image_size).to(**layout)
    labels = torch.randint(parts.CLASSES, (batch_size,), device=device)
    optimizer = torch.optim.AdamW(net.parameters(), lr=_LR, fused=True)
    scaler = torch.amp.GradScaler(device.type, init_scale=_LOSS_SCALE, enabled=dtype == "float16")
    forward = torch.compile(net, dynamic=False) if compiled else net

    def step() -> None:
        with torch.autocast(device.type, getattr(torch, dtype), enabled=autocast):
            loss = F.cross_entropy(forward(images), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step


def _timed(ours: _Ours, theirs: Callable[[], None], device: torch.device) -> dict[str, float]:
    # A GPU gets several steps between two waits, so that the host can run ahead as it does in a run.
    repeats = 1 if device.type == "cpu" else 5
    samples = sample_seconds({"ours": ours, "theirs": theirs}, _ROUNDS, device, warmup=1, repeats=repeats)
    require(not ours.training.step.scaler.skipped_steps, "Some of the timed steps overflowed.")
    ms, peer_ms = (1e3 * statistics.median(seconds) for seconds in samples.values())
    return {"ms": round(ms, 1), "peer_ms": round(peer_ms, 1), "speed_up": round(peer_ms / ms, 2)}
