import json

import datasets
import torch
import torch.nn.functional as F
from wandb.proto.wandb_internal_pb2 import Record

from examples.focal_loss import FocalLoss
from tests.support import ROOT, ampclas, assert_identical

TINY = ["model.width=2", "train.max_steps=3", "train.log_every=1", "device=cpu"]


def test_the_focal_loss_discounts_cross_entropy_and_trains_with_mixup(tmp_path):
    logits, labels = torch.randn(8, 5), torch.randint(5, (8,))
    each = F.cross_entropy(logits, labels, reduction="none")
    torch.testing.assert_close(FocalLoss(5)(logits, labels), ((1 - (-each).exp()) ** 2 * each).mean())
    focal = ["loss=custom", "loss._target_=examples.focal_loss.FocalLoss", "loss.args.gamma=0"]
    shared = [*TINY, "data.mix.mixup_alpha=1", "amp.level=O0", "optimizer=sgd"]
    run, plain = ampclas("train", tmp_path / "a", *shared, *focal), ampclas("train", tmp_path / "b", *shared)
    torch.testing.assert_close(run.tensors(), plain.tensors())


def test_a_parquet_table_trains_as_its_folder_does(tmp_path, colours, on_colours, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    names = ["blue", "green", "red"]
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=names)})
    for split, file in (("train", "train"), ("val", "validation")):
        paths = sorted((colours / split).glob("*/*.png"))
        columns = {
            "image": [{"bytes": path.read_bytes(), "path": None} for path in paths],
            "label": [names.index(path.parent.name) for path in paths],
        }
        datasets.Dataset.from_dict(columns, features).to_parquet(tmp_path / f"{file}-00000-of-00001.parquet")
    table = [
        "data=custom",
        "data._target_=examples.parquet_table.ParquetImages",
        f"data.args.folder={tmp_path}",
    ]
    run = ampclas("train", tmp_path / "a", *table, *on_colours[2:], *TINY, "data.workers=1")
    folder = ampclas("train", tmp_path / "b", *on_colours, *TINY, "data.fast_decode=false")
    assert_identical(run.tensors(), folder.tensors())
    assert run.summary["classes"] == names


def test_the_torchvision_transform_changes_the_images(tmp_path):
    config = ["--config-dir", str(ROOT / "examples"), "--config-name", "perspective"]
    run, plain = ampclas("train", tmp_path / "a", *config, *TINY), ampclas("train", tmp_path / "b", *TINY)
    assert run.metrics("train")[0]["loss"] != plain.metrics("train")[0]["loss"]


def history(path):
    """The rows in a short offline log: a header of 7 bytes, then records, each after 7 bytes of its own."""
    content, place = path.read_bytes(), 7
    while place < len(content):
        length = int.from_bytes(content[place + 4 : place + 6], "little")
        record, place = Record.FromString(content[place + 7 : place + 7 + length]), place + 7 + length
        if record.HasField("history"):
            yield {
                item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item
            }


def test_wandb_gets_the_curves_offline_and_a_resumed_run_keeps_its_id(tmp_path, monkeypatch):
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_CONSOLE", "off")
    logger = [*TINY, "callbacks=[{_target_:examples.wandb_logger.WandbLogger}]", "resume=auto"]
    run = ampclas("train", tmp_path / "run", *logger)
    (log,) = run.folder.glob("wandb/offline-run-*/*.wandb")
    rows = list(history(log))
    assert [row["train/loss"] for row in rows[:3]] == [line["loss"] for line in run.metrics("train")]
    assert (rows[3]["step"], rows[3]["val/top1"]) == (3, run.summary["val"]["top1"])
    ampclas("train", tmp_path / "run", *logger, "train.max_steps=4")
    assert {path.name for path in run.folder.glob("wandb/offline-run-*/*.wandb")} == {log.name}
