import json
import re
import shlex
import shutil

import timm
from PIL import Image
from timm.models import save_for_hf

from tests.support import ROOT, ampclas
from trainer.commands import cli

PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]


def text_of(page):
    return page.read_text(encoding="utf-8")


def python_in(page):
    return re.findall(r"```python\n(.*?)```", text_of(ROOT / "docs" / page), re.DOTALL)


def anchors_of(page):
    """The anchors that GitHub makes of the page's headings."""
    prose = re.sub(r"```.*?```", "", text_of(page), flags=re.DOTALL)
    headings = re.findall(r"(?m)^#+ (.*)", prose)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return anchor in anchors_of(target) if anchor else target.exists()


def test_the_readme_gets_from_photos_to_a_prediction(tmp_path, monkeypatch, colours):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(colours / "train", "photos")
    Image.open(next(colours.glob("val/red/*.png"))).convert("RGB").save("new.jpg")
    commands = re.findall(r"(?m)^ampclas (\w+ \w+=.*)", text_of(ROOT / "README.md"))
    train, infer, export = (shlex.split(command, comments=True) for command in commands)
    # These keep the run short, and need no download.
    save_for_hf(timm.create_model("test_resnet"), "weights", safe_serialization=True)
    cli.run(train[0], [*train[1:], "model.name=local-dir:weights", "data.image_size=32"])
    cli.run(infer[0], infer[1:])
    cli.run(export[0], export[1:])
    assert list(tmp_path.glob("outputs/export-*/model.onnx"))
    assert (tmp_path / "runs/mine/report.html").is_file()
    [predictions] = tmp_path.glob("outputs/infer-*/predictions.jsonl")
    assert sorted(json.loads(text_of(predictions))["labels"]) == ["blue", "green", "red"]


def test_the_examples_of_the_python_api_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in python_in("python-api.md"):
        exec(example, names)
    assert names["summary"]["status"] == "completed"
    assert names["weights"].keys() == names["model"].state_dict().keys()


def test_the_parts_on_the_extending_page_train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_parts.py").write_text("\n".join(python_in("extending.md")))
    commands = re.findall(r"(?m)^ampclas train (.*my_parts.*)", text_of(ROOT / "docs/extending.md"))
    assert len(commands) == 2
    for index, command in enumerate(commands):
        run = ampclas(
            "train", tmp_path / str(index), *shlex.split(command), "model.width=2", "train.epochs=2"
        )
        assert run.summary["status"] == "completed"
    assert run.summary["stopped_early"]


def test_links_lead_to_a_file_and_a_heading_in_it():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^):]+)\)", text_of(page))]
    assert links
    assert [f"{page.name}: {link}" for page, link in links if not leads_somewhere(page, link)] == []
