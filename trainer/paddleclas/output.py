"""Writes a converted config as a short YAML file."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from trainer.paddleclas import report
from trainer.paddleclas.conversion import Conversion
from trainer.runtime import shell
from trainer.runtime.errors import UserError

_WIDTH = 110
# The package line, and the leading slashes in `defaults`, let the file work as `--config-name sub/name` too.
_OPENING = "# @package _global_\n# Imported from the PaddleClas config "


def render(conversion: Conversion, origin: str) -> str:
    notes = report.comments(conversion, _WIDTH)
    if conversion.infer_arguments:
        notes.append(
            f"Its Infer section is: ampclas infer checkpoint=RUN {shell.join(conversion.infer_arguments)}"
        )
    lines = [_OPENING + _printable(origin), *(f"# {_printable(note)}" for note in notes)]
    lines += ["defaults:", "  - /train"]
    lines += [f"  - override /{group}: {name}" for group, name in conversion.draft.changed_choices().items()]
    return "\n".join([*lines, "  - _self_", "", *_block(conversion.draft.differences(), "")]) + "\n"


def is_imported(path: Path) -> bool:
    try:
        with path.open(encoding="utf-8") as file:
            return file.read(len(_OPENING)) == _OPENING
    except (OSError, UnicodeError):
        return False


def make_folder_for(path: Path) -> None:
    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)


def write(path: Path, text: str) -> None:
    with _writing(path):
        path.write_text(text, encoding="utf-8")


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"output: cannot write {path} ({error.strerror}). Choose another place.") from None


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _block(values: dict[str, Any], indent: str) -> Iterator[str]:
    for key, value in values.items():
        if isinstance(value, dict) and not indent:
            yield f"{key}:"
            yield from _block(value, "  ")
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            yield f"{indent}{key}:"
            yield from (f"{indent}  - {_inline(item)}" for item in value)
        else:
            yield f"{indent}{key}: {_inline(value)}"


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_inline(key)}: {_inline(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    if isinstance(value, str):
        if re.fullmatch(r"[A-Za-z_/][\w./-]*", value) and yaml.safe_load(value) == value:
            return value
        escaped = value.replace("${", "\\${")  # OmegaConf would resolve ${...}.
        return json.dumps(escaped, ensure_ascii=not value.isprintable())
    return yaml.safe_dump(value).splitlines()[0]
