"""Rewords Hydra's errors as short messages that name the key."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from trainer.commands import CONFIG_DIR
from trainer.runtime.errors import UserError, first_line, suggest


@contextlib.contextmanager
def explained(command: str, arguments: Sequence[str]) -> Iterator[None]:
    for group, _, value in (argument.partition("=") for argument in arguments):
        if value == "null" and group.isidentifier() and (CONFIG_DIR / group).is_dir():
            raise UserError(f"{group}: null is none of its choices. For the default, leave this key out.")
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError) as error:
        raise UserError(explain(error, command, arguments)) from None


def explain(error: BaseException, command: str, arguments: Sequence[str]) -> str:
    text = str(error)
    if found := re.match(r"Could not override '([^']+)'", text):
        group, _, name = found[1].partition(".")
        passes_args = rf"{re.escape(group)}=custom|(?={re.escape(group)}=)optimizer=(timm|lamb|lion|muon)"
        if name and any(re.fullmatch(passes_args, argument) for argument in arguments):
            return f"{found[1]}: unknown key. To pass it on as an argument, write {group}.args.{name}=VALUE."
        return _unknown_key(found[1], command)
    if found := re.search(r"Could not find '(\w+)/([^']+)'", text):
        options = sorted(path.stem for path in (CONFIG_DIR / found[1]).glob("[!_]*.yaml"))
        way_out = f"{suggest(found[2], options)} Choose from {', '.join(options)}."
        return f"{found[1]}: unknown choice {found[2]!r}.{way_out}"
    if found := re.match(r"Interpolation key '([^']+)' not found", text):
        reference = f"${{{found[1]}}}"
        keys = [argument.partition("=")[0] for argument in arguments if reference in argument]
        return f"{keys[0] if keys else 'config'}: {reference} refers to no key."
    if override := getattr(error, "override", None):
        return f"Cannot read {override!r} ({first_line(error)}). Write key=value, with odd text in quotes."
    if text.startswith("Ambiguous value for argument"):
        return f"{first_line(error)}. For a list write [a,b], and for a sweep add -m."
    cause = error.__cause__ or error
    if key := getattr(cause, "full_key", None):
        return f"{key}: {first_line(cause)}."
    return " ".join(text.split("\n\n")[0].split())


def builds_on_train(command: str) -> bool:
    """Whether the command's config is that of `train`, perhaps with more keys."""
    return command == "train" or "train" in _read(CONFIG_DIR / f"{command}.yaml")["defaults"]


def _read(path: Path) -> dict[str, Any]:
    return yaml.safe_load(path.read_text(encoding="utf-8"))


def _unknown_key(key: str, command: str) -> str:
    known, holders = _keys(_read(CONFIG_DIR / f"{command}.yaml"), ""), []
    if builds_on_train(command):
        known += _keys(_read(CONFIG_DIR / "train.yaml"), "")
        for path in sorted(CONFIG_DIR.glob("*/*.yaml")):
            if (group := path.parent.name) != "experiment":
                keys = [group, *_keys(_read(path), f"{group}.")]
                known += keys
                if key in keys and not path.stem.startswith("_"):
                    holders.append(f"{group}={path.stem}")
    elif "checkpoint" in known and key.startswith(("amp.", "data.", "eval.")):
        return "checkpoint: this key is required. Add checkpoint=RUN."
    if holders:
        return f"{key}: this key belongs to {' and '.join(holders)}. Choose that too."
    if key.startswith(("model.args.", "distill.model.")):
        return f"{key}: this key is new to the config, so write +{key}=VALUE."
    if key.startswith("model.") and not suggest(key, set(known) - {"model.args"}, cutoff=0.9):
        return f"{key}: unknown key. To pass it to the model's factory, write +model.args.{key[6:]}=VALUE."
    return f"{key}: unknown key.{suggest(key, set(known), cutoff=0.8) or ' --help lists the keys.'}"


def _keys(section: dict[str, Any], prefix: str) -> list[str]:
    keys = []
    for name, value in section.items():
        if name not in ("defaults", "hydra"):
            keys += [prefix + name, *(_keys(value, f"{prefix}{name}.") if isinstance(value, dict) else ())]
    return keys
