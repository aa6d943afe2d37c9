"""The names that the docs show."""

import importlib
import pkgutil
import re
import subprocess
import sys

import pytest

import ampclas
from tests.support import ROOT

PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md"), *(ROOT / "examples").glob("*.py")]
API_PAGE = (ROOT / "docs/python-api.md").read_text(encoding="utf-8")


def test_importing_ampclas_does_not_import_torch_or_hydra():
    code = "import sys, ampclas; print({'torch', 'hydra'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"


def test_every_dotted_name_in_the_docs_and_examples_imports():
    text = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
    names = set(re.findall(r"(?<![\w/.])(?:ampclas|trainer)(?:\.(?!py\b)[A-Za-z]\w*)+", text))
    assert names >= {f"ampclas.{name}" for name in ampclas.__all__}
    for name in names - {"trainer.MyNet"}:  # That one is the user's own.
        pkgutil.resolve_name(name)


@pytest.mark.parametrize("part", ["amp", "losses", "optim"])
def test_a_part_exports_just_what_the_docs_list_under_both_of_its_names(part):
    listed = re.findall(r"`(\w+)`", re.search(rf"(?m)^\| `ampclas\.{part}` \|(.*)", API_PAGE)[1])
    public, source = getattr(ampclas, part), importlib.import_module(f"trainer.{part}")
    assert public is importlib.import_module(f"ampclas.{part}")
    assert sorted(public.__all__) == sorted(listed)
    assert all(getattr(public, name) is getattr(source, name) for name in listed)
