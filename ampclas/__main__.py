"""The `ampclas` command. It enters here, so that a user's own `trainer.py` cannot hide our package.

The scripts in tools/ call `run`, and configs/_hydra.yaml names `Report`.
"""

from trainer.commands.cli import main, run
from trainer.commands.sweep import Report

__all__ = ["Report", "main", "run"]

if __name__ == "__main__":
    main()
