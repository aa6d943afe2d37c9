"""Chooses the folder that a command writes to."""

import secrets
import time
from pathlib import Path

from trainer.errors import UserError, first_line


def holds_a_run(folder: Path) -> bool:
    return any(folder.glob("checkpoints/*.safetensors")) or (folder / "weights.safetensors").exists()


def make(output_dir: str | None, command: str) -> Path:
    """Exactly `output_dir` when it is given, and a new folder under outputs/ otherwise."""
    # The random ending keeps runs apart that start in the same second.
    new = f"outputs/{command}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    folder = Path(new if output_dir is None else output_dir).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=output_dir is not None)
    except OSError as error:
        raise UserError(f"output_dir: cannot make the folder ({first_line(error)}).") from None
    return folder
