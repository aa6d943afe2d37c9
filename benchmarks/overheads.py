"""What the policy, the engine and the command line cost by themselves."""

import copy
import functools
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import timm
import torch
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from benchmarks.report import Bench, ratio
from trainer import amp
from trainer.amp import execute
from trainer.amp.decoration import low_parameters
from trainer.commands import CONFIG_DIR
from trainer.config.train import parse_train_config
from trainer.data.sources import ArrayImages, Images
from trainer.engine.callbacks.progress_log import ProgressLog
from trainer.engine.rank import make_loop
from trainer.engine.training import Training
from trainer.optim import rollback
from trainer.runtime.interrupts import StopRequest
from trainer.runtime.timing import sample_seconds

TRAIN = Path(__file__).resolve().parent.parent / "tools/train.py"


def policy(bench: Bench) -> None:
    """ResNet-50's calls on layers so narrow that only the calls take time, routed as on a GPU."""
    model = timm.create_model("resnet50", channels=(2, 2, 2, 2), num_classes=2).to(bench.device)
    images = torch.randn(2, 3, 8, 8, device=bench.device, dtype=torch.bfloat16)
    o2 = amp.Policy("O2", "bfloat16")
    low, saving, promoted = (
        amp.decorate(copy.deepcopy(model), each) for each in (o2, o2, amp.Policy("O1", "bfloat16"))
    )
    for param in low_parameters(model, o2):
        param.data = param.data.bfloat16()
    stepped, go_on = [next(saving.parameters())], torch.tensor(False)

    def first_pass_of_a_step() -> None:
        saving(images)
        rollback.end_step(stepped, go_on)

    contenders: dict[str, Callable[[], object]] = {
        "no policy": functools.partial(model, images),
        "O2": functools.partial(low, images),
        "O2, and saving the norm statistics": first_pass_of_a_step,
        "O1, with its casts": functools.partial(promoted, images),
    }
    with mock.patch.object(execute, "_on_host", lambda _: False):
        samples = sample_seconds(contenders, bench.size(200), bench.device, warmup=bench.size(10))
    bench.table("A training forward pass of a ResNet-50 that is 2 channels wide", samples, "ms", "no policy")
    extra = sorted(ours - bare for ours, bare in zip(samples["O2"], samples["no policy"], strict=True))
    bench.target("the policy, ms per ResNet-50 forward at O2", extra[len(extra) // 2] * 1e3, at_most=1)


def engine(bench: Bench) -> None:
    """The engine loads, normalises, schedules and logs. The bare loop has its parts and one ready batch."""
    steps = bench.size(20, 2)  # between two log lines, as by default
    overrides = ["model=resnet18", "data.image_size=32", f"train.batch_size={bench.size(64, 2)}"]
    overrides += ["train.drop_last=true", "train.epochs=1000", f"train.log_every={steps}"]
    with initialize_config_dir(str(CONFIG_DIR), version_base="1.3"):
        values = OmegaConf.to_container(compose("train", overrides))
    training = Training(parse_train_config(values), bench.device)  # type: ignore[arg-type]
    training.data.train = _enlarged(training.data.train, 32)
    training.steps_per_epoch = training.total_steps  # An epoch's end would add an evaluation and a save.
    training.write_to(bench.scratch)
    parts, loop = training.step, make_loop(training, [ProgressLog(training)], StopRequest())
    batches = loop.news.watching(loop.window.timed(training.remaining_batches()))
    first = next(batches)
    images, labels = parts.classifier.normalize(first.pixels), first.labels.to(bench.device)
    parts.enter_training_mode()

    def ours() -> None:
        loop.advance(batches)

    def bare() -> None:
        parts.scaler.scale(parts.objective.loss(parts.classifier.model(images), labels)).backward()
        parts.scaler.step(parts.optimizer)
        parts.scaler.update()
        parts.optimizer.zero_grad()

    samples = sample_seconds({"bare loop": bare, "engine": ours}, 5 * steps, bench.device)
    bench.table("A ResNet-18 step at O2, on images in memory", samples, "ms", "bare loop")
    bench.target("the engine over a bare loop", ratio(samples["engine"], samples["bare loop"]), at_most=1.03)


def _enlarged(images: Images, size: int) -> ArrayImages:
    pixels = np.stack([np.asarray(images.image(index).resize((size, size))) for index in range(len(images))])
    return ArrayImages(torch.from_numpy(pixels)[:, None], images.labels)


def start_up(bench: Bench) -> None:
    commands: dict[str, list[Any]] = {
        "--help": [TRAIN, "--help"],
        "a mistyped key": [TRAIN, "amp.levle=O1"],
        "a mistyped +key": [TRAIN, "+amp.levle=O1"],
        "import torch, torchvision": ["-c", "import torch, torchvision"],
    }
    contenders = {
        name: functools.partial(subprocess.run, [sys.executable, *arguments], capture_output=True)
        for name, arguments in commands.items()
    }
    samples = sample_seconds(contenders, bench.size(5), torch.device("cpu"), warmup=0)
    bench.table("The command line", samples, "ms", "--help")
    for name in list(commands)[:3]:
        bench.target(f"{name}, seconds", sorted(samples[name])[len(samples[name]) // 2], at_most=1.5)
