"""Trains a model on a folder in one of the usual ways, and prints the images per second.

All do the same work: a random resized crop, a flip, cross-entropy and AdamW. Of ours they get only the
settings that `train` gives its process.
"""

import argparse
import contextlib
import time
import warnings
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision import transforms

from trainer.runtime import device as hardware
from trainer.runtime import limits

CLASSES = 10
CROP_SCALE = (0.5, 1.0)
CROP_AND_FLIP = [  # the overrides that give us the peers' transforms
    f"data.train_transforms=[{{name:random_resized_crop,scale:[{CROP_SCALE[0]},{CROP_SCALE[1]}]}},flip]",
    "data.eval_transforms=[center_crop]",
]
SETTINGS: dict[str, Any] = {"lr": 0.002, "weight_decay": 0.05}


def tune_process() -> None:
    hardware.tune(torch.device("cpu"), autotune=True, tf32=None)


class Clock:
    """Leaves the first step out, as our own figure does."""

    def __init__(self) -> None:
        self.started = self.ended = 0.0
        self.images = 0

    def step_done(self, images: int) -> None:
        self.ended = time.perf_counter()
        self.images += images * bool(self.started)
        self.started = self.started or self.ended


def tutorial_transform(size: int, scale: tuple[float, float]) -> transforms.Compose:
    normalize = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    crop = transforms.RandomResizedCrop(size, scale)
    return transforms.Compose([crop, transforms.RandomHorizontalFlip(), transforms.ToTensor(), normalize])


def _tutorial_parts(options: argparse.Namespace) -> tuple[nn.Module, DataLoader, torch.optim.Optimizer]:
    images = torchvision.datasets.ImageFolder(
        options.root / "train", tutorial_transform(options.size, CROP_SCALE)
    )
    loader = DataLoader(images, options.batch_size, shuffle=True, num_workers=options.workers)
    model = torchvision.models.get_model(options.model, num_classes=CLASSES).to(
        memory_format=_layout(options)
    )
    return model, loader, torch.optim.AdamW(model.parameters(), fused=options.tuned or None, **SETTINGS)


def _layout(options: argparse.Namespace) -> torch.memory_format:
    return torch.channels_last if options.tuned else torch.contiguous_format


def _loop(options: argparse.Namespace, clock: Clock, model: nn.Module, loader: Any, optimizer: Any) -> None:
    loss_function = nn.CrossEntropyLoss()
    for _, (images, labels) in zip(range(options.steps), loader, strict=False):
        with torch.autocast("cpu", torch.bfloat16) if options.autocast else contextlib.nullcontext():
            loss = loss_function(model(images.contiguous(memory_format=_layout(options))), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        clock.step_done(len(labels))


def plain(options: argparse.Namespace, clock: Clock) -> None:
    _loop(options, clock, *_tutorial_parts(options))


def with_timm(options: argparse.Namespace, clock: Clock) -> None:
    import timm.data
    import timm.optim

    sized: dict[str, Any] = {"img_size": options.size} if "vit" in options.model else {}
    model: Any = timm.create_model(options.model, num_classes=CLASSES, **sized)
    model.to(memory_format=_layout(options))
    fused: dict[str, Any] = {"fused": True} if options.tuned else {}
    optimizer = timm.optim.create_optimizer_v2(model, "adamw", **SETTINGS, **fused)
    loader = timm.data.create_loader(
        timm.data.create_dataset("", str(options.root), split="train", is_training=True),
        (3, options.size, options.size),
        options.batch_size,
        is_training=True,
        scale=CROP_SCALE,
        color_jitter=0.0,
        num_workers=options.workers,
        persistent_workers=options.workers > 0,
        device=torch.device("cpu"),
    )
    _loop(options, clock, model, loader, optimizer)


def with_lightning(options: argparse.Namespace, clock: Clock) -> None:
    import lightning

    model, loader, optimizer = _tutorial_parts(options)

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: list[Tensor], _index: int) -> Tensor:
            logits = self.model(batch[0].contiguous(memory_format=_layout(options)))
            return nn.functional.cross_entropy(logits, batch[1])

        def on_train_batch_end(self, _outputs: Any, batch: list[Tensor], _index: int) -> None:
            clock.step_done(len(batch[1]))

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return optimizer

    quiet: dict[str, Any] = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(accelerator="cpu", max_steps=options.steps, **quiet).fit(Module(), loader)


PEERS = {"plain": plain, "timm": with_timm, "lightning": with_lightning}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("root", type=Path)
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--size", type=int, default=32)
    parser.add_argument("--workers", type=int, default=max(1, limits.cores() // 4))
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tuned", action="store_true", help="channels_last and fused AdamW")
    parser.add_argument("--autocast", action="store_true", help="in bfloat16")
    options, clock = parser.parse_args(), Clock()
    warnings.simplefilter("ignore")
    tune_process()
    PEERS[options.peer](options, clock)
    print(clock.images / (clock.ended - clock.started))


if __name__ == "__main__":
    main()
