"""The two peers of `experiment=auto`. Each prints its seconds and its answer for each test image, as JSON.

    python -m benchmarks.auto_peers fastai|frozen FOLDER SECONDS

The folder has train/CLASS and test/CLASS.
"""

import json
import math
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image

SIZE = 224
TIMED_BATCHES = 3


def with_fastai(folder: Path, tested: list[Path], seconds: float) -> tuple[float, list[str]]:
    """`fine_tune` as fastai's first lesson has it. Finding how many epochs fit is not counted."""
    from fastai.vision import all as fastai

    fastai.set_seed(0)
    loaders = fastai.ImageDataLoaders.from_folder(
        folder / "train",
        valid_pct=0.1,
        seed=0,
        bs=32,
        item_tfms=fastai.Resize(SIZE),
        batch_tfms=fastai.aug_transforms(),
        num_workers=0,
    )

    def learner() -> Any:
        built = fastai.vision_learner(loaders, "resnet18.a1_in1k")
        built.model.to(memory_format=torch.channels_last)
        return built

    ends: list[float] = []

    def note_the_time(*_callback: object) -> None:
        ends.append(time.perf_counter())
        if len(ends) > TIMED_BATCHES:
            raise fastai.CancelFitException

    trial = learner()
    trial.unfreeze()
    with trial.no_bar(), trial.no_logging():
        trial.fit(1, cbs=fastai.Callback(after_batch=note_the_time))
    epoch = (ends[-1] - ends[0]) / TIMED_BATCHES * (len(loaders.train) + len(loaders.valid) / 3)
    # The frozen epoch takes about 0.7 of another. Rounding up gives fastai the benefit of the doubt.
    epochs = max(1, math.ceil(seconds / epoch - 0.7))
    started, trained = time.perf_counter(), learner()
    with trained.no_bar(), trained.no_logging():
        trained.fine_tune(epochs)
        spent = time.perf_counter() - started
        scores = trained.get_preds(dl=loaders.test_dl(tested))[0]
    return spent, [loaders.vocab[index] for index in scores.argmax(1).tolist()]


def with_frozen_features(folder: Path, tested: list[Path], _seconds: float) -> tuple[float, list[str]]:
    """DINOv2-S's class token and patch mean, and the better by cross-validation of two linear heads."""
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import Pipeline
    from sklearn.preprocessing import StandardScaler

    started = time.perf_counter()
    model: Any = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, img_size=SIZE).eval()
    mean, std = (torch.tensor(model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    is_fast = torch.cpu.get_capabilities().get("avx512_bf16", False)

    @torch.no_grad()
    def features(paths: list[Path]) -> np.ndarray:
        parts = []
        for first in range(0, len(paths), 16):
            images = [Image.open(path).convert("RGB").resize((SIZE, SIZE)) for path in paths[first:][:16]]
            pixels = torch.from_numpy(np.array(images)).permute(0, 3, 1, 2) / 255
            with torch.autocast("cpu", enabled=is_fast):
                tokens = model.forward_features((pixels - mean) / std).float()
            parts.append(torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1))
        return torch.cat(parts).numpy()

    paths = sorted(folder.glob("train/*/*"))
    heads = [
        {"head": [LogisticRegression(max_iter=300)], "head__C": [0.01, 0.1, 1]},
        {"head": [LinearDiscriminantAnalysis(solver="lsqr")], "head__shrinkage": [0.1, 0.5]},
    ]
    search = GridSearchCV(
        Pipeline([("scale", StandardScaler()), ("head", LogisticRegression())]), heads, cv=3
    )
    search.fit(features(paths), [path.parent.name for path in paths])
    return time.perf_counter() - started, search.predict(features(tested)).tolist()


if __name__ == "__main__":
    peer = {"fastai": with_fastai, "frozen": with_frozen_features}[sys.argv[1]]
    root = Path(sys.argv[2])
    print(json.dumps(peer(root, sorted(root.glob("test/*/*")), float(sys.argv[3]))))
