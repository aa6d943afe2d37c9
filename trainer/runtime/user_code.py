"""Imports and calls what a `_target_` names, and reports its failures under the key that named it."""

import contextlib
import importlib
import inspect
import os
import pickle
import pkgutil
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from trainer.runtime.errors import UserError, first_line, is_out_of_memory

_ROOT = Path(__file__).parents[2]
# How the file names of the frames that a user need not see start, and how they end.
_OURS = (f"{_ROOT / 'trainer'}{os.sep}", f"{_ROOT / 'ampclas'}{os.sep}", "<frozen ", importlib.__file__)
_PLUMBING = (contextlib.__file__, pkgutil.__file__, str(Path("torch", "nn", "modules", "module.py")))


class TargetError(UserError):
    """A user's own part failed. Unlike most of a user's mistakes, it may show on one rank alone."""


def own_traceback(error: BaseException) -> str:
    """A line break and the traceback without our frames, or an empty string if no frame is left."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [
        frame
        for frame in report.stack
        if not (frame.filename.startswith(_OURS) or frame.filename.endswith(_PLUMBING))
    ]
    return "\n" + "".join(report.format()).rstrip() if report.stack or isinstance(error, SyntaxError) else ""


@dataclass(frozen=True)
class UserCode:
    """The function or class that the dotted name `target` names, under the config key `key`."""

    key: str
    target: str

    def error(self, problem: str) -> TargetError:
        return TargetError(f"{self.key}: {self.target} {problem}")

    def wrong_result(self, result: object, expected: str) -> TargetError:
        shape = f" of shape {list(result.shape)}" if hasattr(result, "shape") else ""
        return self.error(f"returned {type(result).__name__}{shape}, not {expected}.")

    @contextlib.contextmanager
    def running(self, when: str = "") -> Iterator[None]:
        """Turn an error in the block into a `TargetError` that shows the user's own frames."""
        try:
            yield
        except (Exception, SystemExit) as error:
            if isinstance(error, TargetError) or is_out_of_memory(error):
                raise
            what = f"{type(error).__name__} {when}".rstrip()
            raise self.error(f"raised {what}: {first_line(error)}{own_traceback(error)}") from error

    def find(self) -> Callable[..., Any]:
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        importlib.invalidate_caches()  # A notebook may have written the file a moment ago.
        try:
            found = _resolve(self.target)
        except (Exception, SystemExit) as error:
            raise TargetError(
                f"{self.key}: cannot import {self.target} ({first_line(error)}).{own_traceback(error)}"
            ) from error
        if not callable(found):
            raise self.error(f"is a {type(found).__name__}, not a function or a class.")
        return found

    def accepts(self, name: str, by_name_only: bool = False) -> bool:
        parameters = inspect.signature(self.find()).parameters
        open_ended = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        return name in parameters or (open_ended and not by_name_only)

    def require_arguments(self, positional: int, named: dict[str, Any]) -> None:
        factory = self.find()
        try:
            inspect.signature(factory).bind(*[None] * positional, **named)
        except (TypeError, ValueError) as error:
            listed = ", ".join(["..."] * positional + list(named))
            raise TargetError(f"{self.key}: cannot call {self.target}({listed}): {error}.") from None

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        self.require_arguments(len(positional), named)
        with self.running():
            return self.find()(*positional, **named)

    def for_a_worker(self, build: Callable[..., Any], *arguments: Any) -> tuple[Any, ...]:
        """For `__reduce__`: calls `build` in a spawned process, where this target can then be found.

        Such a process does not run the user's script or notebook, so a target from there is sent along.
        """
        module, *names = re.split("[.:]", self.target)
        definitions = {names[0]: getattr(sys.modules[module], names[0])} if module == "__main__" else {}
        try:
            sent = cloudpickle.dumps(definitions)
        except (pickle.PicklingError, TypeError, RuntimeError) as error:
            raise self.error(
                f"cannot be sent to a loader worker ({first_line(error)}). "
                "Move it to a module of its own, or set data.workers=0."
            ) from None
        return _build_in_a_worker, (sent, build, arguments)


def _build_in_a_worker(sent: bytes, build: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    for name, definition in pickle.loads(sent).items():
        vars(sys.modules["__main__"]).setdefault(name, definition)
    return build(*arguments)


def _resolve(target: str) -> Any:
    try:
        return pkgutil.resolve_name(target)
    except AttributeError as error:
        if not hasattr(error.obj, "__path__"):
            raise
        module = f"{error.obj.__name__}.{error.name}"  # type: ignore[attr-defined]
    # `resolve_name` takes a module that fails to import for a missing attribute. This raises the reason.
    importlib.import_module(module)
    return pkgutil.resolve_name(target)
