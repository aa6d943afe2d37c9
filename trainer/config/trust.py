"""A checkpoint never chooses what code runs: a target in it is called only if the user names it too."""

import dataclasses
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.config.model import CustomModel, Distill, LibraryModel, ModelConfig
from trainer.config.registry import Target, within
from trainer.config.schema import parse
from trainer.runtime import shell
from trainer.runtime.errors import UserError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trust:
    """The import paths that the user has `named`. `factory` builds a custom model, in place of its own."""

    named: frozenset[str] = frozenset()
    factory: str | None = None
    factory_key: str = "model._target_"

    @classmethod
    def of(cls, values: dict[str, Any]) -> "Trust":
        """From the user's overrides, which name code in `targets=[...]`, `callbacks` or any `_target_`."""
        listed = values.get("targets") or ()
        named = {listed} if isinstance(listed, str) else set(map(str, listed))
        if isinstance(callbacks := values.get("callbacks"), list):
            named |= {each for each in callbacks if isinstance(each, str)}
        model = values.get("model")
        factory = model.get("_target_") if isinstance(model, dict) else None
        return cls(frozenset({*named, *_targets(values)}), factory)

    def unnamed(self, sections: Any) -> list[Target]:
        return [section for section in within(sections, Target) if section._target_ not in self.named]

    def allowed(self, sections: Any) -> list[Target]:
        """The sections whose code may be called."""
        return [
            section
            for section in within(sections, Target)
            if section._target_ in self.named or (self.factory and section.section == "model")
        ]

    def require(self, sections: Any, file: Path) -> None:
        if missing := self.unnamed(sections):
            calls = ", ".join(f"{section._target_} for {section.section}" for section in missing)
            raise UserError(
                f"{file} asks to call {calls}, and a file may not choose what code runs. "
                f"If you trust that code, add {shell.quote(override(within(sections, Target)))}"
            )

    def model_config(self, saved: ModelConfig, file: Path) -> ModelConfig:
        """The model section of a checkpoint `file`, made safe to build."""
        if isinstance(saved, CustomModel):
            if self.factory is None and saved._target_ not in self.named:
                raise UserError(
                    f"{file} was built by {saved._target_}, and a file may not choose what code runs. "
                    f"If you trust that function, add {self.factory_key}={saved._target_}"
                )
            return dataclasses.replace(saved, _target_=self.factory or saved._target_)
        if self.factory is not None:
            log.warning(f"{self.factory_key} has no effect: {file} holds no custom model.")
        # The weights are in the checkpoint, which may not have further files fetched or unpickled.
        return saved.without_args("pretrained", "checkpoint_path")


def _targets(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        if isinstance(value.get("_target_"), str):
            yield value["_target_"]
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _targets(item)


def override(sections: Iterable[Target]) -> str:
    """The override that allows these sections' code to run."""
    return f"targets=[{','.join(dict.fromkeys(section._target_ for section in sections))}]"


def teacher_of(saved: Distill, given: dict[str, Any]) -> Target | None:
    """A teacher's factory that only the checkpoint names. `given` is the user's own section."""
    names_a_file = isinstance(saved.model, LibraryModel) and "checkpoint_path" in saved.model.args
    if names_a_file and not given["model"]:
        raise UserError("distill.model: a checkpoint may not name a file to unpickle. Give that key again.")
    if saved.target in (None, given["target"]):
        return None
    return parse(Target, {"_target_": saved.target}, "distill.target")
