"""Keeps absolute paths and the values of environment variables out of the files that users hand on.

A path becomes `<path HASH>`. The run's folder has a file that maps each hash back, and the user's cache
folder has the same, for a checkpoint that was copied elsewhere. A variable's value becomes
`<env INTERPOLATION>`, which is resolved again only with the user's leave.
"""

import contextlib
import hashlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from omegaconf.errors import OmegaConfBaseException

from trainer.config import references, stored_table
from trainer.config.references import DATA_PATH_KEY, PATH_KEY, rewritten
from trainer.config.registry import Target, within
from trainer.config.schema import parse, to_plain
from trainer.config.train import TrainConfig
from trainer.runtime import environment
from trainer.runtime.errors import UserError, log_once
from trainer.runtime.files import replacing, to_json
from trainer.runtime.storage import cache_folder

PATHS_FILE = ".ampclas-paths.json"
_ENV_FORM = "<env {}>"
_ENV = re.compile(r"<env (.*)>(.*)", re.DOTALL)  # the interpolation, and the rest of a path
_PATH = re.compile(r"<path ([0-9a-f]{16})>")
# From where an absolute path of any system starts, alone or as in sqlite:////home/me/runs.db, to the end.
_ABSOLUTE = re.compile(
    r"""(?: ^ | (?<=[\s=:,;'"]) )
    (?: (?:///)? [A-Za-z]: (?!//) [\\/] | (?: / | ///+ | ^// ) [^\s/] | \\\\[\w?] ) .*""",
    re.VERBOSE | re.DOTALL,
)
# Besides the keys of `PATH_KEY`, these may hold a path. Elsewhere, such text is a pattern or a class's name.
_OPEN_ENDED_KEY = re.compile(r"(distill\.)?model\.|.*\.args\.")

# What reading the data or the teacher again depends on. The model's own weights are in the checkpoint.
_NEEDED_KEY = re.compile(
    rf"{DATA_PATH_KEY.pattern}|data\.args\..*|distill\.(checkpoint|unlabelled|model\.pretrained)"
)


class Hider:
    """Gives values as they may be shipped. `paths` gathers the path behind each placeholder."""

    def __init__(self) -> None:
        self.paths: dict[str, str] = {}
        self._interpolations: set[str] = set()

    def config(self, config: TrainConfig) -> dict[str, Any]:
        plain = to_plain(config) | {"output_dir": None, "resume": None}
        root = plain["data"].get("root")

        def change(key: str, value: Any) -> Any:
            if isinstance(value, str) and (found := _ENV.fullmatch(value)):
                if any(each.text == found[1] for each in environment.references()):
                    self._interpolations.add(found[1])
            elif key == "data.train_list" and (name := stored_table.name_in(value)):
                return f"{self._without_paths(str(Path(value).parent))}/{name}"
            elif isinstance(value, str) and root and DATA_PATH_KEY.fullmatch(key):
                if not Path(value).is_relative_to(root):
                    return self._without_paths(value)
                return "/".join([self._without_paths(root), *Path(value).relative_to(root).parts])
            elif PATH_KEY.fullmatch(key) or _OPEN_ENDED_KEY.match(key):
                hidden = self._without_paths(value)
                return value if hidden == value else hidden
            return value

        return rewritten(references.as_written(plain, config, _ENV_FORM), change)

    def state(self, state: Any) -> Any:
        """For the state of users' own parts, which may repeat their arguments."""
        for value, interpolation in environment.secrets().items():
            state = _with_text_replaced(state, value, _ENV_FORM.format(interpolation))
        return self._without_paths(state)

    def _without_paths(self, value: Any) -> Any:
        return _each_text(value, lambda text: _ABSOLUTE.sub(self._placeholder, text))

    def _placeholder(self, path: re.Match[str]) -> str:
        placeholder = f"<path {_hash(path[0])}>"
        self.paths[placeholder] = path[0]
        return placeholder

    def remember(self, folder: Path) -> None:
        """Records the paths in the run's `folder` and in the cache, and in the cache the interpolations."""
        known = _paths_in(folder)
        if not self.paths.keys() <= known.keys():
            with replacing(folder / PATHS_FILE) as scratch:
                scratch.write_text(to_json(self.paths | known, indent=2), encoding="utf-8")
        own = [each for each in environment.references() if each.text in self._interpolations]
        for text in (*self.paths.values(), *(f"{each.key}={each.text}" for each in own)):
            with contextlib.suppress(UserError, OSError):  # The cache folder may be read-only.
                if not (entry := _cached(_hash(text))).exists():
                    with replacing(entry, cached=True) as scratch:
                        scratch.write_text(json.dumps(text), encoding="utf-8")


def as_shipped(config: TrainConfig) -> TrainConfig:
    """The config with its placeholders, for the files of an export."""
    return parse(TrainConfig, Hider().config(config))


def restored_config(saved: dict[str, Any], folder: Path) -> TrainConfig:
    """With the paths that are known here, and the values that this user's own commands have asked for."""
    known = _paths_in(folder)

    def change(key: str, value: Any) -> Any:
        if isinstance(value, str) and (found := _ENV.fullmatch(value)):
            restored = _asked_for(key, found)
        elif isinstance(value, str) or key.endswith("model.definition"):
            restored = _with_paths(value, known)
        else:
            return value
        if key == "data.cache" and _is_placeholder(restored):
            return True  # The default folder does as well.
        is_data_path = DATA_PATH_KEY.fullmatch(key) and _is_placeholder(value)
        return str(Path(restored)) if is_data_path else restored  # with the separators of this system

    values = rewritten(saved, change)
    if table := stored_table.found_again(values["data"], folder):
        values["data"]["train_list"] = table
    return parse(TrainConfig, values)


def restored_state(state: Any, folder: Path) -> Any:
    state = _with_paths(state, _paths_in(folder))
    for value, interpolation in environment.secrets().items():
        state = _with_text_replaced(state, _ENV_FORM.format(interpolation), value)
    return state


def _asked_for(key: str, found: re.Match[str]) -> Any:
    """The value, if this command reads it for that key too, or an earlier one read it for such a path."""
    text, rest = found.groups()

    def whole(value: Any) -> Any:
        start = Path(value).expanduser().resolve() if DATA_PATH_KEY.fullmatch(key) else value
        return f"{start}{rest}" if PATH_KEY.fullmatch(key) else value

    for each in environment.references():
        if each.text == text and references.may_fill(each, key):
            return whole(each.value)
    for source in (key, "data.root") if DATA_PATH_KEY.fullmatch(key) else (key,):
        if PATH_KEY.fullmatch(key) and _remembered(_hash(f"{source}={text}")):
            with contextlib.suppress(OmegaConfBaseException):
                return whole(references.resolve(source, text))
    return found[0]


def with_environment(config: TrainConfig, trusted: list[Target]) -> TrainConfig:
    """The arguments of the `trusted` sections get their values from the variables that are set."""
    arguments = tuple(f"{target.section}.args." for target in trusted)

    def change(key: str, value: Any) -> Any:
        if key.startswith(arguments) and isinstance(value, str) and (found := _ENV.fullmatch(value)):
            with contextlib.suppress(OmegaConfBaseException):
                return references.resolve(key, found[1])
        return value

    return parse(TrainConfig, rewritten(to_plain(config), change))


def check_arguments(sections: Any, file: Path) -> None:
    """Call it before the code in these sections is run. That code may have no need of a missing path."""
    for target in within(sections, Target):
        for key, value in _placeholders(target.args, f"{target.section}.args").items():
            if found := _ENV.fullmatch(value):
                raise UserError(f"{key}: {file} does not hold this value. Set the variable in {found[1]}.")
            log_once(
                f"{key}: {file} does not hold this path, so the code gets {value}. If it needs the path, "
                f"map that text to it in the JSON file {PATHS_FILE}, in the run's folder or beside the file."
            )


def missing(section: Any, key: str, file: Path) -> str:
    """A sentence that names the keys of this `section` of a config that have yet to be given, or nothing."""
    found = _placeholders(to_plain(section), key)
    # A list that lies below the root is found again once the root is given.
    root = "".join(re.findall("<.*>", found.get("data.root", "")))
    keys = [
        name
        for name, value in found.items()
        if _NEEDED_KEY.fullmatch(name) and (name == "data.root" or _is_placeholder(value.replace(root, "")))
    ]
    overrides = " ".join(f"{name}=..." for name in keys)
    return f"{file} holds no paths or secrets, and these are not known here. Add {overrides}" if keys else ""


def _placeholders(values: Any, key: str) -> dict[str, str]:
    found = {}

    def note(name: str, value: Any) -> Any:
        if _is_placeholder(value):
            found[name] = value
        return value

    rewritten(values, note, key)
    return found


def _is_placeholder(value: Any) -> bool:
    return isinstance(value, str) and bool(_PATH.search(value) or _ENV.search(value))


def _with_paths(value: Any, known: dict[str, str]) -> Any:
    def path(found: re.Match[str]) -> str:
        return str(known.get(found[0]) or _remembered(found[1]) or found[0])

    return _each_text(value, lambda text: _PATH.sub(path, text))


def _with_text_replaced(value: Any, old: str, new: str) -> Any:
    return _each_text(value, lambda text: text.replace(old, new))


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of plain values, with `change` applied to each text, also to those that are keys."""
    if isinstance(value, dict):
        return {_each_text(name, change): _each_text(item, change) for name, item in value.items()}
    if isinstance(value, list):
        return [_each_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _hash(text: str) -> str:
    return hashlib.sha256(json.dumps(text).encode()).hexdigest()[:16]


def _cached(name: str) -> Path:
    return cache_folder() / "paths" / name


def _remembered(name: str) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        return json.loads(_cached(name).read_bytes())
    return None


def _paths_in(folder: Path) -> dict[str, str]:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / PATHS_FILE).read_bytes()))
    return {}
