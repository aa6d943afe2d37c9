import contextlib
import gc
import importlib.util
import os
import re

import numpy as np
import pytest
import torch
from hydra._internal.hydra import Hydra
from PIL import Image

from tests import plotting
from trainer.kernels import first_use
from trainer.kernels.losses import loss_ops
from trainer.reporting import plots
from trainer.runtime import device as hardware

HAS_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None

if HAS_TRITON and not HAS_GPU:
    # Triton reads this when kernels are defined, its own included. Only `kernels` below sets it again.
    os.environ["TRITON_INTERPRET"] = "1"
    for module in ("losses.bce", "losses.cross_entropy", "optimizers.update", "optimizers.bookkeeping"):
        importlib.import_module(f"trainer.kernels.{module}_triton")
    del os.environ["TRITON_INTERPRET"]

if importlib.util.find_spec("hypothesis"):  # The GPU's tests run without it.
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, max_examples=100, deadline=None, database=None)
    settings.load_profile("seeded")


# They start processes, compile, or train many runs.
SLOW = """distributed/ amp/test_graphs amp/test_other_parts kernels/test_gpu_build optim/test_updates
optim/test_any_optimizer data/test_cache data/test_splits data/test_deep_images data/test_files
commands/test_sweep commands/test_systems
commands/test_resume commands/test_train. commands/test_recipes commands/test_diagnose
commands/test_after_training commands/test_own_parts commands/test_run_records commands/test_devices
commands/test_own_trainer commands/test_owners commands/test_auto. commands/test_shrink commands/test_stored
commands/test_wrong_labels commands/test_folds commands/test_study
commands/test_honest_scores data/test_identity commands/test_sequences commands/test_verdicts
evaluation/test_intervals data/test_layouts data/test_published_tables
commands/test_second_device commands/test_callers_settings
commands/test_gpu_path commands/test_python_api paddleclas/test_command test_examples
data/test_tables commands/test_config commands/test_healing commands/test_results
weights/test_checkpoints weights/test_paddleclas weights/test_transformers inference/
""".split()


def pytest_configure(config):
    """xdist would hand out the files with the most tests first, which leaves the slowest for the end."""
    config.option.loadscopereorder = False


def pytest_ignore_collect(collection_path, config):
    """Importing the slow files would take a good part of the quick tests' time."""
    name = collection_path.as_posix().rpartition("/tests/")[2]
    return (config.option.markexpr == "not slow" and name.startswith(tuple(SLOW))) or None


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """`-m gpu` needs only pytest, so it skips a file that imports an extra. Elsewhere that is an error."""
    report = yield
    missing = re.search(r"ModuleNotFoundError: No module named '(\w+)", report.longreprtext)
    if missing and collector.config.option.markexpr == "gpu" and not importlib.util.find_spec(missing[1]):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, f"it needs {missing[1]}")
    return report


def pytest_itemcollected(item):
    if item.nodeid.removeprefix("tests/").startswith(tuple(SLOW)) or "interpreter" in item.name:
        item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """Every full collection of garbage would otherwise walk through all that has been imported."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Only marked tests see a GPU. The others compare results at a CPU's tolerances.

    Unlike a fixture's patches, these also cover the fixtures that several tests share.
    """
    with pytest.MonkeyPatch.context() as patch:
        plotting.turn_off(patch)
        # Hydra composes each config a first time just to see whether it sets hydra.mode, which takes a third
        # of a tiny run. Commands that run in processes of their own still do so.
        patch.setattr(Hydra, "get_mode", lambda self, config_name, overrides: None)
        if not item.get_closest_marker("gpu"):
            patch.setattr(hardware, "accelerator", lambda: None)
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
        elif not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="there is no GPU"))
        return (yield)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def figures(monkeypatch):
    """Plots are drawn, and this holds the figure of each by its file's name."""
    drawn, save = {}, plots._save

    def keep_and_save(figure, path):
        drawn[path.name] = figure
        save(figure, path)

    plotting.turn_on(monkeypatch)
    monkeypatch.setattr(plots, "_save", keep_and_save)
    return drawn


class AlwaysTrusted(dict):
    """Verdicts under which the kernel itself always runs, so that its fallback cannot pass a test for it."""

    def __contains__(self, key):
        return True

    def __missing__(self, key):
        return True

    def get(self, key, default=None):
        return True


# A process runs Triton either compiled or interpreted.
TRITON = [
    pytest.param("gpu", marks=pytest.mark.gpu),
    *(["interpreter"] if HAS_TRITON and not HAS_GPU else []),
]


@contextlib.contextmanager
def kernels(name, verdicts):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(first_use, "verdicts", verdicts)
        if name != "torch":
            patch.setattr(loss_ops, "_FEW_LOGITS", -1)
        if name == "portable":
            patch.setenv("AMPCLAS_KERNELS", "portable")
        if name == "interpreter":
            patch.setenv("TRITON_INTERPRET", "1")
        yield torch.device("cuda" if name == "gpu" else "cpu")


@pytest.fixture(params=["portable", "cpu", *TRITON])
def optimizer_device(request):
    """A device, with each implementation of the optimizers in turn."""
    with kernels(request.param, AlwaysTrusted()) as device:
        yield device


@pytest.fixture(params=["portable", "cpu", "torch", *TRITON])
def loss_device(request):
    """On a CPU, a small cross-entropy goes to torch's own, which only the third leaves in place."""
    with kernels(request.param, AlwaysTrusted()) as device:
        yield device


@pytest.fixture(params=TRITON)
def unchecked_triton_device(request):
    """A device on which no Triton kernel has had its first-use check."""
    with kernels(request.param, {}) as device:
        yield device


def _processors():
    """The kinds whose kernels this processor can run. The stand-in for AMX takes that kind's routes."""
    own, kind = hardware.processor, hardware.Processor
    names = ["neon"] if own.vectors == "neon" else ["sse2", "avx2", "avx512"]
    kinds = {name: kind(name) for name in names[: names.index(own.vectors) + 1]}
    if own.bfloat16:
        kinds |= {"pairs": kind("avx512", True, pairs=True), "amx": kind("avx512", True, amx=True)}
    return kinds


PROCESSORS = _processors()


@contextlib.contextmanager
def acting_as(name):
    """A kernel that fails its first-use check warns, which fails the test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hardware, "processor", PROCESSORS[name])
        patch.setattr(first_use, "verdicts", {})
        yield


@pytest.fixture(params=[name for name in PROCESSORS if name != "amx"])
def processor(request):
    """Each build of the C kernels in turn."""
    with acting_as(request.param):
        yield


COLOURS = {"blue": (30, 30, 220), "green": (30, 220, 30), "red": (220, 30, 30)}


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """Noisy images of three colours and mixed sizes, as class folders and as both kinds of list."""
    root, generator = tmp_path_factory.mktemp("colours"), np.random.default_rng(0)
    for split, count in (("train", 8), ("val", 2)):
        single, multi = [], []
        for label, (name, colour) in enumerate(COLOURS.items()):
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = generator.normal(colour, 30, (24 + index, 32 - index, 3)).clip(0, 255)
                path = f"{split}/{name}/{index}.png"
                Image.fromarray(pixels.astype(np.uint8)).save(root / path)
                single.append(f"{path} {label}\n")
                multi.append(f"{path}\t{int(label == 0)},{int(label > 0)},{index % 2}\n")
        (root / f"{split}_list.txt").write_text("".join(single))
        (root / f"{split}_multi.txt").write_text("".join(multi))
    return root


@pytest.fixture
def on_colours(colours):
    return [
        "data=folder",
        f"data.root={colours}",
        "data.image_size=16",
        "train.batch_size=8",
        "model.width=4",
    ]
