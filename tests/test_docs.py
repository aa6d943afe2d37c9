import re
import shlex

from tests.support import ROOT, ampclas

PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]


def python_in(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)


def test_the_examples_of_the_python_api_run(tmp_path, monkeypatch, unrendered):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in python_in("python-api.md"):
        exec(example, names)
    assert names["summary"]["status"] == "completed"
    assert names["weights"].keys() == names["model"].state_dict().keys()


def test_the_parts_on_the_extending_page_train(tmp_path, monkeypatch, unrendered):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_parts.py").write_text("\n".join(python_in("extending.md")))
    commands = re.findall(
        r"(?m)^python tools/train.py (.*my_parts.*)", (ROOT / "docs/extending.md").read_text(encoding="utf-8")
    )
    assert len(commands) == 2
    for index, command in enumerate(commands):
        run = ampclas(
            "train", tmp_path / str(index), *shlex.split(command), "model.width=2", "train.epochs=2"
        )
        assert run.summary["status"] == "completed"
    assert run.summary["stopped_early"]


def test_links_lead_somewhere():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text(encoding="utf-8"))
    ]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []
