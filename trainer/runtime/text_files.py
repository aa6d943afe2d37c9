"""Opens text as editors and spreadsheets save it."""

import codecs
from pathlib import Path
from typing import TextIO


def open_text(path: Path, encoding: str | None = None) -> TextIO:
    """The default is UTF-8, or UTF-16 with a byte-order mark. Reading may raise UnicodeError."""
    if encoding:
        return path.open(encoding=encoding)
    with path.open("rb") as file:
        wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return path.open(encoding="utf-16" if wide else "utf-8-sig")


def not_text(path: Path) -> str:
    return f"{path}: this is not UTF-8 text, or UTF-16 with a byte-order mark. Save it as UTF-8."
