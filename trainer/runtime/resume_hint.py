"""The command that a stopped run prints. It is apart from errors.py, which must not import Hydra."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from trainer.runtime import shell, slurm
from trainer.runtime.errors import command_line, running_command
from trainer.runtime.literals import for_override

_WHOLE = "AMPCLAS_CONTINUED_DIR"  # It is in the environment, so that ranks see it.


@contextlib.contextmanager
def leading_to(folder: Path) -> Iterator[None]:
    """The runs in the block are parts of the one in `folder`, which is the one to continue."""
    os.environ[_WHOLE] = str(folder)
    try:
        yield
    finally:
        del os.environ[_WHOLE]


def how_to_go_on(folder: Path) -> str:
    folder = Path(os.environ.get(_WHOLE, folder))
    if command := resume_command(folder):
        return f"To go on, run:\n  {command}"
    place = shell.quote(f"output_dir={for_override(str(folder))}")
    return f"To go on, repeat the command with {place} resume=auto"


def resume_command(folder: Path) -> str | None:
    """The command line that started this run, changed to continue it. None if ours did not start it."""
    if "AMPCLAS_ARGUMENTS" not in os.environ or {"TORCHELASTIC_RUN_ID", slurm.STEP} & set(os.environ):
        return None
    arguments = json.loads(os.environ["AMPCLAS_ARGUMENTS"])
    kept = [
        each for each in arguments if not re.match(r"\+*(resume|output_dir|hydra\.(run|sweep)\.dir)=", each)
    ]
    folder = Path(os.environ.get("AMPCLAS_SWEEP_DIR") or folder)
    place = for_override(str(folder))
    # Hydra takes its overrides only as one unbroken run of arguments.
    end = 1 + max((index for index, each in enumerate(kept) if re.match(r"[^-].*=", each)), default=-1)
    return command_line(running_command(), [*kept[:end], f"output_dir={place}", "resume=auto", *kept[end:]])
