"""Amends the composed values of `experiment=auto`: for a table as the root, and for a resume."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from trainer.commands import CONFIG_DIR, cli, open_keys
from trainer.config.after_training import on_top
from trainer.config.train import TrainConfig, parse_train_config
from trainer.config.trust import Trust
from trainer.config.yaml_files import read_yaml
from trainer.paddleclas.draft import group_option
from trainer.runs import folders

Values = dict[str, Any]

# Given again in a resume, these would undo what the search chose.
_GROUPS = ("experiment", "data", "model")


def completed(values: Values) -> Values:
    """The values of a search, or of the run that it has already started. Others stay as they are."""
    values = _with_the_stopped_search(values)
    if not isinstance(values.get("auto"), dict):
        return values
    stated = values.get("stated")
    values = {key: value for key, value in values.items() if key not in ("overridden", "stated")}
    values, keys = with_a_table(values), stated or ()
    if found := open_keys.resumed_run(parse_train_config(values)):
        from trainer.runs.opening import open_run

        run = open_run(found.path, "resume", Trust.of(values), sections=())
        keys = [key for key in keys if key not in _GROUPS and not key.startswith("auto")]
        if "data.root" in keys and run.config.data.name == values["data"]["name"] == "list":
            keys.append("data.train_list")
        if values["train"]["micro_batch"]:  # The launcher sets it for ranks that ran out of memory.
            keys.append("train.micro_batch")
        if {"train.epochs", "train.max_steps"} & {*keys}:  # Alone, these would lift the limit on the time.
            keys.append("train.minutes")
        return open_keys.on_top_of(run, values, keys) | {"stated": stated}
    auto = dict(values["auto"])
    if any(key.partition(".")[0] == "model" and key != "model.trial" for key in keys):
        auto["models"] = []
    if auto.get("fine_tune") is None and {"train.epochs", "train.max_steps"} & {*keys}:
        auto["fine_tune"] = True
    return values | {"auto": auto, "stated": stated}


def with_a_table(values: Values) -> Values:
    """`data.root` may name a table, whose paths then start from the table's folder."""
    data = values["data"] if values.get("auto") else {}
    table = Path(str(data.get("root"))).expanduser()
    if data.get("name") not in ("folder", "list") or not table.is_file():
        return values
    usual = group_option(CONFIG_DIR, "data", "list")
    shared = {key: value for key, value in data.items() if key in usual}
    place = {"name": "list", "root": str(table.parent), "train_list": str(table.resolve())}
    return values | {"data": usual | shared | place}


def _with_the_stopped_search(values: Values) -> Values:
    """A search has no checkpoint, but it keeps the config that it was given."""
    folder = values.get("output_dir") if values.get("resume") == "auto" else values.get("resume")
    if not (values.get("resume") and isinstance(folder, str) and (search := folders.search_in(folder))):
        return values
    if folders.resumable(folder):
        return values
    place = {"output_dir": values.get("output_dir") or folder, "resume": "auto"}
    keys: Sequence[str] | None = values.get("overridden")
    if keys is None or any(key.partition(".")[0] in _GROUPS for key in keys):
        return values | place
    return on_top(stored_request(search, values), values, keys) | place


def stored_request(store: Path, values: Values) -> TrainConfig:
    """The config that a plan was started with. `values` must name any code of the user's own in it."""
    file = store / folders.REQUEST_FILE
    asked = parse_train_config(cli.plain_values(OmegaConf.create(dict(read_yaml(file)))))
    Trust.of(values).require(asked, file)
    return asked
