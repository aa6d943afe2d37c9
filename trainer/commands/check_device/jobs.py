"""The list of checks and timings, and what each of them can come to."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["passed", "failed", "skipped", "timeout"]


class CheckFailedError(Exception):
    """The device gave a wrong result. The message says which."""


class NotApplicableError(Exception):
    """The check cannot run on this machine. The message says why."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise CheckFailedError(problem)


@dataclass(frozen=True)
class Job:
    """`function`, in a module of this package, takes a device and the `arguments`, and returns a detail.

    A timing's function yields its rows instead.
    """

    name: str
    function: str
    needs: Sequence[str] = ()  # what the machine must have, in the words of machine.py
    arguments: dict[str, Any] = field(default_factory=dict)
    least_seconds: float = 0  # With less time left it would come to no result, so it is not started.

    @property
    def is_timing(self) -> bool:
        return self.name.startswith("time_")


@dataclass
class Outcome:
    """A job's process saves this after each row. `status` stays None until the job has ended."""

    status: Status | None = None
    detail: str = ""
    timings: list[dict[str, Any]] = field(default_factory=list)
    machine: dict[str, Any] = field(default_factory=dict)


PROBE = Job("device", "machine:facts")
# The longest come first, so that the others run beside them.
CHECKS = [
    Job("compile", "runs:compiled", ["compiler"]),
    Job("kernels_layers", "kernels:layers"),
    Job("kernels_losses", "kernels:losses"),
    Job("kernels_optimizers", "kernels:optimizers"),
    Job("levels", "runs:levels"),
    Job("two_ranks", "runs:two_ranks", ["ranks"]),
    Job("skipped_step", "runs:skipped_step"),
    Job("heal", "runs:heal"),
    Job("resume", "runs:resume"),
    Job("cuda_graphs", "runs:cuda_graphs", ["graphs"]),
    Job("out_of_memory", "runs:out_of_memory", ["memory cap"]),
]
MODELS = {"resnet50": "resnet50", "vit_b": "vit_base_patch16_224"}  # and timm's names for them


def timings(default_dtype: str, batch_size: int | None, on_cpu: bool = False) -> list[Job]:
    """The quickest and the most needed come first, since the time may run out."""
    dtypes = sorted(("bfloat16", "float16"), key=lambda dtype: dtype != default_dtype)
    least_seconds = {"eager": 15, "compiled": 180 if on_cpu else 45}
    return [
        Job(
            f"time_{short}_{mode}_{dtype}",
            "timing:rows",
            [dtype, "compiler"] if mode == "compiled" else [dtype],
            {"model": model, "dtype": dtype, "compiled": mode == "compiled", "batch_size": batch_size},
            least_seconds[mode],
        )
        for mode in ("eager", "compiled")
        for dtype in dtypes
        for short, model in MODELS.items()
    ]
