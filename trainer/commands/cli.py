"""The `ampclas` command and the scripts in tools/: Hydra composes the config, and a command takes it."""

import contextlib
import importlib
import importlib.metadata
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from trainer.commands import config_files, hydra_errors, sweep
from trainer.runtime.errors import UserError, exhausted, first_line

COMMANDS = {
    "train": "train a classifier; with -m, a sweep",
    "eval": "score a checkpoint, at any precision",
    "infer": "classify image files and folders",
    "export": "write a checkpoint as ONNX or torch.export",
    "diagnose": "find what overflows in 16 bits, and the overrides that cure it",
    "import_paddleclas": "convert PaddleClas configs",
}

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel holds the configs inside the package, and a checkout beside it.
CONFIG_DIR = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def main() -> None:
    command = sys.argv[1] if len(sys.argv) > 1 else ""
    if command in COMMANDS:
        run(command, sys.argv[2:])
    elif command == "--version":
        print(f"ampclas {importlib.metadata.version('ampclas')}")
    else:
        listing = "".join(f"\n  {name:19}{purpose}" for name, purpose in COMMANDS.items())
        usage = f"usage: ampclas COMMAND [key=value ...]\n{listing}\n\nampclas COMMAND --help lists its keys."
        if command not in ("-h", "--help"):
            sys.exit(usage)
        print(usage)


def run(command: str, arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if command == "import_paddleclas":  # Its -o overrides are PaddleClas's, which Hydra would refuse.
        with exit_on_user_error(), _as_command_line(list(arguments), arguments):
            importlib.import_module(f"trainer.commands.{command}").main(arguments)
        return
    from_checkpoint = any(argument.startswith("checkpoint=") for argument in arguments)
    typed, arguments = arguments, [for_hydra(command, argument, from_checkpoint) for argument in arguments]
    config_files.install()

    def task(config: DictConfig) -> float | None:
        with exit_on_user_error(command):
            return _run_job(command, config)

    explained = hydra_errors.explained(command, arguments, CONFIG_DIR)
    with exit_on_user_error(command), _as_command_line(arguments, typed), explained:
        hydra.main(config_path=str(CONFIG_DIR), config_name=command, version_base="1.3")(task)()


@contextlib.contextmanager
def exit_on_user_error(command: str = "train") -> Iterator[None]:
    try:
        yield
    except UserError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except Exception as error:
        batch_size = {"eval": "eval.batch_size", "infer": "batch_size"}.get(command, "train.batch_size")
        if explained := exhausted(
            error, f"Lower {batch_size} or data.image_size, or choose a smaller model."
        ):
            sys.exit(f"Error: {explained}")
        if isinstance(error, OSError) and error.filename:
            sys.exit(f"Error: {error.filename}: {error.strerror}.")
        raise


@contextlib.contextmanager
def _as_command_line(arguments: list[str], typed: Sequence[str]) -> Iterator[None]:
    argv, sys.argv = sys.argv, [sys.argv[0], *arguments]
    # Hydra then raises its errors instead of printing them.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    os.environ["AMPCLAS_STARTED_BY"] = argv[0]  # The jobs of a sweep inherit these.
    os.environ["AMPCLAS_ARGUMENTS"] = json.dumps(list(typed))
    try:
        yield
    finally:
        sys.argv = argv
        os.environ.pop("AMPCLAS_ARGUMENTS", None)


def for_hydra(command: str, argument: str, from_checkpoint: bool) -> str:
    key, equals, value = argument.partition("=")
    if not equals or argument.startswith("-"):
        return argument
    # Hydra's grammar refuses bare paths with brackets, equals signs or letters outside ASCII.
    if (
        re.search(r"[^\x00-\x7f]|[=&'#;!~]|[\s/][^(]*\(", value)
        and not re.match(r"""["'\[{]""", value)
        and "," not in value
    ):
        value = '"' + value.replace('"', '\\"') + '"'
    if command == "train" and key.lstrip("+") == "train.profile":
        key = "profile"
    if command in ("eval", "infer", "export") and re.fullmatch(r"\+*data", key):
        key = "data.name"
    of_checkpoint = command != "train" and from_checkpoint and re.match(r"(?!hydra\.)\w+\.", key)
    if of_checkpoint or re.match(r"(data|model|loss|optimizer|schedule)\.args\.", key):
        key = f"++{key}"  # Hydra cannot know which keys a checkpoint or a target has. They are checked later.
    return f"{key}={value}"


def _run_job(command: str, config: DictConfig) -> float | None:
    state = HydraConfig.get()
    overrides, folder = list(state.overrides.task), Path(state.runtime.output_dir)
    sweeping = state.mode is RunMode.MULTIRUN
    try:
        values = plain_values(config)
    except UserError as error:
        if not sweeping:
            raise
        print(f"Error in job {state.job.num}: {error}", file=sys.stderr)
        return sweep.record({"status": "failed", "error": str(error)}, overrides, folder, state.job.num)
    if command == "diagnose":
        values["overridden"] = [override.partition("=")[0].lstrip("+~") for override in overrides]
    if sweeping:
        return sweep.run_job(command, values, overrides, folder, state.job.num, str(state.sweep.dir))
    if values.get("output_dir") is None and folder != Path.cwd():
        values["output_dir"] = str(folder)  # The user set hydra.run.dir.
    importlib.import_module(f"trainer.commands.{command}").main(values)
    return None


def plain_values(config: DictConfig) -> dict[str, Any]:
    try:
        values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise UserError(f"{error.full_key}: this key is required. Add {error.full_key}=VALUE.") from None
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {first_line(error)}.") from None
    return values
