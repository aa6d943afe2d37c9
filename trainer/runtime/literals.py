"""Keeps paths and other plain text as typed, where Hydra or YAML would read a number or a reference."""

import re
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.types import Quote, QuotedString

from trainer.runtime import environment, shell

# The keys whose values are plain text, each by the last part of its name.
TEXT_KEYS = frozenset(
    """output_dir resume checkpoint input root val_root test_root train_list val_list test_list class_names
    cache pretrained suffix delimiter tag_separator dir thresholds""".split()
)
MAPPING_KEYS = ("where", "label_map")  # Their keys may be any text, so config/mappings.py reads them.
_WORDS = ("null", "true", "false")
_SWITCHES = ("cache", "pretrained", "thresholds")  # These keys take true and false too.
_REFERENCE = re.compile(r"(\\*)\$\{")


def without_references(text: str) -> str:
    """The text with each `${` escaped, so that OmegaConf reads no reference there."""
    return _REFERENCE.sub(lambda found: found[1] * 2 + "\\${", text)


def quoted(text: str) -> str:
    """Text in Hydra's quotes, of the kind that the shell's own quotes can hold without escapes."""
    return QuotedString(text, Quote.single if shell.ON_WINDOWS else Quote.double).with_quotes()


def for_override(text: str) -> str:
    """What to write after `key=` so that the key gets exactly this text."""
    plain = re.fullmatch(r"[\w/.-]+", text, re.ASCII) and re.match(r"[/A-Za-z]|\.+[/A-Za-z]", text)
    is_word = text.lower() in (*_WORDS, "inf", "nan")
    return text if plain and not is_word else quoted(without_references(text))


def as_typed(key: str, value: str, sweeping: bool) -> str:
    """An override's value, quoted if its key takes text that Hydra's grammar would change or refuse."""
    name = key.rpartition(".")[2]
    keeps_its_meaning = value.lower() in (_WORDS if name in _SWITCHES else _WORDS[:1])
    is_plain = not keeps_its_meaning and not re.match(r"""["']|$""", value)
    if key == "data.class_pattern" and is_plain:
        return for_override(value)
    if key == "data.exclude" and is_plain and not re.search(r"""["']|\],\[|\$\{|^\[\]$""", value):
        globs = value[1:-1] if re.fullmatch(r"\[.*\]", value) else value
        return f"[{','.join(for_override(each.strip()) for each in globs.split(','))}]"
    if key.removeprefix("data.") in MAPPING_KEYS and is_plain and not (sweeping and "},{" in value):
        return quoted(value)
    if name not in TEXT_KEYS or ".args." in key or keeps_its_meaning:
        return value
    if name == "input" and re.fullmatch(r"""\[[^"'\[\]$]+\]""", value):
        return f"[{_each_as_typed(key, value[1:-1])}]"
    if re.match(r"""["']|$|\[.*\]$|{.*}$""", value):  # It is quoted, empty, a list or a mapping.
        return value
    if sweeping and re.match(r"(choice|glob|range|sort|shuffle)\(", value):
        return value
    if sweeping and "," in value and name not in ("output_dir", "dir") and not re.search(r"\$\{|^,$", value):
        return _each_as_typed(key, value)
    # Backslashes and `${` are Hydra's escapes and references, unless a path of that very name exists.
    if _takes_backslashes(key):
        if "${" not in value or _exists(value[: value.rfind("}") + 1]):
            return for_override(value)
        return quoted(_REFERENCE.sub(lambda found: found[1] * 2 + "${", value))
    special = list(re.finditer(r"(\\[ ,=:()\[\]{}]|\$\{)[^/]*", value))
    if special and not _exists(value[: special[-1].end()]):
        return value if "\\" in value or "${" not in value else quoted(value)
    return for_override(value)


def _takes_backslashes(key: str) -> bool:
    """In a path on Windows, a backslash ends a folder's name and escapes nothing."""
    return shell.ON_WINDOWS and key.rpartition(".")[2] not in ("delimiter", "tag_separator")


def _each_as_typed(key: str, values: str) -> str:
    comma = "," if _takes_backslashes(key) else r"(?<!\\),"
    return ",".join(as_typed(key, each.strip(), False) for each in re.split(comma, values))


def _exists(path: str) -> bool:
    try:
        return Path(path).expanduser().exists()
    except (OSError, RuntimeError):
        return False


def with_text_quoted(text: str) -> str:
    """YAML in which `root: 2023_11` is that folder, and not the number 202311."""
    spans, key = [], None
    for token in yaml.scan(text, yaml.SafeLoader):
        if isinstance(token, yaml.ScalarToken):
            if key in TEXT_KEYS and token.plain and re.fullmatch(r"[-+.\d][\w.:+-]*", token.value):
                assert token.start_mark and token.end_mark  # The scanner gives every token its place.
                spans.append((token.start_mark.index, token.end_mark.index))
            key = token.value
        elif not isinstance(token, yaml.ValueToken):
            key = None
    for start, end in reversed(spans):
        text = f"{text[:start]}'{text[start:end]}'{text[end:]}"
    return text


def escaped(value: Any) -> Any:
    """A config, as it must be written to be read back the same. References to variables stay as they are."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(escaped, value))
    if not isinstance(value, str):
        return value
    texts = (each.text for each in environment.references() if value.startswith(each.text))
    reference = max(texts, key=len, default="")
    return reference + without_references(value.removeprefix(reference))
