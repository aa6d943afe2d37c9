"""Writes Fashion-MNIST as JPEG files in class folders, for trying the workflow on real files."""

import argparse
from pathlib import Path

from trainer.config.data import PublicData
from trainer.data.readers import public


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    root = parser.parse_args().folder
    data = public.fashion_mnist(PublicData(name="fashion_mnist"))
    for split, images in (("train", data.train), ("val", data.val)):
        for index, label in enumerate(images.labels.tolist()):
            folder = root / split / data.classes[label].replace("/", " or ")
            folder.mkdir(parents=True, exist_ok=True)
            images.image(index).save(folder / f"{index:05}.jpg", quality=95)


if __name__ == "__main__":
    main()
