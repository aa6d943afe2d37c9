"""Opens the data set that a config names."""

import dataclasses
from pathlib import Path

from trainer.config.data import DataConfig
from trainer.data.sources import Dataset, Images
from trainer.data.splits import validation_of


def with_absolute_paths(config: DataConfig) -> DataConfig:
    """A config that means the same from any folder. List files are sought under the root first."""
    if (given_root := getattr(config, "root", None)) is None:
        return config
    root = Path(given_root).expanduser().resolve()
    paths = {"root": str(root)}
    if config.cache and isinstance(config.cache, str):
        paths["cache"] = str(Path(config.cache).expanduser().resolve())
    if val_root := getattr(config, "val_root", None):
        paths["val_root"] = str(Path(val_root).expanduser().resolve())
    for key in ("train_list", "val_list", "test_list", "class_names"):
        if name := getattr(config, key, None):
            given = Path(name).expanduser()
            paths[key] = str(
                given.resolve() if given.exists() and not (root / given).exists() else root / given
            )
    return dataclasses.replace(config, **paths)  # type: ignore[arg-type]


def load(config: DataConfig) -> Dataset:
    return config.build()


def load_validation(config: DataConfig, classes: list[str], trained_on: bool) -> Images:
    """The validation images alone, labelled by a trained model's classes. A hold-out is drawn anew."""
    return validation_of(config.build_split(classes, "val"), config, trained_on)
