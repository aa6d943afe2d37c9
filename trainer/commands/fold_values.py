"""Amends the composed values of a command that continues a cross-validation, which has no one checkpoint."""

from pathlib import Path
from typing import Any

from trainer.commands import auto_values, open_keys
from trainer.config import stored_table
from trainer.runs import folders
from trainer.runtime.errors import UserError

Values = dict[str, Any]


def completed(values: Values) -> Values:
    """With `resume=auto` in the cross-validation's folder. Other commands' values stay as they are."""
    resume, output_dir = values.get("resume"), values.get("output_dir")
    given = output_dir if resume == "auto" else resume
    folder = folders.existing(str(given)) if resume and given is not None else None
    if not (folder and folders.holds_folds(folder)):
        return values
    if output_dir is not None and Path(str(output_dir)).expanduser().resolve() != folder.resolve():
        raise UserError(
            f"output_dir: a cross-validation goes on in its own folder. Copy {folder} first, and resume that."
        )
    place, keys = {"output_dir": str(folder), "resume": "auto"}, values.get("overridden")
    # As for any run, a command that could also start it is taken as it is.
    if keys is None or "experiment" in keys or (resume == "auto" and open_keys.names_data_or_a_model(keys)):
        return values | place
    asked = auto_values.stored_request(folder / folders.FOLDS_FOLDER, values)
    merged = open_keys.with_keys_given_again(asked, values, keys)
    if "data.train_list" not in keys and (table := stored_table.found_again(merged["data"], folder)):
        merged["data"]["train_list"] = table
    if merged["auto"] and {"train.epochs", "train.max_steps"} & {*keys}:
        merged["auto"]["fine_tune"] = True
        merged["train"]["minutes"] = merged["train"]["minutes"] or asked.train.minutes
    return merged | place
