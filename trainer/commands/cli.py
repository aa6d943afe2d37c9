"""The `ampclas` command and the scripts in tools/: Hydra composes the config, and a command takes it."""

import contextlib
import importlib.metadata
import io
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

from trainer import commands
from trainer.commands import CONFIG_DIR, Command, Origin, config_files, hydra_errors, sweep
from trainer.compat import hydra_private
from trainer.config import references
from trainer.runtime import environment, literals, shell
from trainer.runtime.errors import UserError, exhausted, first_line


def main() -> None:
    command = sys.argv[1] if len(sys.argv) > 1 else ""
    if commands.find(command):
        run(command, sys.argv[2:])
    elif command == "--version":
        print(f"ampclas {importlib.metadata.version('ampclas')}")
    else:
        listing = "".join(f"\n  {name:19}{each.purpose}" for name, each in commands.every().items())
        usage = f"usage: ampclas COMMAND [key=value ...]\n{listing}\n\nampclas COMMAND --help lists its keys."
        if command not in ("-h", "--help"):
            sys.exit(usage)
        print(usage)


def run(command: str, arguments: Sequence[str] | None = None) -> None:
    # cmd.exe passes on the single quotes that other shells remove. No override starts with one.
    arguments = [
        re.sub(r"^'(.*=.*)'$", r"\1", each) for each in (sys.argv[1:] if arguments is None else arguments)
    ]
    if not _about(command).uses_hydra:
        with exit_on_user_error(), _as_command_line(command, list(arguments), arguments):
            commands.module_of(command).main(arguments)
        return
    typed, arguments = arguments, all_for_hydra(command, arguments)
    config_files.install()
    hydra_private.mend_argument_parser()

    def task(config: DictConfig) -> float | None:
        with exit_on_user_error(command), environment.recording():
            return _run_job(command, config)

    explained = hydra_errors.explained(command, arguments)
    with exit_on_user_error(command), _as_command_line(command, arguments, typed), explained:
        hydra.main(config_path=str(CONFIG_DIR), config_name=command, version_base="1.3")(task)()


def _about(command: str) -> Command:
    return commands.module_of(command).COMMAND


@contextlib.contextmanager
def exit_on_user_error(command: str = "train") -> Iterator[None]:
    """Surrounds the work of a command's process, so that it ends with a message and an exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe's encoding may lack some letters of a name. Python treats stderr in this way already.
        sys.stdout.reconfigure(errors="backslashreplace")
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
        if explained := as_user_error(error, command):
            sys.exit(f"Error: {explained}")
        raise


def as_user_error(error: Exception, command: str) -> UserError | None:
    """For a lack of memory or of disk space, and for a file that cannot be used."""
    advice = f"Lower {_about(command).batch_size_key} or data.image_size, or choose a smaller model."
    if explained := exhausted(error, advice):
        return explained
    if isinstance(error, OSError) and error.filename:
        return UserError(f"{error.filename}: {error.strerror}.")
    return None


@contextlib.contextmanager
def _as_command_line(command: str, arguments: list[str], typed: Sequence[str]) -> Iterator[None]:
    argv, sys.argv = sys.argv, [sys.argv[0], *arguments]
    # Hydra then raises its errors instead of printing them.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    os.environ["AMPCLAS_STARTED_BY"] = argv[0]  # The jobs of a sweep inherit these.
    os.environ["AMPCLAS_COMMAND"] = command
    os.environ["AMPCLAS_ARGUMENTS"] = json.dumps(list(typed))
    try:
        yield
    finally:
        sys.argv = argv
        os.environ.pop("AMPCLAS_ARGUMENTS", None)
        os.environ.pop("AMPCLAS_COMMAND", None)


def all_for_hydra(command: str, arguments: Sequence[str]) -> list[str]:
    """The arguments as people type them, quoted and prefixed so that Hydra reads what was meant."""
    from_checkpoint = names_a_run(command, arguments)
    sweeping = any(re.fullmatch("-m|--multirun|hydra.mode=MULTIRUN", argument) for argument in arguments)
    return [_for_hydra(command, argument, from_checkpoint, sweeping) for argument in arguments]


def names_a_run(command: str, arguments: Sequence[str]) -> bool:
    return any(re.match(f"{_about(command).run_key}=(?!(null|auto)$)", each) for each in arguments)


def _for_hydra(command: str, argument: str, from_checkpoint: bool, sweeping: bool) -> str:
    key, equals, value = argument.partition("=")
    if not equals or argument.startswith("-"):
        return argument
    if key in _about(command).path_lists and not re.search("[\"']", value):
        paths = value[1:-1] if re.fullmatch(r"\[.*\]", value) else value
        return f"{key}=[{','.join(literals.for_override(path.strip()) for path in paths.split(','))}]"
    value = literals.as_typed(key.lstrip("+"), value, sweeping)
    # Hydra's grammar refuses bare paths with brackets, equals signs or letters outside ASCII.
    refused = re.search(r"[^\x00-\x7f]|[=&'#;!~]|[\s/][^(]*\(", value)
    windows_path = shell.ON_WINDOWS and re.search(r"[\w:.]\\|\\\\", value) and "${" not in value
    if (refused or windows_path) and not re.match(r"""["'\[{]""", value) and "," not in value:
        value = literals.quoted(value)
    if key.lstrip("+") == "data" and not hydra_errors.builds_on_train(command):
        key = "data.name"  # Only a training config has `data` as a group to choose from.
    of_checkpoint = from_checkpoint and re.match(r"(?!hydra\.)\w+\.", key)
    # A config file of the user's builds on train's, so it lacks the keys that another command adds.
    if (
        of_checkpoint
        or key in _about(command).added_keys
        or re.match(r"(data|model|loss|optimizer|schedule)\.args\.", key)
    ):
        key = f"++{key}"  # Hydra cannot know which keys a checkpoint or a target has. They are checked later.
    return f"{key}={value}"


def _run_job(command: str, config: DictConfig) -> float | None:
    state = HydraConfig.get()
    # As they were typed: read one by one, they would have the values of environment variables.
    overrides: Any = OmegaConf.to_container(state.overrides.task)
    folder = Path(state.runtime.output_dir)
    sweeping = state.mode is RunMode.MULTIRUN
    try:
        values = plain_values(config)
    except UserError as error:
        if not sweeping:
            raise
        print(f"Error in job {state.job.num}: {error}", file=sys.stderr)
        return sweep.record({"status": "failed", "error": str(error)}, overrides, folder, state.job.num)
    if with_origin := _about(command).with_origin:
        folders = [Path(source.path) for source in state.runtime.config_sources if source.schema == "file"]
        values = with_origin(values, Origin(overridden_keys(overrides), str(state.job.config_name), folders))
    if sweeping:
        return sweep.run_job(command, values, overrides, folder, state.job.num, str(state.sweep.dir))
    if values.get("output_dir") is None and folder != Path.cwd():
        values["output_dir"] = str(folder)  # The user set hydra.run.dir.
    commands.module_of(command).main(values)
    return None


def overridden_keys(overrides: Sequence[str]) -> list[str]:
    return [override.partition("=")[0].lstrip("+~") for override in overrides]


def plain_values(config: DictConfig) -> dict[str, Any]:
    try:
        values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise UserError(f"{error.full_key}: this key is required. Add {error.full_key}=VALUE.") from None
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {first_line(error)}.") from None
    references.record(config)
    return values
