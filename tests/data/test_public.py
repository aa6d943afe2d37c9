import functools
import gzip
import hashlib
import http.server
import pickle
import struct
import tarfile
import threading

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torchvision import datasets

from trainer.config.data import PublicData
from trainer.data.readers import public
from trainer.runtime.errors import UserError

PIXELS = np.random.default_rng(0).integers(256, size=(20, 28, 28), dtype=np.uint8)
LABELS = (np.arange(20) % 10).astype(np.uint8)


def write_fashion_mnist(folder, compressed=True):
    folder.mkdir(parents=True)
    for archive, _ in datasets.FashionMNIST.resources:
        array = PIXELS if "images" in archive else LABELS
        content = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()
        (folder / (archive if compressed else archive[:-3])).write_bytes(
            gzip.compress(content) if compressed else content
        )
    return folder


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """The URL at which tmp_path/mirror is served on loopback."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "mirror")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_the_digits_are_the_uci_set_split_without_overlap():
    data, source = public.digits(), load_digits()
    rows = [
        torch.cat([(part.pixels.flatten(1).float() * 16 / 255).round(), part.labels[:, None]], 1).tolist()
        for part in (data.train, data.val)
    ]
    assert sorted(rows[0] + rows[1]) == sorted(np.c_[source.data, source.target].tolist())
    assert len(data.val) == 359


@pytest.mark.parametrize(("place", "compressed"), [(".", True), (".", False), ("FashionMNIST/raw", False)])
def test_fashion_mnist_in_each_layout(tmp_path, mirror, place, compressed):
    write_fashion_mnist(tmp_path / "root" / place, compressed)
    data = public.fashion_mnist(
        PublicData(name="fashion_mnist", root=str(tmp_path / "root"), download_url=mirror)
    )
    assert np.array_equal(data.val.pixels[:, 0], PIXELS)
    assert data.train.labels.tolist() == LABELS.tolist()


def test_fashion_mnist_downloads_and_keeps_only_what_checks_out(tmp_path, mirror, monkeypatch):
    files = list(write_fashion_mnist(tmp_path / "mirror").iterdir())
    config = PublicData(name="fashion_mnist", root=str(tmp_path / "root"), download_url=mirror)
    with pytest.raises(UserError, match=r"data\.root.*downloading http://127.*failed"):
        public.fashion_mnist(config)
    assert list((tmp_path / "root").iterdir()) == []
    sums = [(name, md5(tmp_path / "mirror" / name)) for name, _ in datasets.FashionMNIST.resources]
    monkeypatch.setattr(datasets.FashionMNIST, "resources", sums)
    assert np.array_equal(public.fashion_mnist(config).train.pixels[:, 0], PIXELS)
    assert (tmp_path / "root" / files[0].name).stat().st_mode == files[0].stat().st_mode
    on_disk = PublicData(
        name="fashion_mnist", root=str(tmp_path / "other"), download_url=files[0].parent.as_uri()
    )
    assert np.array_equal(public.fashion_mnist(on_disk).train.pixels[:, 0], PIXELS)

    damaged = tmp_path / "root" / files[0].name
    damaged.write_bytes(damaged.read_bytes()[:-9])
    with pytest.raises(UserError, match=f"{files[0].name}: not a whole IDX file"):
        public.fashion_mnist(config)


@pytest.mark.parametrize(("name", "kind"), [("cifar10", datasets.CIFAR10), ("cifar100", datasets.CIFAR100)])
def test_cifar_downloads_unpacks_and_refuses_other_pickles(tmp_path, mirror, monkeypatch, name, kind):
    source = tmp_path / "mirror" / kind.base_folder
    source.mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(256, size=(4, 3072), dtype=np.uint8)

    def published(file, content):
        (source / file).write_bytes(pickle.dumps(content))
        return md5(source / file)

    batch = {"data": pixels, "labels" if name == "cifar10" else "fine_labels": [0, 1, 1, 0]}
    for files in ("train_list", "test_list"):
        monkeypatch.setattr(kind, files, [[file, published(file, batch)] for file, _ in getattr(kind, files)])
    monkeypatch.setitem(
        kind.meta, "md5", published(kind.meta["filename"], {kind.meta["key"]: ["cat", "dog"]})
    )
    with tarfile.open(source.with_name(kind.filename), "w:gz") as archive:
        archive.add(source, kind.base_folder)
    monkeypatch.setattr(kind, "tgz_md5", md5(source.with_name(kind.filename)))

    config = PublicData(name=name, root=str(tmp_path / "root"), download_url=mirror)
    data = public.cifar(config)
    assert (data.classes, data.val.labels.tolist()) == (["cat", "dog"], [0, 1, 1, 0])
    assert np.array_equal(data.val.pixels.flatten(1), pixels)
    (tmp_path / "root" / kind.base_folder / kind.test_list[0][0]).write_bytes(pickle.dumps({}))
    with pytest.raises(UserError, match="damaged"):
        public.cifar(config)
