"""Short runs of `train` on the digits that come with the package, each with a known answer."""

import itertools
import json
import math
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import safetensors.torch
import torch
from torch import Tensor

from trainer.commands import api
from trainer.commands.check_device import parts
from trainer.commands.check_device.jobs import require
from trainer.commands.check_device.machine import low_dtypes
from trainer.runtime.literals import for_override

_STEPS = 20  # An epoch has 22 whole batches.
_BATCH = 64
_LEAST_TOP1 = 0.8  # A sound run scores about 0.9.
# How far apart two runs may end by rounding alone, as a share of a tensor's norm or of a loss.
_ROUNDING = 0.05
_OVERFLOWING = ("amp.dtype=float16", "model.args.overflows=true", "amp.loss_scale.init=1024")
_IN_FLOAT16 = ("amp.dtype=float16", "amp.on_overflow=stop", "train.ema_decay=0.9")
# The scale grows so fast that steps overflow all through the run.
_SKIPPING = (
    *_IN_FLOAT16,
    *("amp.loss_scale.init=1024", "amp.loss_scale.growth_interval=4", "amp.loss_scale.growth_factor=65536"),
    f"amp.loss_scale.backoff_factor={2**-16}",
)


@dataclass(frozen=True)
class _Run:
    folder: Path
    summary: dict[str, Any]

    def column(self, key: str) -> list[Any]:
        """The values of this key in the training lines of metrics.jsonl."""
        lines = map(json.loads, (self.folder / "metrics.jsonl").read_text(encoding="utf-8").splitlines())
        return [line[key] for line in lines if line["split"] == "train"]

    def losses(self) -> dict[tuple[int, int], Any]:
        """The mean loss between each two log lines, by their steps. It is None where it is not finite."""
        return dict(zip(itertools.pairwise([0, *self.column("step")]), self.column("loss"), strict=True))

    def tensors(self, *sections: str) -> dict[str, Tensor]:
        saved = safetensors.torch.load((self.folder / "checkpoints" / "last.safetensors").read_bytes())
        return {name: value.double() for name, value in saved.items() if name.startswith(sections)}

    def require_learnt(self, what: str = "The run") -> float:
        top1 = self.summary["val"]["top1"]
        require(top1 >= _LEAST_TOP1, f"{what} scores a top-1 of only {top1:.2f}.")
        return top1


def _train(device: torch.device, *overrides: str) -> _Run:
    torch.backends.cudnn.deterministic = True
    folder = Path(tempfile.mkdtemp(dir=Path.cwd()))
    settings = [f"device={device}", f"output_dir={for_override(str(folder))}", "train.autotune=false"]
    settings += ["model=custom", f"model._target_={parts.__name__}.Net", "optimizer.lr=0.005"]
    settings += [f"train.max_steps={_STEPS}", f"train.batch_size={_BATCH}", "train.log_every=1"]
    return _Run(folder, api.train(*settings, "train.compile=false", "eval.thumbnails=false", *overrides))


def _distance(run: _Run, other: _Run, *sections: str) -> float:
    """The norm of the difference between two runs' tensors, as a share of their own norm."""
    ours, theirs = (each.tensors(*sections) for each in (run, other))
    require(ours and ours.keys() == theirs.keys(), "The runs' checkpoints hold different tensors.")
    shares = [(ours[name] - value).norm() / value.norm().clamp(min=0.1) for name, value in theirs.items()]
    return float(torch.stack(shares).max().nan_to_num(math.inf))


def _require_same_losses(run: _Run, other: _Run, what: str) -> None:
    ours, theirs = run.losses(), other.losses()
    for steps in sorted(ours.keys() & theirs.keys()):
        pair = ours[steps], theirs[steps]
        same = pair[0] == pair[1] or (None not in pair and math.isclose(*pair, rel_tol=_ROUNDING))
        require(same, f"{what} has a loss of {pair[0]} at step {steps[1]}, not {pair[1]}.")


def levels(device: torch.device) -> str:
    # In 16 bits, a GPU's dropout may draw other masks than in fp32.
    exact = _train(device, "amp.level=O0", "model.args.dropout=0")
    scores = [f"O0 {exact.require_learnt('O0'):.2f}"]
    for dtype in low_dtypes(device):
        for level in ("OD", "O1", "O2"):
            keys = (f"amp.level={level}", f"amp.dtype={dtype}", "amp.loss_scale.init=1024")
            run, name = _train(device, *keys, "model.args.dropout=0"), f"{level} {dtype}"
            calls = json.loads((run.folder / "op_stats.json").read_bytes())["conv2d"]
            require(calls[dtype] == sum(calls.values()), f"{name} has convolutions in other dtypes: {calls}.")
            _require_same_losses(run, exact, name)
            scores.append(f"{name} {run.require_learnt(name):.2f}")
    return f"Each step's loss follows fp32's. Top-1: {', '.join(scores)}."


def skipped_step(device: torch.device) -> str:
    keys = (*_IN_FLOAT16, f"amp.loss_scale.init={2**40}")
    one, three = (_train(device, *keys, f"train.max_steps={steps}") for steps in (1, 3))
    require(three.column("skipped_steps") == [1, 2, 3], "Steps that overflow were not skipped.")
    require(three.column("loss_scale")[-1] == 2**37, "The loss scale did not halve at each skipped step.")
    require(not _distance(three, one, "model/", "ema/", "optimizer/"), "A skipped step changed the state.")
    run = _train(device, *_SKIPPING)
    skipped = run.summary["skipped_steps"]
    require(skipped, "No step overflowed, though the loss scale grew far beyond float16's range.")
    return f"Skipped steps change nothing. A run that skips {skipped} scores {run.require_learnt():.2f}."


def _require_healed(run: _Run) -> dict[str, Any]:
    heals = run.summary["heals"]
    require(len(heals) == 1, f"The planted overflow was healed {len(heals)} times, not once.")
    require(heals[0]["op"] == "conv2d", f"The heal blames {heals[0]['op']}, not conv2d.")
    require(not run.summary["skipped_steps"], "Some of the lost steps were not taken again.")
    run.require_learnt()
    return heals[0]


def heal(device: torch.device) -> str:
    found = _require_healed(_train(device, *_OVERFLOWING, "train.log_every=5"))
    return f"The overflow was found in conv2d, and {found['retaken_steps']} lost steps were taken again."


def resume(device: torch.device) -> str:
    keys, state = (*_SKIPPING, "train.checkpoint_every=12"), ("model/", "ema/", "optimizer/")
    whole = _train(device, *keys)
    midway = whole.folder / "checkpoints" / "previous.safetensors"
    resumed = _train(device, *keys, f"resume={for_override(str(midway))}")
    if not (distance := _distance(resumed, whole, *state)):
        return "A run that is resumed at step 12 ends with the same bits."
    noise = 0.0 if device.type == "cpu" else _distance(_train(device, *keys), whole, *state)
    found = f"A resumed run ends {distance:.1e} from an unbroken one, and a repeated run {noise:.1e}."
    require(distance <= 10 * noise, found)
    return f"This device does not repeat its bits. {found}"


def compiled(device: torch.device) -> str:
    """The overflow must show inside the graph as it does outside, and the heal must compile again."""
    keys = (*_OVERFLOWING, "train.log_every=5", "model.args.dropout=0")  # The compiler draws other masks.
    eager, run = _train(device, *keys), _train(device, *keys, "train.compile=true")
    lost = [_require_healed(each)["retaken_steps"] for each in (run, eager)]
    require(lost[0] == lost[1], f"Compiled, {lost[0]} steps overflowed, not {lost[1]}.")
    # A skipped step puts the count back, so these passes all came after the heal.
    passes = int(run.tensors("model/")["model/compiled_passes"])
    require(passes >= _STEPS - 1, f"Only {passes} of {_STEPS} steps ran compiled.")
    _require_same_losses(run, eager, "The compiled run")
    return f"A compiled run overflows and heals as an eager one does, and {passes} compiled steps follow."


def cuda_graphs(device: torch.device) -> str:
    eager, run = _train(device, *_SKIPPING), _train(device, *_SKIPPING, "train.cuda_graphs=true")
    replayed = run.summary["cuda_graphs"]["replayed_steps"]
    require(replayed >= _STEPS // 2, f"Only {replayed} of {_STEPS} steps were replayed.")
    skips = run.column("skipped_steps")
    require(skips[-1] > skips[_STEPS // 2], "No replayed step overflowed, so the skip is untested.")
    for key in ("skipped_steps", "loss_scale"):
        require(run.column(key) == eager.column(key), f"{key} is {run.column(key)}, not {eager.column(key)}.")
    _require_same_losses(run, eager, "The replayed run")
    distance = _distance(run, eager, "model/", "ema/")
    require(distance <= _ROUNDING, f"The weights or their EMA end {distance:.1e} from an eager run's.")
    return f"{replayed} steps were replayed. The weights and EMA end {distance:.1e} from an eager run's."


def out_of_memory(device: torch.device) -> str:
    """Caps the memory for the rest of this process, so that half a batch fits and a whole one does not."""
    if device.type == "cuda":
        room = 2**30
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, room / total), device)
    elif sys.platform == "linux":
        import resource

        room = 3 * 2**30  # of addresses. The model never writes to them, so they take no real memory.
        _train(device, "train.max_steps=1")  # Libraries and threads take addresses when they are first used.
        cap = psutil.Process().memory_info().vms + room
        resource.setrlimit(resource.RLIMIT_AS, (cap, resource.getrlimit(resource.RLIMIT_AS)[1]))
    run = _train(device, f"model.args.bytes_per_image={room * 4 // 3 // _BATCH}")
    images = run.summary["micro_batch"]
    require(images < _BATCH, "The run kept its whole batch, which cannot fit under the cap.")
    require(not run.summary["skipped_steps"], "A step was lost.")
    return f"The batch of {_BATCH} went on in passes of {images}, and scores {run.require_learnt():.2f}."


def two_ranks(device: torch.device) -> str:
    callback = f"callbacks=[{{_target_:{parts.__name__}.SaveEachRank,every_rank:true}}]"
    keys = ("distributed.nproc=2", f"train.batch_size={_BATCH // 2}", callback)
    run = _train(torch.device(device.type), *keys, *_SKIPPING)
    first, second = (Path(f"rank{rank}.safetensors").read_bytes() for rank in range(2))
    require(first == second, "The two ranks ended with different weights.")
    return f"Two ranks end with the same weights, and score {run.require_learnt():.2f}."
