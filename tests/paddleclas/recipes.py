"""A small config in PaddleClas's format, and ways to convert it."""

import yaml

from trainer.commands.cli import CONFIG_DIR
from trainer.config.train import parse_train_config
from trainer.paddleclas.conversion import convert

TRAIN, EVAL = "DataLoader.Train", "DataLoader.Eval"
NORMALIZE = {"NormalizeImage": {"scale": "1.0/255.0", "order": ""}}
CROP = {"RandCropImage": {"size": 32}}


def _loader(root, split, operators):
    dataset = {
        "name": "ImageNetDataset",
        "image_root": f"{root}/",
        "cls_label_path": f"{root}/{split}_list.txt",
    }
    return {
        "dataset": dataset | {"transform_ops": [{"DecodeImage": {"to_rgb": True}}, *operators, NORMALIZE]},
        "sampler": {"name": "DistributedBatchSampler", "batch_size": 4, "shuffle": split == "train"},
        "loader": {"num_workers": 0},
    }


def recipe(changes=None, root="./birds"):
    """`changes` maps dotted keys to the values that replace theirs."""
    values = {
        "Global": {"epochs": 8},
        "Arch": {"name": "PPLCNet_x0_5", "class_num": 3},
        "Loss": {"Train": [{"CELoss": {"weight": 1.0}}]},
        "Optimizer": {"name": "Momentum", "momentum": 0.8, "lr": {"name": "Cosine", "learning_rate": 0.02}},
        "DataLoader": {
            "Train": _loader(root, "train", [CROP, {"RandFlipImage": {"flip_code": 1}}]),
            "Eval": _loader(
                root, "val", [{"ResizeImage": {"resize_short": 40}}, {"CropImage": {"size": 32}}]
            ),
        },
    }
    for key, value in (changes or {}).items():
        *parents, last = key.split(".")
        section = values
        for name in parents:
            section = section.setdefault(name, {})
        section[last] = value
    return values


def conversion(changes=None, **options):
    return convert(recipe(changes), CONFIG_DIR, **options)


def notes(converted, *fates):
    return {entry.key: entry.note for entry in converted.with_fate(*fates)}


def config(changes=None, **options):
    converted = conversion(changes, **options)
    assert notes(converted, "refused") == {}
    return parse_train_config(converted.draft.composed())


def saved(path, changes=None, root="./birds"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump(recipe(changes, root), sort_keys=False))
    return path


def multilabel(root="./birds"):
    return {
        f"{loader}.dataset.{key}": value
        for loader, split in ((TRAIN, "train"), (EVAL, "val"))
        for key, value in (("name", "MultiLabelDataset"), ("cls_label_path", f"{root}/{split}_multi.txt"))
    }


DISTILLATION = {
    "Arch": {
        "name": "DistillationModel",
        "freeze_params_list": [True, False],
        "infer_model_name": "Student",
        "models": [
            {"Teacher": {"name": "ResNet34", "pretrained": True}},
            {"Student": {"name": "PPLCNet_x0_5"}},
        ],
    },
    "Loss.Train": [
        {"DistillationGTCELoss": {"weight": 0.25, "model_names": ["Student"]}},
        {"DistillationCELoss": {"weight": 0.75, "model_name_pairs": [["Student", "Teacher"]]}},
    ],
}
