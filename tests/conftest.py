import contextlib
import importlib.util
import os

import pytest
import torch
from hypothesis import settings

from trainer.kernels import first_use

HAS_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None

if HAS_TRITON and not HAS_GPU:
    # Triton reads this when kernels are defined, its own included. Only `kernels` below sets it again.
    os.environ["TRITON_INTERPRET"] = "1"
    for module in ("bce", "cross_entropy", "update"):
        importlib.import_module(f"trainer.kernels.{module}_triton")
    del os.environ["TRITON_INTERPRET"]

settings.register_profile("seeded", derandomize=True, max_examples=100, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    if not HAS_GPU:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("gpu")])
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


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


@pytest.fixture(params=["portable", *TRITON])
def loss_device(request):
    with kernels(request.param, AlwaysTrusted()) as device:
        yield device


@pytest.fixture(params=TRITON)
def unchecked_triton_device(request):
    """A device on which no Triton kernel has had its first-use check."""
    with kernels(request.param, {}) as device:
        yield device
