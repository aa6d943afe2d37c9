"""Hashes the contents of image files, in parallel, and remembers the hashes for later runs."""

import contextlib
import hashlib
import io
import os
import time
from collections.abc import Iterator
from multiprocessing.pool import ThreadPool
from pathlib import Path

import filelock
import numpy as np
from PIL import Image

from trainer.data.decoding import files
from trainer.data.sources import FileImages
from trainer.runtime import limits, storage
from trainer.runtime.errors import UserError
from trainer.runtime.files import replacing
from trainer.runtime.progress import progress_bar

NO_MARK = 0
_LOSSLESS = (".png", ".bmp")
# Decoding takes far longer than reading, so pixels are hashed only in a set that is within both limits.
_MOST_DECODED_FILES = 20_000
_MOST_DECODED_BYTES = 500 * 2**20
_FILES_IN_A_TASK = 256
_LEAST_AGE_NS = 2 * 10**9  # A file this young could change again within one tick of its file system's clock.
_JPEG_START = b"\xff\xd8"
_JPEG_METADATA = {bytes([0xFF, kind]) for kind in (*range(0xE0, 0xF0), 0xFE)}

# One file. `stamp` changes whenever the file does, and `decoded` says whether `pixels` has been tried.
_ENTRY = np.dtype([("path", "u8"), ("stamp", "u8"), ("bytes", "u8"), ("pixels", "u8"), ("decoded", "?")])


def mark(value: str | bytes | memoryview) -> int:
    """A hash of 64 bits that is the same on every machine."""
    data = value.encode("utf-8", "surrogateescape") if isinstance(value, str) else value
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


def marks_of(images: FileImages) -> np.ndarray:
    """For each image, the mark of its file's bytes and that of its pixels. Either may be NO_MARK."""
    entries, sizes, is_settled = _stamped(images)
    lossless = np.fromiter((name.lower().endswith(_LOSSLESS) for name in images.names), bool, len(images))
    if lossless.sum() <= _MOST_DECODED_FILES and sizes[lossless].sum() <= _MOST_DECODED_BYTES:
        entries["decoded"] = lossless
    cache = storage.cache_folder() / "hashes" / f"{mark(images.root):016x}.npy"
    with _alone_with(cache):
        known = _read_cache(cache)
        missing = np.flatnonzero(~_copy_known(known, entries) & (sizes > 0))
        _hash_files(images, entries, missing)
        if len(learnt := entries[missing[is_settled[missing] & (entries["bytes"][missing] != NO_MARK)]]):
            _write_cache(cache, np.concatenate([learnt, known]))
    return np.stack([entries["bytes"], entries["pixels"]], axis=1)


def _stamped(images: FileImages) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Entries without hashes, the files' sizes, and whether each file is old enough to be remembered."""
    latest = time.time_ns() - _LEAST_AGE_NS

    def look(path: str) -> tuple[int, int, int, bool]:
        try:
            status = os.stat(path)  # noqa: PTH116
        except OSError:  # The loader reports the file.
            return mark(path), NO_MARK, 0, False
        stamp = mark(f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")
        return mark(path), stamp, status.st_size, status.st_mtime_ns < latest

    found = np.fromiter(map(look, map(images.path, range(len(images)))), (np.uint64, 4), len(images))
    entries = np.zeros(len(images), _ENTRY)
    entries["path"], entries["stamp"] = found[:, 0], found[:, 1]
    return entries, found[:, 2].copy(), found[:, 3].astype(bool)


def _copy_known(known: np.ndarray, entries: np.ndarray) -> np.ndarray:
    """Fills in the entries that the cache has, and says which those are. `known` is sorted by path."""
    if not len(known):
        return np.zeros(len(entries), bool)
    nearest = known[np.searchsorted(known["path"], entries["path"]).clip(max=len(known) - 1)]
    is_known = (nearest["path"] == entries["path"]) & (nearest["stamp"] == entries["stamp"])
    is_known &= nearest["decoded"] | ~entries["decoded"]
    entries["bytes"][is_known] = nearest["bytes"][is_known]
    wants_pixels = (
        is_known & entries["decoded"]
    )  # A result must not depend on what the cache happens to hold.
    entries["pixels"][wants_pixels] = nearest["pixels"][wants_pixels]
    return is_known


def _hash_files(images: FileImages, entries: np.ndarray, rows: np.ndarray) -> None:
    def hash_some(some: np.ndarray) -> int:
        for row in some.tolist():
            hashes = _hash_file(images.path(row), entries["decoded"][row])
            entries["bytes"][row], entries["pixels"][row] = hashes
        return len(some)

    if not len(rows):
        return
    tasks = np.array_split(rows, 1 + len(rows) // _FILES_IN_A_TASK)
    progress = progress_bar(None, "Hashing images", len(rows), unit="image", delay=1)
    with ThreadPool(limits.cores()) as pool, progress:
        for count in pool.imap_unordered(hash_some, tasks):
            progress.update(count)


def _hash_file(path: str, decode: bool) -> tuple[int, int]:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            content = file.readall()
    except OSError:
        return NO_MARK, NO_MARK
    return mark(_without_metadata(content)), _mark_of_pixels(content) if decode else NO_MARK


def _without_metadata(content: bytes) -> memoryview:
    """Photo managers rewrite a JPEG's tags and leave its picture alone."""
    start = len(_JPEG_START) if content.startswith(_JPEG_START) else 0
    while start and content[start : start + 2] in _JPEG_METADATA:
        start += 2 + int.from_bytes(content[start + 2 : start + 4], "big")
    return memoryview(content)[start if start < len(content) else 0 :]


def _mark_of_pixels(content: bytes) -> int:
    """The same for each lossless way of saving an 8-bit picture."""
    with contextlib.suppress(Exception), Image.open(io.BytesIO(content), formats=("PNG", "BMP")) as image:
        if not files.is_deep(image) and files.pages(image) == 1:
            return mark(str(image.size).encode() + image.convert("RGBA").tobytes())
    return NO_MARK


@contextlib.contextmanager
def _alone_with(cache: Path) -> Iterator[None]:
    """Ranks and a sweep's jobs start together. One of them reads the images, and the others its cache."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            held.enter_context(filelock.FileLock(cache.with_suffix(".lock"), fallback_to_soft=False))
        yield


def _read_cache(path: Path) -> np.ndarray:
    try:
        return np.load(path).astype(_ENTRY, casting="no")
    except (OSError, ValueError, EOFError, TypeError):
        return np.zeros(0, _ENTRY)


def _write_cache(path: Path, entries: np.ndarray) -> None:
    """Keeps the first entry of each path. A cache that cannot be written only costs time."""
    with contextlib.suppress(UserError), replacing(path, cached=True) as scratch, scratch.open("wb") as file:
        np.save(file, entries[np.unique(entries["path"], return_index=True)[1]])
