"""Lets our package `trainer` work beside a user's own `trainer.py` or `trainer/` package.

Python keeps one module for each name, and pickled models fix the names of ours. So where a name is taken
twice, `sys.modules` holds the user's module, which gives our code our names and all other code its own.
The user's module runs only if it is asked for. If the user has no `trainer`, nothing here changes anything.
"""

import contextlib
import dis
import importlib
import importlib.util
import inspect
import os
import pkgutil
import sys
import traceback
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

_ROOT = Path(__file__).parent.parent
_OUR_FOLDERS = (f"{_ROOT / 'ampclas'}{os.sep}", f"{_ROOT / 'trainer'}{os.sep}")


class _Pair:
    """One of our modules and the user's module of the same name. Each runs when it is first needed."""

    def __init__(self, our_spec: Any, theirs: ModuleType, theirs_has_run: bool) -> None:
        self.name, self.our_spec = our_spec.name, our_spec
        self.our_path = our_spec.submodule_search_locations or []
        self.our_submodules = {module.name for module in pkgutil.iter_modules(self.our_path)}
        self.ours: ModuleType | None = None
        self.theirs, self.theirs_has_run = theirs, theirs_has_run

    def our_attribute(self, name: str) -> Any:
        if name in self.our_submodules:
            return importlib.import_module(f"{self.name}.{name}")
        if self.ours is None:
            self.ours = importlib.util.module_from_spec(self.our_spec)
            self.our_spec.loader.exec_module(self.ours)
        return getattr(self.ours, name)

    def run_theirs(self) -> None:
        if package := _pairs.get(self.name.rpartition(".")[0]):
            package.run_theirs()
        if not self.theirs_has_run:
            self.theirs_has_run = True
            try:
                vars(self.theirs)["__spec__"].loader.exec_module(self.theirs)
            except BaseException:
                self.theirs_has_run = False  # The next use runs the module again, as a second import would.
                raise


_pairs: dict[str, _Pair] = {}


class _SharedModule(ModuleType):
    """The class of the user's module in a `_Pair`."""

    def __getattribute__(self, name: str) -> Any:
        pair = _pairs[super().__getattribute__("__name__")]
        caller: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
        file, special = caller.f_code.co_filename, name.startswith("__") and name != "__all__"
        if file.startswith(_OUR_FOLDERS):
            if not special:
                return pair.our_attribute(name)
        elif special:
            # Many tools read special names from every module. Only an import statement needs the code run.
            if caller.f_code.co_code[caller.f_lasti] == dis.opmap["IMPORT_NAME"]:
                try:
                    pair.run_theirs()
                except Exception:
                    traceback.print_exc()  # Before 3.13, a plain `import trainer` discards this error.
                    raise
        elif not file.startswith("<frozen importlib"):
            pair.run_theirs()
            with contextlib.suppress(AttributeError):
                return super().__getattribute__(name)
            return pair.our_attribute(name)
        return super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing `trainer.optim` would overwrite the user's global of that name, such as torch's `optim`.
        if name not in _pairs[self.__name__].our_submodules or not isinstance(value, ModuleType):
            super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle sends a plain module by its name, but does not know this class."""
        return importlib.import_module, (self.__name__,)


class _SubmoduleFinder(MetaPathFinder, Loader):
    """Finds our submodules of a shared package, and runs the user's `__init__.py` before their submodules."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, submodule = name.rpartition(".")
        if (pair := _pairs.get(package)) is None:
            return None
        if submodule in pair.our_submodules:
            return PathFinder.find_spec(name, pair.our_path)
        if not pair.theirs_has_run and PathFinder.find_spec(name, path):
            return ModuleSpec(name, self)
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        # `__init__.py` may import this very submodule, which would then run twice if `find_spec` ran it.
        name = placeholder.__name__
        del sys.modules[name]
        _pairs[name.rpartition(".")[0]].run_theirs()
        importlib.import_module(name)


def install() -> None:
    """Share the name `trainer`, if the user has imported a module of that name or could import one."""
    if imported := sys.modules.get("trainer"):
        is_ours = any(_holds_ampclas(Path(folder).parent) for folder in getattr(imported, "__path__", ()))
        their_spec = None if is_ours else imported.__spec__
    else:
        # The empty entry is the working folder, where a `_target_` is also looked for.
        folders = [folder for folder in (*sys.path, "") if not _holds_ampclas(Path(folder))]
        their_spec = PathFinder.find_spec("trainer", folders)
    if their_spec and not _pairs:
        _share(PathFinder.find_spec("trainer", [str(_ROOT)]), their_spec)
        sys.meta_path.insert(0, _SubmoduleFinder())


def _holds_ampclas(folder: Path) -> bool:
    """The `trainer` in such a folder is ours, or that of another checkout."""
    return os.access(folder / "ampclas" / "__init__.py", os.F_OK)


def _share(our_spec: Any, their_spec: ModuleSpec) -> ModuleType:
    """Pair two modules of one name, and then their submodules of one name. Returns the user's module."""
    name = our_spec.name
    theirs = sys.modules.get(name) or importlib.util.module_from_spec(their_spec)
    pair = _pairs[name] = _Pair(our_spec, theirs, theirs_has_run=name in sys.modules)
    namespace, script = vars(theirs), sys.modules["__main__"]
    if not pair.theirs_has_run and _same_file(their_spec.origin, getattr(script, "__file__", None)):
        # Running the user's script a second time would start its training again.
        namespace["__getattr__"], pair.theirs_has_run = script.__getattribute__, True
    their_path = namespace.setdefault("__path__", [])
    theirs.__class__, sys.modules[name] = _SharedModule, theirs
    for submodule in pair.our_submodules:
        if found := PathFinder.find_spec(f"{name}.{submodule}", their_path):
            namespace.setdefault(submodule, _share(PathFinder.find_spec(found.name, pair.our_path), found))
    return theirs


def _same_file(first: str | None, second: str | None) -> bool:
    return bool(first and second and Path(first).resolve() == Path(second).resolve())
