"""The server behind `tests.processes`. It imports torch and ampclas once, and starts programs as its forks.

A fork is a real child process, with its own id, signals, files and exit code. The Python programs that a fork
starts in turn, such as ranks and the jobs of a sweep, are forks too. Only Linux forks safely after these
imports, so other systems get new interpreters.
"""

import functools
import gc
import importlib
import json
import os
import pkgutil
import runpy
import signal
import subprocess
import sys
import traceback
from pathlib import Path

_LIBRARIES = ("timm", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.launcher")
_OUR_PACKAGES = ("commands", "diagnosis", "distributed", "engine", "inference")


class ForkingPopen(subprocess.Popen):
    """Popen sets up the files, folder and session. The child then runs the program without an exec."""

    def __init__(self, args, **options):
        if not isinstance(args, str) and args[0] == sys.executable and not options.get("pass_fds"):
            words = [str(word) for word in args[1:]]
            words = words[1:] if words[0] == "-u" else words
            if words[0] in ("-m", "-c") or not words[0].startswith("-"):
                environment = dict(options.get("env") or os.environ)
                options["preexec_fn"] = functools.partial(_run_and_exit, words, environment)
        super().__init__(args, **options)


def _run_and_exit(words, environment):
    code = 1
    try:
        _forget_the_parent(environment)
        _run(words)
        code = 0
    except SystemExit as ending:
        if isinstance(ending.code, str):
            print(ending.code, file=sys.stderr)
        else:
            code = ending.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)


def _forget_the_parent(environment):
    """Do what an exec and the start of an interpreter would do."""
    import numpy as np
    import torch

    # The numbers stay taken, because objects of the parent may still close them.
    null = os.open(os.devnull, os.O_RDWR)
    for number in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
        if number > 2 and number != null:
            os.dup2(null, number, inheritable=False)
    os.environ.clear()
    os.environ.update(environment)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_IGN)
    encoding = environment.get("PYTHONIOENCODING")
    sys.stdin = os.fdopen(0, encoding=encoding, closefd=False)
    sys.stdout = os.fdopen(1, "w", encoding=encoding, closefd=False)
    sys.stderr = os.fdopen(2, "w", buffering=1, encoding=encoding, errors="backslashreplace", closefd=False)
    torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    torch.default_generator.seed()
    np.random.seed()


def _run(words):
    """`words` are what follows `python` on a command line."""
    if words[0] == "-m":
        sys.argv, sys.path[0] = words[1:], str(Path.cwd())
        sys.modules.pop(words[1], None)  # runpy warns of a module that has been imported already.
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    elif words[0] == "-c":
        sys.argv, sys.path[0] = ["-c", *words[2:]], ""
        exec(words[1], {"__name__": "__main__"})
    else:
        sys.argv, sys.path[0] = words, str(Path(words[0]).resolve().parent)
        runpy.run_path(words[0], run_name="__main__")


def _warm_up():
    subprocess.Popen = ForkingPopen  # This comes first, since torchrun imports the class by its name.
    import pytest

    from tests import plotting

    plotting.turn_off(pytest.MonkeyPatch())
    for name in _LIBRARIES:
        importlib.import_module(name)
    for name in _OUR_PACKAGES:
        package = importlib.import_module(f"trainer.{name}")
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    gc.freeze()  # A collection in a fork would copy every page that holds an object.


def serve():
    """Reads lines of JSON. It answers a program to start with its id, and an id with its exit code."""
    if sys.platform == "linux":
        _warm_up()
    children = {}
    for request in map(json.loads, sys.stdin):
        if isinstance(request, int):
            answer = children[request].poll()
        else:
            with Path(request["stdout"]).open("wb") as stdout, Path(request["stderr"]).open("wb") as stderr:
                child = subprocess.Popen(
                    [sys.executable, *request["arguments"]],
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                    cwd=request["cwd"],
                    env=request["environment"],
                    start_new_session=True,
                )
            children[child.pid], answer = child, child.pid
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    serve()
