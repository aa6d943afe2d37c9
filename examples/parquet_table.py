"""A Hugging Face `datasets` table, from local Parquet files with an image column and a ClassLabel column.

ampclas train data=custom data._target_=examples.parquet_table.ParquetImages data.args.folder=DIR
"""

from pathlib import Path

import datasets
from PIL import Image


class ParquetImages:
    """Reads DIR/train*.parquet or DIR/val*.parquet. The hub's validation-*.parquet files match too."""

    def __init__(self, split: str, folder: str, image: str = "image", label: str = "label") -> None:
        files = sorted(Path(folder).expanduser().glob(f"{split}*.parquet"))
        if not files:
            raise FileNotFoundError(f"{folder} has no {split}*.parquet")
        self.table = datasets.Dataset.from_parquet([str(file) for file in files])
        self.image, self.label = image, label
        self.classes: list[str] = self.table.features[label].names

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        row = self.table[index]
        return row[self.image], row[self.label]
