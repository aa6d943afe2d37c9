"""Runs a notebook in a real kernel, and reads what its cells show."""

import json
import os
import re

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support import ROOT, posix_only

CELLS = {
    "setup": """
import os, signal
from pathlib import Path
import pandas as pd
import ampclas

paths = sorted(Path(os.environ["PHOTOS"]).glob("train/*/*.png"))
frame = pd.DataFrame({"path": paths, "label": [path.parent.name for path in paths]})

class Grey:
    def __call__(self, image):
        Path(f"worker-{os.getpid()}").touch()
        return image.convert("L").convert("RGB")

class Interrupt:
    def on_log(self, run, record):
        if record["step"] == 1:
            os.killpg(0, signal.SIGINT)  # as Jupyter's button does

small = {"data.image_size": 16, "model.width": 2, "train": {"epochs": 2, "batch_size": 8, "log_every": 1}}
steps = [{"name": "custom", "_target_": Grey}, {"name": "resize"}]
small |= {"data.workers": 1, "data.train_transforms": steps}
print(os.getpid())
""",
    "first": "first = ampclas.train(small, table=frame)",
    "second": "second = ampclas.train(small, 'seed=1', table=frame)",
    "interrupted": "ampclas.train(small, 'output_dir=cut', {'callbacks': [Interrupt]}, table=frame)",
    "resumed": "resumed = ampclas.train(small, 'output_dir=cut', 'resume=auto', table=frame)",
    "others": """
scores, both = ampclas.evaluate(first), ampclas.compare(first, second)
found = ampclas.check_data(small, table=frame)
""",
}

pytestmark = posix_only("the notebook interrupts its process group")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("notebook")


@pytest.fixture(scope="module")
def outputs(folder, colours):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code) for code in CELLS.values()])
    variables = {"PHOTOS": str(colours), "PYTHONPATH": str(ROOT), "IPYTHONDIR": str(folder / "ipython")}
    # Under pytest, ipykernel would not show what other processes and C code print.
    inherited = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    client = NotebookClient(notebook, timeout=600, allow_error_names=["KeyboardInterrupt"])
    client.execute(cwd=folder, env=inherited | variables)
    nbformat.write(notebook, folder / "shown.ipynb")  # to open when a test fails
    return {name: cell.outputs for name, cell in zip(CELLS, notebook.cells, strict=True)}


def printed(outputs):
    return "".join(each.text for each in outputs if each.output_type == "stream")


def bars(outputs):
    shown = (each.data["text/plain"] for each in outputs if each.output_type == "display_data")
    return list(filter(None, shown))


@pytest.mark.parametrize("cell", ["first", "second"])
def test_training_shows_one_bar_and_each_line_once(outputs, cell):
    [bar] = bars(outputs[cell])
    assert re.match(r"epoch 2: 100%.* 6/6 .*loss", bar)
    lines = printed(outputs[cell]).splitlines()
    assert len(lines) == len(set(lines))
    assert [line[:12] for line in lines if line.startswith("epoch")] == ["epoch 1  val", "epoch 2  val"]


def test_nothing_is_red_or_redrawn_as_text(outputs):
    for cell in outputs.values():
        assert not [each for each in cell if each.get("name") == "stderr"]
        assert not re.search("[\r\x1b]", printed(cell))
    assert not bars(outputs["others"])
    assert printed(outputs["others"]).count("Results are in") == 2


def test_a_class_from_a_cell_runs_in_loader_workers(outputs, folder):
    assert {path.name for path in folder.glob("worker-*")} - {f"worker-{printed(outputs['setup']).strip()}"}


def test_interrupting_the_kernel_saves_the_run(outputs, folder):
    assert outputs["interrupted"][-1].ename == "KeyboardInterrupt"
    assert re.search(r"Step [12] is saved", printed(outputs["interrupted"]))
    assert " 6/6 " in bars(outputs["resumed"])[0]
    assert json.loads((folder / "cut/summary.json").read_bytes())["status"] == "completed"
