"""Runs `export quantize=int8` on models at 224 px, and times its file beside onnxruntime's own recipes.

The pretrained models learn the ELPV solar cells (see benchmarks/elpv.py). Two others start from random
weights, on a part of Fashion-MNIST. `resnet50_imagenet` keeps its published weights, and
needs --photos, a folder with one photo of each class that sorts in class order. Runs that are in the
folder already are used again.
"""

import argparse
import json
import logging
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from huggingface_hub import hf_hub_download
from onnxruntime import quantization as ort
from timm.layers import resample_abs_pos_embed

import ampclas
from benchmarks import elpv
from benchmarks.end_to_end import output_of
from benchmarks.timing import print_machine
from trainer.config.data import PublicData
from trainer.data.readers import public
from trainer.inference.int8.judge import Judge
from trainer.inference.sessions import latencies
from trainer.reporting.tables import text_table
from trainer.runs.opening import open_run

FINE_TUNED = (
    "experiment=finetune data.root={0}/elpv train.epochs=1 train.batch_size=16 schedule.warmup_epochs=0.1 "
    "data.train_transforms=[{{name:random_resized_crop,scale:[0.5,1]}},flip] "
    "data.eval_transforms=[center_crop] optimizer.head_lr_multiplier=1"
)
FROM_SCRATCH = (
    "data=folder data.root={0}/fashion data.train_transforms=[flip] data.eval_transforms=[] model=timm "
    "train.epochs=1 train.batch_size=16 optimizer.lr=0.002 schedule.warmup_epochs=0.1"
)
UNCHANGED = (
    "data=list data.root={0}/photos data.val_list=val_list.txt data.num_classes=1000 model=timm amp.level=O0 "
    "model.pretrained=true model.freeze=[conv1,bn1,layer*] optimizer.lr=1e-12 train.max_steps=1 "
    "train.batch_size=8 data.eval_transforms=[center_crop]"
)
RECIPES = {
    "resnet18": f"{FINE_TUNED} model.name=resnet18.a1_in1k model.freeze=[conv1,bn1,layer1,layer2]",
    "resnet50": f"{FINE_TUNED} model.name=resnet50.a1_in1k model.freeze=[conv1,bn1,layer1,layer2,layer3]",
    "mobilenetv3": f"{FROM_SCRATCH} model.name=mobilenetv3_large_100",
    "efficientnet_b0": f"{FROM_SCRATCH} model.name=efficientnet_b0 amp.level=O0 train.max_steps=150",
    "vit_small": f"{FINE_TUNED} model.name=vit_small_patch14_dinov2 "
    "model.pretrained={0}/dinov2.safetensors model.freeze=[cls_token,pos_embed,patch_embed,blocks]",
    "resnet50_imagenet": f"{UNCHANGED} model.name=resnet50.a1_in1k",
}
# The second is onnxruntime's advice for x86 processors that may lack VNNI, with percentile calibration.
PEERS: dict[str, dict[str, object]] = {
    "onnxruntime's defaults": {},
    "onnxruntime, tuned": {
        "per_channel": True,
        "reduce_range": True,
        "activation_type": ort.QuantType.QUInt8,
        "calibrate_method": ort.CalibrationMethod.Percentile,
        "extra_options": {"CalibStridedMinMax": 8},
    },
}
PEER_IMAGES = 64
_DINOV2_NAMES = {
    r"embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"embeddings\.position_embeddings": "pos_embed",
    r"embeddings\.": "",
    r"encoder\.layer": "blocks",
    r"attention\.output\.dense": "attn.proj",
    r"attention\.attention\.query": "attn.qkv",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    "layernorm": "norm",
}


def write_fashion(root: Path) -> None:
    data = public.fashion_mnist(PublicData(name="fashion_mnist"))
    for split, images, count in (("train", data.train, 4800), ("val", data.val, 2000)):
        for index, label in enumerate(images.labels[:count].tolist()):
            (root / split / str(label)).mkdir(parents=True, exist_ok=True)
            images.image(index).save(root / split / str(label) / f"{index}.png")


def write_dinov2(path: Path) -> None:
    """Meta's DINOv2 ViT-S/14, under timm's names and for 224 px."""
    given, weights = (
        safetensors.torch.load_file(hf_hub_download("facebook/dinov2-small", "model.safetensors")),
        {},
    )
    for name, value in given.items():
        if "query" in name:
            value = torch.cat([given[name.replace("query", part)] for part in ("query", "key", "value")])
        if not re.search(r"mask_token|\.key\.|\.value\.", name):
            for old, new in _DINOV2_NAMES.items():
                name = re.sub(old, new, name)
            weights[name] = value
    weights["pos_embed"] = resample_abs_pos_embed(weights["pos_embed"], [16, 16]).contiguous()
    safetensors.torch.save_file(weights, path)


def write_photos(root: Path, photos: Path) -> None:
    """Every third is for validation."""
    files = sorted(path for path in photos.resolve().iterdir() if path.suffix.lower() in (".jpg", ".jpeg"))
    root.mkdir(parents=True, exist_ok=True)
    for name, held_out in (("train", False), ("val", True)):
        lines = (f"{path} {label}\n" for label, path in enumerate(files) if (label % 3 == 0) == held_out)
        (root / f"{name}_list.txt").write_text("".join(lines))


def trained(name: str, folder: Path) -> Path:
    run = folder / name
    folder.mkdir(parents=True, exist_ok=True)
    if not (run / "weights.safetensors").exists():
        inputs = {"elpv": elpv.write_folders, "fashion": write_fashion, "dinov2.safetensors": write_dinov2}
        for file, write in inputs.items():
            if f"/{file}" in RECIPES[name] and not (folder / file).exists():
                write(folder / file)
        shutil.rmtree(run, ignore_errors=True)
        overrides = [each.format(folder) for each in RECIPES[name].split()]
        output_of("tools/train.py", *overrides, "data.workers=0", f"output_dir={run}")
    return run


class Reader(ort.CalibrationDataReader):
    def __init__(self, images: list[np.ndarray]) -> None:
        self.images = images
        self.set_range(0, len(images))

    def __len__(self) -> int:
        return len(self.images)

    def set_range(self, start_index: int, end_index: int) -> None:
        self.left = iter([{"images": image} for image in self.images[start_index:end_index]])

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.left, None)


def exported(run: Path, kind: str, *keys: str) -> Path:
    output_of("tools/export.py", f"checkpoint={run}", f"output_dir={run / kind}", *keys)
    return run / kind / "model.onnx"


def score_peers(run: Path) -> None:
    """Leaves their files and scores in the run's folder. Nothing here is timed."""
    saved, model = open_run(run, "run", sections=("split",)), ampclas.load(run, "cpu")
    data, fp32 = saved.dataset(), exported(run, "fp32")
    chosen = np.random.default_rng(0).permutation(len(data.train))[:PEER_IMAGES].tolist()
    images = [model.preprocess(data.train.image(index))[None].numpy() for index in chosen]
    judge, verdicts = Judge(fp32, data.val, saved), {}
    for index, (name, options) in enumerate(PEERS.items()):
        ort.quantize_static(fp32, run / f"peer{index}.onnx", Reader(images), **options)
        verdicts[name] = judge(run / f"peer{index}.onnx")._asdict()
    (run / "peers.json").write_text(json.dumps(verdicts))


def measured(run: Path) -> Iterator[list[str]]:
    started = time.perf_counter()
    ours = exported(run, "int8", "quantize=int8")
    took, report = (
        time.perf_counter() - started,
        json.loads(ours.with_suffix(".json").read_text())["quantization"],
    )
    verdicts = {"fp32": {"score": report["score_fp32"], "agreement": 1}, "ours": report}
    verdicts |= json.loads((run / "peers.json").read_text())
    files = [run / "fp32/model.onnx", ours, *(run / f"peer{index}.onnx" for index in range(len(PEERS)))]
    seconds = latencies(files, np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32))
    for (name, verdict), file, each in zip(verdicts.items(), files, seconds, strict=True):
        shares = [f"{verdict[key]:.1%}" for key in ("score", "agreement")]
        ratios = [f"{seconds[0] / each:.2f}x", f"{file.stat().st_size / files[0].stat().st_size:.2f}x"]
        own = [f"{took:.0f}", ", ".join(report["float_layers"]) or "none"] if file is ours else ["", ""]
        yield [run.name, name, *shares, f"{each * 1e3:.1f}", *ratios, *own]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.int8", description=__doc__)
    parser.add_argument("folder", type=Path, help="for the data, the runs and the exported files")
    parser.add_argument("--models", nargs="+", choices=RECIPES)
    parser.add_argument("--photos", type=Path)
    parser.add_argument("--prepare", action="store_true", help="stop before anything is timed")
    options = parser.parse_args()
    folder = options.folder.resolve()
    names = options.models or [name for name in RECIPES if options.photos or "imagenet" not in name]
    if options.photos:
        write_photos(folder / "photos", options.photos)
    logging.disable(logging.WARNING)  # onnxruntime's advice, for each file
    for name in names:
        if not (trained(name, folder) / "peers.json").exists():
            score_peers(folder / name)
    print_machine(torch.device("cpu"))
    header = ["model", "file", "top-1", "agreement", "ms", "speed", "size", "export, s", "in float"]
    for name in () if options.prepare else names:
        print(text_table([header, *measured(folder / name)]), flush=True)


if __name__ == "__main__":
    main()
