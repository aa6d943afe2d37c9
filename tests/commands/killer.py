"""Runs `train` again and again with resume=auto, and kills it at seeded moments until it finishes.

Each attempt is a fork, which saves starting up every time. It prints the saved step after each kill.
"""

import os
import random
import signal
import sys
import time
from pathlib import Path

from trainer.commands import cli
from trainer.engine import rank  # noqa: F401
from trainer.kernels import building
from trainer.runs import checkpoint
from trainer.runtime import device as hardware


def lines_in(path):
    return path.read_bytes().count(b'"train"') if path.exists() else 0


def main(seed, folder, overrides):
    building.load("optimizers/update_cpu", hardware.processor, None)
    moments, step = random.Random(seed), 0
    while True:
        child = os.fork()
        if not child:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            cli.run("train", [*overrides, f"output_dir={folder}", "resume=auto"])
            os._exit(0)
        goal, during_save = step + moments.randint(2, 9), moments.random() < 0.5
        while (lines := lines_in(folder / "metrics.jsonl")) < goal or (
            during_save and not any(folder.glob("checkpoints/.*"))
        ):
            if (ended := os.waitpid(child, os.WNOHANG))[0]:
                return os.waitstatus_to_exitcode(ended[1])
            time.sleep(0.005 if lines < goal else 0.0002)  # A save is soon over.
        time.sleep(0 if during_save else moments.uniform(0, 0.03))
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        step = checkpoint.load(str(folder), "resume", "last", checkpoint.SECTIONS).state["steps"]
        print(step, flush=True)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]))
