"""A checkpoint never chooses what code runs: a target in it is called only if the user names it too."""

from collections.abc import Iterable, Iterator
from typing import Any

from trainer.config.model import Distill
from trainer.config.registry import Target, within
from trainer.config.schema import parse
from trainer.runtime import shell
from trainer.runtime.errors import UserError


def named_in(values: Any) -> set[str]:
    """The targets that the user's own overrides name, as `targets=[...]` or as any `_target_`."""
    listed = values.get("targets") or ()
    callbacks = values.get("callbacks")
    bare = [each for each in callbacks if isinstance(each, str)] if isinstance(callbacks, list) else []
    return {*([listed] if isinstance(listed, str) else map(str, listed)), *bare, *_targets(values)}


def _targets(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        if isinstance(value.get("_target_"), str):
            yield value["_target_"]
        value = list(value.values())
    for item in value if isinstance(value, list | tuple) else ():
        yield from _targets(item)


def unnamed(sections: Any, named: set[str]) -> list[Target]:
    return [section for section in within(sections, Target) if section._target_ not in named]


def override(sections: Iterable[Target]) -> str:
    return f"targets=[{','.join(dict.fromkeys(section._target_ for section in sections))}]"


def require_named(sections: Any, named: set[str], file: object) -> None:
    if missing := unnamed(sections, named):
        calls = ", ".join(f"{section._target_} for {section.section}" for section in missing)
        raise UserError(
            f"{file} asks to call {calls}, and a file may not choose what code runs. "
            f"If you trust that code, add {shell.quote(override(within(sections, Target)))}"
        )


def model_target(model: Any, given: str | None, named: set[str]) -> str | None:
    """The factory for a checkpoint's model: `model._target_` if it is given, or its own if that is named."""
    saved = getattr(model, "_target_", None)
    return given or (saved if saved in named else None)


def teacher_of(saved: Distill, given: dict[str, Any]) -> Target | None:
    """A teacher's factory that only the checkpoint names. `given` is the user's own section."""
    if "checkpoint_path" in getattr(saved.model, "args", {}) and not given["model"]:
        raise UserError("distill.model: a checkpoint may not name a file to unpickle. Give that key again.")
    if saved.target in (None, given["target"]):
        return None
    return parse(Target, {"_target_": saved.target}, "distill.target")
