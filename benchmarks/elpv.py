"""Fine-tunes ResNet-18 on real photographs, with `experiment=finetune` and with tuned timm alike.

The images are the ELPV solar cells of Buerhop-Lutz, Deitsch and others, under CC BY-NC-SA 4.0. They come with
the `elpv-dataset` package, and none is kept here.
"""

import argparse
import json
import shutil
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import timm.data
import timm.optim
import timm.scheduler
import torch
import torch.nn.functional as F

from benchmarks import peers
from benchmarks.end_to_end import output_of
from benchmarks.real_sets import elpv_cells
from trainer.reporting.tables import text_table
from trainer.runtime.errors import require_extra

BATCH_SIZE, LR, WARMUP_EPOCHS = 64, 0.001, 0.5  # as in configs/experiment/finetune.yaml


def write_folders(root: Path) -> Counter[str]:
    """A fifth of each grade is held out. Returns the counts of those."""
    cells = elpv_cells()
    seen: Counter[str] = Counter()
    for index in np.random.RandomState(0).permutation(len(cells)):
        path, grade = cells[index]
        seen[grade] += 1
        folder = root / ("train" if seen[grade] % 5 else "val") / grade
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder)
    return Counter({grade: count // 5 for grade, count in seen.items()})


def with_timm(root: Path, epochs: int, seed: int) -> dict[str, float]:
    """The scores of its best epoch."""
    peers.tune_process()
    torch.manual_seed(seed)
    model: Any = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=4)
    model.to(memory_format=torch.channels_last)
    optimizer = timm.optim.create_optimizer_v2(model, "adamw", LR, peers.SETTINGS["weight_decay"], fused=True)
    shared: dict[str, Any] = {"num_workers": 0, "persistent_workers": False, "device": torch.device("cpu")}
    augmented: dict[str, Any] = {"is_training": True, "scale": peers.CROP_SCALE, "color_jitter": 0.0}
    train, val = (
        timm.data.create_loader(
            timm.data.ImageDataset(str(root / split)), (3, 224, 224), BATCH_SIZE, **shared, **own
        )
        for split, own in (("train", augmented), ("val", {"crop_pct": 0.875}))
    )
    warmup, steps, best = round(WARMUP_EPOCHS * len(train)), 0, {"top1": 0.0}
    schedule = timm.scheduler.CosineLRScheduler(
        optimizer, epochs * len(train) - warmup, warmup_t=warmup, warmup_prefix=True, t_in_epochs=False
    )
    for _ in range(epochs):
        model.train()
        for images, labels in train:
            optimizer.zero_grad()
            F.cross_entropy(model(images.contiguous(memory_format=torch.channels_last)), labels).backward()
            optimizer.step()
            schedule.step_update(steps := steps + 1)
        model.eval()
        with torch.no_grad():
            batches = [(model(x.contiguous(memory_format=torch.channels_last)).argmax(1), y) for x, y in val]
        predicted, labels = map(torch.cat, zip(*batches, strict=True))
        hits = (predicted == labels).double()
        recalls = [float(hits[labels == grade].mean()) for grade in range(4)]
        best = max(
            best,
            {"top1": float(hits.mean()), "mean_per_class": statistics.mean(recalls)},
            key=lambda s: s["top1"],
        )
    return best


def with_ours(root: Path, epochs: int, seed: int) -> dict[str, float]:
    keys = [
        "experiment=finetune",
        f"data.root={root}",
        f"train.epochs={epochs}",
        f"seed={seed}",
        "device=cpu",
    ]
    keys += [*peers.CROP_AND_FLIP, "optimizer.head_lr_multiplier=1"]
    # timm drops an epoch's short batch too.
    keys += ["train.drop_last=true", "eval.metrics=[mean_per_class]", f"output_dir={root / f'run{seed}'}"]
    output_of("tools/train.py", *keys)
    return json.loads((root / f"run{seed}/summary.json").read_text())["val"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--timm-on", type=Path, help=argparse.SUPPRESS)  # the peer's own process
    options = parser.parse_args()
    if options.timm_on:
        print(json.dumps(with_timm(options.timm_on, options.epochs, options.seeds[0])))
        return
    require_extra("bench", "benchmarks.elpv", "elpv_dataset")
    timm.create_model("resnet18.a1_in1k", pretrained=True)  # so that neither pays for the download

    def peer(root: Path, epochs: int, seed: int) -> dict[str, float]:
        printed = output_of("-m", "benchmarks.elpv", "--timm-on", root, "--epochs", epochs, "--seeds", seed)
        return json.loads(printed.splitlines()[-1])

    with tempfile.TemporaryDirectory() as folder:
        held_out = write_folders(Path(folder))
        share = max(held_out.values()) / held_out.total()
        print(f"{held_out.total()} images are held out, and {share:.1%} of them have the commonest grade.")
        rows = [["", "seed", "top-1", "mean per class", "seconds"]]
        for seed in options.seeds:
            for name, train in (("ours", with_ours), ("timm, tuned", peer)):
                started = time.perf_counter()
                scores = train(Path(folder), options.epochs, seed)
                shares = [f"{scores[key]:.1%}" for key in ("top1", "mean_per_class")]
                rows.append([name, str(seed), *shares, f"{time.perf_counter() - started:.0f}"])
        print(text_table(rows))


if __name__ == "__main__":
    main()
