"""`python tools/shrink.py OVERRIDES` in a checkout is `ampclas shrink OVERRIDES` once installed."""

import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parent.parent)

from ampclas.__main__ import run

if __name__ == "__main__":
    run("shrink")
