"""Carries over the weights that a config names. Nothing is downloaded."""

import re
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from trainer.models.paddleclas import catalogue
from trainer.paddleclas.ledger import Section

# Keys that choose among the published files, and what each puts into the file's name.
_VARIANTS = {
    "use_ssld": "_ssld",
    "use_imagenet22k_pretrained": "_22k",
    "use_imagenet22kto1k_pretrained": "_22kto1k",
}
_DOWNLOADS = "~/.paddleclas/weights"


def named_by(section: Section, architecture: str) -> str | None:
    """The path or address of a model's weights. None means no weights, and "" that none are published."""
    given = section.get("pretrained", bool | str, False)
    if given is not True or not catalogue.is_exact(architecture):
        for key in _VARIANTS:
            section.no_effect(key, "it chooses among PaddleClas's published weights, and none are taken")
        return "" if given is True else given or None
    address = catalogue.address(architecture) or ""
    for key, infix in _VARIANTS.items():
        if section.get(key, bool):
            address = re.sub(f"({'|'.join(_VARIANTS.values())})?_pretrained", f"{infix}_pretrained", address)
    return address


def file_name(address: str) -> str:
    return PurePosixPath(urlsplit(address).path).name


def with_suffix(given: str) -> str:
    """PaddleClas lets a path, but not an address, leave out `.pdparams`."""
    return given if "://" in given or given.endswith(".pdparams") else f"{given}.pdparams"


def local_file(section: Section, key: str, given: str) -> str | None:
    """The file for a path, or PaddleClas's download of an address. None if there is no such download."""
    if given.startswith(("http://", "https://")):
        downloaded = Path(_DOWNLOADS, file_name(given))
        if not downloaded.expanduser().is_file():
            return None
        section.notice(key, f"PaddleClas has downloaded these weights to {downloaded}, which is used")
        return str(downloaded)
    path = with_suffix(given)
    if not Path(path).expanduser().is_file():
        section.notice(key, f"there is no file {path} here. Training will need it")
    return path
