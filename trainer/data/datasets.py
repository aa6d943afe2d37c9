"""Opens the data set that a config names."""

import dataclasses
from pathlib import Path

from trainer.config.data import DataConfig, Digits, FolderData, ListData, PublicData
from trainer.data.readers import folder, lists, public
from trainer.data.sources import Dataset, Images
from trainer.runtime.errors import UserError


def with_absolute_paths(config: DataConfig) -> DataConfig:
    """A config that means the same from any folder. List files are sought under the root first."""
    if isinstance(config, Digits) or config.root is None:
        return config
    root = Path(config.root).expanduser().resolve()
    paths = {"root": str(root)}
    if config.cache and isinstance(config.cache, str):
        paths["cache"] = str(Path(config.cache).expanduser().resolve())
    if val_root := getattr(config, "val_root", None):
        paths["val_root"] = str(Path(val_root).expanduser().resolve())
    for key in ("train_list", "val_list", "class_names"):
        if name := getattr(config, key, None):
            given = Path(name).expanduser()
            paths[key] = str(
                given.resolve() if given.exists() and not (root / given).exists() else root / given
            )
    return dataclasses.replace(config, **paths)  # type: ignore[arg-type]


def load(config: DataConfig) -> Dataset:
    match config:
        case Digits():
            return public.digits()
        case PublicData():
            return public.fashion_mnist(config) if config.name == "fashion_mnist" else public.cifar(config)
        case FolderData():
            return folder.load(config)
        case ListData():
            return lists.load(config)


def load_validation(config: DataConfig, classes: list[str], trained_on: bool) -> Images:
    """The validation images alone, labelled by a trained model's classes."""
    if isinstance(config, FolderData):
        return folder.load_validation(config, classes, trained_on)
    if isinstance(config, ListData):
        return lists.load_validation(config, classes)
    dataset = load(config)
    if dataset.classes != classes:
        raise UserError(f"data: {config.name} has other classes than the checkpoint.")
    return dataset.val
