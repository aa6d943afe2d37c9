"""`ampclas import_paddleclas`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trainer.commands import CONFIG_DIR, Command
from trainer.paddleclas import output, report, source
from trainer.paddleclas.conversion import Conversion, convert
from trainer.paddleclas.models import Replacement, replacement_named
from trainer.reporting.logs import logging_to_console
from trainer.runs.results import Results
from trainer.runtime import shell
from trainer.runtime.errors import UserError, command_line, suggest

# Its -o overrides are PaddleClas's, which Hydra would refuse.
COMMAND = Command("convert PaddleClas configs", uses_hydra=False)

USAGE = """\
usage: ampclas import_paddleclas input=FILE.yaml output=DIR/NAME.yaml [-o Key.sub=value ...]
       ampclas import_paddleclas input=FOLDER output=DIR

Converts PaddleClas training configs, for: ampclas train --config-dir DIR --config-name NAME

  input=PATH        a config, or a folder that is searched for them
  output=PATH       the file to write, or the folder
  -o Key.sub=value  an override of the source, as PaddleClas takes it; may be repeated
  model=NAME        a replacement model, such as timm:resnet50 or paddleclas:ResNet50.
                    In a folder, it is for the architectures that have no counterpart
  teacher=RUN       for distillation: a run of ours to replace the config's teacher
  overwrite=true    replace files that this command did not write
  --all             list every key, the converted ones too; for a folder, each config's report

docs/paddleclas.md has the table of keys."""

_KEYS = ("input", "output", "model", "model.name", "teacher", "overwrite")
_SUFFIXES = (".yaml", ".yml")


@dataclass
class _Request:
    input: Path
    output: Path
    overrides: list[str]
    replacement: Replacement | None
    teacher: str | None
    overwrite: bool
    every_key: bool


def main(arguments: Sequence[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print(USAGE)
        return
    request = _parse(arguments)
    (_import_folder if request.input.is_dir() else _import_file)(request)


def _parse(arguments: Sequence[str]) -> _Request:
    given, overrides, rest = {}, [], iter(each for each in arguments if each != "--all")
    for argument in rest:
        key, equals, value = argument.partition("=")
        if argument in ("-o", "--override"):
            overrides.append(next(rest, ""))
        elif key == "--override" or argument.startswith("-o"):
            overrides.append(value if key == "--override" else argument[2:].removeprefix("="))
        elif key in _KEYS and value:
            given[key] = value
        elif equals and key[:1].isupper():
            raise UserError(f"{argument}: put -o before an override of the PaddleClas config.")
        elif equals and key not in _KEYS:
            raise UserError(f"{key}: unknown key.{suggest(key, _KEYS) or ' --help lists the keys.'}")
        else:
            raise UserError(f"{argument}: expected key=value, as in input=FILE.yaml output=DIR/NAME.yaml.")
    for override in overrides:
        source.split_override(override)
    for key in ("input", "output"):
        if key not in given:
            raise UserError(f"{key}: this key is required. Give input=FILE.yaml output=DIR/NAME.yaml.")
    if (overwrite := given.get("overwrite", "false").lower()) not in ("true", "false"):
        raise UserError(f"overwrite: expected true or false, got {given['overwrite']!r}.")
    origin, target = (Path(os.path.expanduser(given[key])) for key in ("input", "output"))  # noqa: PTH111
    if not origin.exists():
        raise UserError(f"input: {origin} does not exist.")
    # `model=timm model.name=NAME` is how train names a model.
    model = ":".join(given[key] for key in ("model", "model.name") if key in given)
    return _Request(
        input=origin,
        output=target,
        overrides=overrides,
        replacement=replacement_named(model, CONFIG_DIR, origin.is_dir()) if model else None,
        teacher=given.get("teacher"),
        overwrite=overwrite == "true",
        every_key="--all" in arguments,
    )


def _convert(path: Path, request: _Request) -> Conversion:
    return convert(source.read(path, request.overrides), CONFIG_DIR, request.replacement, request.teacher)


def _write(conversion: Conversion, origin: Path, target: Path, request: _Request) -> None:
    if target.exists() and not output.is_imported(target):
        if target.samefile(origin):
            raise UserError(f"output: {target} is the input. Choose another place.")
        if not request.overwrite:
            raise UserError(f"output: {target} exists. Choose another name, or add overwrite=true.")
    overrides = [part for override in request.overrides for part in ("-o", override)]
    text = output.render(conversion, shell.join([origin.name, *overrides]))
    output.make_folder_for(target)
    if request.overwrite and not output.is_imported(target):
        target.unlink(missing_ok=True)
    with logging_to_console(), Results("import_paddleclas", str(target.parent), [target.name]).writing():
        output.write(target, text)


def _is_built_in(name: Path) -> bool:
    """Whether a built-in config has this name. Hydra would find that config instead of the user's file."""
    return (CONFIG_DIR / name).is_file()


def _import_file(request: _Request) -> None:
    target = request.output
    if target.is_dir() or not target.suffix:
        target /= _free_name(Path(request.input.name), set())
    if target.suffix != ".yaml":
        raise UserError(f"output: Hydra reads only .yaml files. Use {target.with_suffix('.yaml')}.")
    if _is_built_in(Path(target.name)):
        raise UserError(
            f"output: --config-name {target.stem} would find our own {target.name}. "
            f"Choose another name, such as {_free_name(Path(target.name), set())}."
        )
    conversion = _convert(request.input, request)
    if conversion.with_fate("refused"):
        raise UserError(f"{request.input} does not convert:\n{report.refusal(conversion)}")
    verb = "Replaced" if target.exists() else "Wrote"
    _write(conversion, request.input, target, request)
    print(report.describe(conversion, request.every_key))
    name = target.name if target.stem.endswith(".yaml") else target.stem
    command = command_line("train", ["--config-dir", str(target.parent), "--config-name", name])
    print(f"\n{verb} {target}, for {_model_of(conversion)}. Where you ran PaddleClas, run:\n  {command}")


def _import_folder(request: _Request) -> None:
    if request.output.resolve() == request.input.resolve():
        raise UserError(f"output: {request.output} is the input. Choose another folder.")
    if request.output.is_file():
        raise UserError(f"output: {request.output} is a file, but a folder of configs needs a folder.")
    paths = sorted(
        path
        for path in request.input.rglob("*")
        if path.suffix.lower() in _SUFFIXES and not path.is_dir() and not output.is_imported(path)
    )
    if not paths:
        raise UserError(f"input: there is no PaddleClas config in or below {request.input}.")
    inputs = {os.path.realpath(path) for path in paths}
    taken: set[Path] = set()
    outcomes: dict[str, tuple[str, Sequence[str]]] = {}
    for path in paths:
        relative = path.relative_to(request.input)
        name = _free_name(relative, taken)
        taken.add(name)
        outcomes[str(relative)] = _import_one_of_many(path, name, inputs, request)
    print(report.folder_table(outcomes))
    if all(causes for _, causes in outcomes.values()):
        raise UserError("Nothing converted. Import one file to see all its reasons.")
    print(f"They are in {request.output}, with their notes as comments. --all prints the fate of every key.")


def _import_one_of_many(path: Path, name: Path, inputs: set[str], request: _Request) -> tuple[str, list[str]]:
    """The config's entry for `report.folder_table`: its model, or the causes for its refusal."""
    target = request.output / name
    try:
        conversion = _convert(path, request)
        refused = conversion.with_fate("refused")
        if request.every_key:
            print(f"{path}\n{report.refusal(conversion) if refused else report.describe(conversion, True)}\n")
        if refused:
            return "", list(dict.fromkeys(entry.cause for entry in refused))
        if os.path.realpath(target) in inputs:
            raise UserError("its output would replace an input")
        remarks = [f"as {name}"] if name.name != path.name else []
        if target.exists():
            remarks.append("replaced")
        _write(conversion, path, target, request)
    except UserError as error:
        return "", [str(error).removeprefix(str(path)).lstrip(":, ").removesuffix(".")]
    remarks += [f"{len(conversion.with_fate('approximated'))} approximated"]
    return f"{_model_of(conversion)} ({', '.join(remarks)})", []


def _free_name(relative: Path, taken: set[Path]) -> Path:
    name = relative.with_suffix(".yaml")
    while name in taken or _is_built_in(name) or _is_built_in(Path(name.name)):
        name = name.with_name(f"{name.stem}_imported.yaml")
    return name


def _model_of(conversion: Conversion) -> str:
    library, name = conversion.draft.choices["model"], conversion.draft.get("model", "name")
    return f"{library}:{name}" if name else library
