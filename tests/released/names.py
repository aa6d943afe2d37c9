"""Lists the public names of a checkout, with their arguments: `python tests/released/names.py CHECKOUT`.

The list of each release is kept beside this file. In it, `name=` is an argument with a default.
"""

import ast
import enum
import importlib
import inspect
import sys
from pathlib import Path


def arguments(thing):
    if type(thing).__module__.startswith("triton."):  # Device code, which only its launcher calls.
        return ""
    if isinstance(thing, enum.EnumMeta):  # Its arguments are Python's, and change with Python's version.
        return ""
    try:
        parameters = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return ""
    bare = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else None)
        for each in parameters
        if not each.name.startswith("_") or each.name == "_target_" or each.default is each.empty
    ]
    return str(inspect.Signature(bare)).replace("=None", "=")


def _defined_in(body):
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name, node
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            for target in getattr(node, "targets", None) or [node.target]:
                yield from ((each.id, node) for each in ast.walk(target) if isinstance(each, ast.Name))
        elif isinstance(node, ast.ImportFrom):
            yield from ((each.name, node) for each in node.names if each.asname == each.name)


def _listed(checkout):
    for path in sorted(
        path for package in ("ampclas", "trainer") for path in (checkout / package).rglob("*.py")
    ):
        dotted = ".".join(path.relative_to(checkout).with_suffix("").parts).removesuffix(".__init__")
        module = importlib.import_module(dotted)
        nodes = dict.fromkeys(getattr(module, "__all__", ())) | dict(
            _defined_in(ast.parse(path.read_text()).body)
        )
        for name, node in nodes.items():
            if name.startswith("_"):
                continue
            thing = getattr(module, name)
            is_called = isinstance(node, ast.FunctionDef | ast.ClassDef)
            yield f"{dotted}:{name}{arguments(thing) if is_called else ''}"
            for member, inner in _defined_in(node.body if isinstance(node, ast.ClassDef) else ()):
                if isinstance(inner, ast.FunctionDef) and (member == "__call__" or member[0] != "_"):
                    yield f"{dotted}:{name}.{member}{arguments(getattr(thing, member))}"


if __name__ == "__main__":
    sys.path[0] = sys.argv[1]
    print("\n".join(_listed(Path(sys.argv[1]))))
