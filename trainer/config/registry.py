"""What the choices of a section have in common. Defining a subclass is all that registers one."""

import copy
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

from trainer.runtime.user_code import UserCode

T = TypeVar("T")


class Part:
    """A loss, optimizer, schedule, transform, data set or model, as a frozen dataclass of its keys.

    Its first field is a `Literal` of the names that choose it. Its `build` imports what it needs, so that
    a config loads without torch.
    """

    def idle_keys(self) -> Iterator[tuple[str, str]]:
        """The names of keys that have no effect beside the others, with the reason."""
        yield from ()


@dataclass(frozen=True, kw_only=True)
class WithArgs:
    """A section that passes `args` on. As is usual with Hydra, an unknown key of the section joins `args`."""

    args: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Target(WithArgs):
    """A section that names the user's own code."""

    _target_: str
    section: ClassVar[str] = ""  # Parsing sets the exact place, such as callbacks[1].

    @property
    def code(self) -> UserCode:
        return UserCode(f"{self.section}._target_", self._target_)

    def arguments(self, **offered: Any) -> dict[str, Any]:
        """The `offered` values that the target accepts, and a copy of `args`, which wins over them."""
        taken = {name: value for name, value in offered.items() if self.code.accepts(name)}
        return taken | copy.deepcopy(self.args)

    def check_target(self) -> None:
        """Raise unless the target can be imported and accepts its arguments. The target is not called."""
        self.code.require_arguments(0, self.args)


def subclasses(kind: Any) -> list[type]:
    found = (each for child in kind.__subclasses__() for each in (child, *subclasses(child)))
    return list(dict.fromkeys(found))


def within(value: Any, kind: type[T]) -> Iterator[T]:
    """The sections of that kind in a config, or in any part of one."""
    if isinstance(value, kind):
        yield value
    if dataclasses.is_dataclass(value):
        value = [getattr(value, each.name) for each in dataclasses.fields(value)]
    for item in value if isinstance(value, tuple | list) else ():
        yield from within(item, kind)
