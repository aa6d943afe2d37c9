import ast
import importlib
import inspect
import operator
import re
from pathlib import Path

import pytest

from tests.conftest import HAS_TRITON

LINES = [
    line
    for path in Path(__file__).parent.glob("*.txt")
    for line in path.read_text().splitlines()
    if HAS_TRITON or "triton" not in line.partition(":")[0]
]


def refusal_of(thing, listed):
    """Why a call that the listed arguments allowed would now fail, or bind its values differently."""
    old = ast.parse(f"def f{listed.replace('=', '=None')}: pass").body[0].args
    positional = [each.arg for each in (*old.posonlyargs, *old.args)]
    required = positional[: len(positional) - len(old.defaults)]
    keywords = {each.arg: default for each, default in zip(old.kwonlyargs, old.kw_defaults, strict=True)}
    now = inspect.signature(thing)
    if list(now.parameters)[: len(positional)] != positional:
        return f"its arguments are now {list(now.parameters)}"
    try:
        now.bind(*positional, **keywords)
        now.bind(*required, **{name: 0 for name, default in keywords.items() if default is None})
    except TypeError as error:
        return str(error)
    return None


@pytest.mark.parametrize("module", sorted({line.partition(":")[0] for line in LINES}))
def test_every_released_name_imports_and_takes_its_arguments(module):
    problems = {}
    for name, listed in re.findall(rf"(?m)^{re.escape(module)}:([\w.]+)(.*)", "\n".join(LINES)):
        try:
            thing = operator.attrgetter(name)(importlib.import_module(module))
            problems[name] = listed and refusal_of(thing, listed)
        except AttributeError as error:
            problems[name] = str(error)
    assert problems
    assert {name: problem for name, problem in problems.items() if problem} == {}


@pytest.mark.parametrize("listed", ["(a, c=)", "(a, b=, *, c=)", "(a=, b=)", "(b, a)"])
def test_a_changed_signature_is_noticed(listed):
    assert refusal_of(lambda a, b=1: None, listed)
    assert refusal_of(lambda a, b=1, new=2: None, "(a, b=)") is None
