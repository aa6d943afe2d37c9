"""The bundled digits, Fashion-MNIST and CIFAR."""

import gzip
import math
import struct
import zlib
from pathlib import Path
from urllib.request import urlretrieve

import numpy as np
import torch
from torchvision import datasets
from torchvision.datasets.utils import check_md5, extract_archive

from trainer.config.data import PublicData
from trainer.data.sources import ArrayImages, Dataset, split
from trainer.runtime import clock
from trainer.runtime.errors import UserError, first_line
from trainer.runtime.files import replacing_in
from trainer.runtime.storage import cache_folder

_SYSTEM_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
_CIFAR = {
    "cifar10": (datasets.CIFAR10, (0.491, 0.482, 0.447), (0.247, 0.243, 0.262)),
    "cifar100": (datasets.CIFAR100, (0.507, 0.487, 0.441), (0.267, 0.256, 0.276)),
}


def digits() -> Dataset:
    """The UCI handwritten digits (E. Alpaydin and C. Kaynak, CC BY 4.0), with a fifth held out."""
    rows = torch.from_numpy(np.loadtxt(Path(__file__).with_name("digits.csv.gz"), np.int64, delimiter=","))
    pixels = (rows[:, :64] * 255 / 16).round().to(torch.uint8).reshape(-1, 1, 8, 8)
    train, val = split(ArrayImages(pixels, rows[:, 64]), 0.2, seed=0)
    return Dataset(train, val, list("0123456789"), 1, (8, 8), (0.305,), (0.376,))


def _root(config: PublicData) -> Path:
    if config.root:
        return Path(config.root)
    if config.name == "fashion_mnist" and _SYSTEM_FASHION_MNIST.is_dir():
        return _SYSTEM_FASHION_MNIST
    return cache_folder() / config.name


@clock.downloading()
def _download(config: PublicData, default_url: str, md5: str, target: Path) -> Path:
    """The file appears under its name only once it is whole and has the right checksum."""
    import pooch

    url = f"{config.download_url.rstrip('/')}/{target.name}" if config.download_url else default_url
    # pooch's own downloaders know only the network.
    copy = (lambda source, scratch, _: urlretrieve(source, scratch)) if url.startswith("file:") else None
    try:
        pooch.retrieve(url, f"md5:{md5}", target.name, target.parent, downloader=copy, progressbar=True)
        # pooch lets only the owner read the file, but a team may share the folder.
        target.chmod(target.parent.stat().st_mode & 0o666)
    except (OSError, ValueError) as error:
        raise UserError(
            f"data.root: {target.parent} has no {target.name}, and downloading {url} failed "
            f"({first_line(error)}). Put the file there, or set data.download_url to a mirror."
        ) from None
    return target


def fashion_mnist(config: PublicData) -> Dataset:
    root, arrays = _root(config), []
    for archive, md5 in datasets.FashionMNIST.resources:
        unpacked = archive.removesuffix(".gz")
        names = (unpacked, archive, unpacked.replace("-idx", ".idx"))
        places = (root / folder / name for folder in ("", "raw", "FashionMNIST/raw") for name in names)
        path = next(filter(Path.is_file, places), None)
        path = path or _download(config, datasets.FashionMNIST.mirrors[0] + archive, md5, root / archive)
        arrays.append(_read_idx(path, 3 if "images" in archive else 1))
    classes, splits = list(datasets.FashionMNIST.classes), []
    for pixels, labels in (arrays[:2], arrays[2:]):
        if len(pixels) != len(labels) or not len(labels) or labels.max() >= len(classes):
            raise UserError(f"data.root: the images and labels in {root} do not belong together.")
        splits.append(ArrayImages(pixels[:, None], labels.long()))
    return Dataset(splits[0], splits[1], classes, 1, (28, 28), (0.286,), (0.353,))


def _read_idx(path: Path, dimensions: int) -> torch.Tensor:
    content, header = path.read_bytes(), 4 + 4 * dimensions
    try:
        content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
        magic, *shape = struct.unpack(f">{1 + dimensions}I", content[:header])
        if magic != 0x800 + dimensions or len(content) != header + math.prod(shape):
            raise ValueError("its header does not fit its content")
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise UserError(
            f"{path}: not a whole IDX file ({first_line(error)}). Delete it to download it."
        ) from None
    return torch.from_numpy(np.frombuffer(content, np.uint8, offset=header).reshape(shape).copy())


def cifar(config: PublicData) -> Dataset:
    kind, mean, std = _CIFAR[config.name]
    root = _root(config)
    root = root.parent if root.name == kind.base_folder else root
    if not (root / kind.base_folder).is_dir() and not (root / kind.filename).is_file():
        _download(config, kind.url, kind.tgz_md5, root / kind.filename)
    try:
        if not (root / kind.base_folder).is_dir():
            _unpack(root / kind.filename, kind.tgz_md5, root / kind.base_folder)
        # The batches are pickles. torchvision opens only those with the published checksums.
        parts = [kind(root, train=train) for train in (True, False)]
    except RuntimeError:
        raise UserError(f"data.root: {config.name} in {root} is damaged. Delete it to download it.") from None
    train, val = (
        ArrayImages(torch.from_numpy(part.data).permute(0, 3, 1, 2), torch.tensor(part.targets))
        for part in parts
    )
    return Dataset(train, val, list(parts[0].classes), 3, (32, 32), mean, std)


def _unpack(archive: Path, md5: str, target: Path) -> None:
    if not check_md5(archive, md5):
        raise RuntimeError(f"{archive} has the wrong checksum")
    with replacing_in(target.parent) as scratch:
        extract_archive(archive, scratch)
