"""A user's own `trainer.py` or `trainer/` package, which has the name of our source package."""

import csv
import os
import subprocess
import sys
import textwrap

import pytest

from tests.support import ROOT, Output, posix_only

TINY = ["train.max_steps=2", "device=cpu"]
NEVER_RUN = "raise SystemExit('The trainer.py of the user was run.')"
PARTS = """
from torch import nn, optim

class MyNet(nn.Sequential):
    def __init__(self, num_classes, in_chans):
        assert optim.__name__ == "torch.optim"
        super().__init__(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * in_chans, num_classes))
"""


def python(folder, files, *arguments):
    """What Python prints in a folder that holds these files, and that comes before ours on its path."""
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("name", ["trainer.py", "trainer/__init__.py"])
def test_importing_ampclas_runs_neither_their_code_nor_torch(tmp_path, name):
    code = "import sys, ampclas; print(ampclas.UserError.__module__, 'torch' in sys.modules)"
    assert python(tmp_path, {name: NEVER_RUN}, "-c", code) == "trainer.runtime.errors False\n"


@pytest.mark.parametrize("imports", ["import ampclas; import trainer", "import trainer; import ampclas"])
def test_their_module_runs_once_and_keeps_every_name(tmp_path, imports):
    theirs = """
        import ampclas
        print("ran")
        runtime = amp = "mine"
        def read():
            return runtime, amp
    """
    script = f"""
        {imports}
        print("imported")
        assert issubclass(ampclas.UserError, ValueError)  # This imports our `trainer.runtime`.
        from trainer import *
        trainer.amp = "changed"
        print(runtime, trainer.runtime, *read(), hasattr(trainer, "missing"))
        import cloudpickle
        assert cloudpickle.loads(cloudpickle.dumps(trainer)) is trainer
    """
    printed = python(tmp_path, {"trainer.py": theirs, "script.py": script}, "script.py")
    assert printed == "ran\nimported\nmine mine mine changed False\n"


@pytest.mark.parametrize(
    "imports", ["import ampclas; import trainer.net", "import trainer.net; import ampclas"]
)
def test_their_package_keeps_its_order_and_the_submodules_that_we_have_too(tmp_path, imports):
    files = {
        "trainer/__init__.py": "print('package'); WIDTH = 3; from .net import Net",
        "trainer/net.py": "print('net'); from . import WIDTH\nclass Net: pass",
        "trainer/runtime/__init__.py": "",
        "trainer/runtime/errors.py": "class UserError(KeyError): pass",
        "trainer/config.py": "model = 'mine'",
        "script.py": f"""
            {imports}
            import pickle
            from trainer.config import model
            from trainer.runtime.errors import UserError
            assert type(pickle.loads(pickle.dumps(trainer.Net()))) is trainer.net.Net
            print(model, trainer.config.model, UserError.__base__, ampclas.UserError.__base__)
        """,
    }
    printed = python(tmp_path, files, "script.py")
    assert printed == "package\nnet\nmine mine <class 'KeyError'> <class 'ValueError'>\n"


def test_an_error_in_their_module_is_shown_and_is_raised_by_each_use(tmp_path):
    script = """
        import contextlib, sys, ampclas
        with contextlib.redirect_stderr(sys.stdout), contextlib.suppress(ZeroDivisionError):
            import trainer
        for _ in range(2):
            try:
                from trainer import WIDTH
            except ZeroDivisionError:
                print("raised")
    """
    printed = python(tmp_path, {"trainer.py": "WIDTH = 1 / 0", "script.py": script}, "script.py")
    assert printed.endswith("ZeroDivisionError: division by zero\nraised\nraised\n")


def test_a_script_named_trainer_runs_once_with_its_own_model_and_spawned_workers(tmp_path, on_colours):
    data = [each for each in on_colours if not each.startswith("model.")]
    overrides = [*data, *TINY, "model=custom", "model._target_=trainer.MyNet", "data.workers=1"]
    script = f"""{PARTS}
import multiprocessing, ampclas
print("The script runs.")
multiprocessing.set_start_method("spawn")
ampclas.train(*{overrides!a}, "output_dir=run")
"""
    assert python(tmp_path, {"trainer.py": script}, "trainer.py").count("The script runs.") == 1
    assert Output(tmp_path / "run").tensors().keys() == {"2.weight", "2.bias"}


@posix_only("ranks need process groups")
def test_ranks_find_their_model_and_their_loss_in_a_package_with_names_of_ours(tmp_path):
    files = {
        "trainer/__init__.py": "",
        "trainer/models.py": PARTS,
        "trainer/losses.py": "def cross_entropy():\n    return lambda logits, targets: logits.sum() * 0 + 7",
    }
    own = ["model=custom", "model._target_=trainer.models.MyNet"]
    own += ["loss=custom", "loss._target_=trainer.losses.cross_entropy"]
    python(tmp_path, files, "-m", "ampclas", "train", *TINY, *own, "distributed.nproc=2", "output_dir=run")
    run = Output(tmp_path / "run")
    assert run.summary["val"]["loss"] == 7
    assert run.tensors().keys() == {"2.weight", "2.bias"}


def test_a_joblib_sweep_does_not_run_their_module(tmp_path):
    sweep = ["-m", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "model.width=2", "output_dir=sweep"]
    python(tmp_path, {"trainer.py": NEVER_RUN}, "-m", "ampclas", "train", *sweep, *TINY)
    with (tmp_path / "sweep/sweep.csv").open() as file:
        assert [row["status"] for row in csv.DictReader(file)] == ["completed"]


def test_a_whole_model_unpickles_and_our_losses_are_ours(tmp_path):
    script = f"""
        import torch
        from ampclas import losses
        saved = torch.load({str(ROOT / "tests/released/2ec40f7.pickle")!a}, weights_only=False)
        loss, arguments, expected = saved["losses"][1]
        assert type(loss) is losses.Distillation
        print(torch.isclose(loss(*arguments), expected).item())
    """
    files = {"trainer/__init__.py": "", "trainer/losses.py": "class Distillation: pass", "script.py": script}
    assert python(tmp_path, files, "script.py") == "True\n"
