"""`ampclas check_data`."""

import dataclasses
import logging
from typing import Any

from trainer.commands import CONFIG_DIR, Command, auto_values
from trainer.config.data import CustomData
from trainer.config.schema import convert
from trainer.config.train import parse_train_config
from trainer.config.yaml_files import read_yaml
from trainer.reporting.logs import logging_to_console
from trainer.runs.results import Results
from trainer.runtime.errors import UserError
from trainer.runtime.files import write_json

log = logging.getLogger(__name__)

COMMAND = Command(
    "look for duplicates, leaks, unreadable files and wrong labels, and show the batches",
    added_keys=("labels", "label_models"),
)
_TABLE = "labels_to_correct.csv"


def _usual_models() -> list[str]:
    """A config file of the user's builds on that of `train`, and lacks this command's own keys."""
    return read_yaml(CONFIG_DIR / "check_data.yaml")["label_models"]


def main(values: dict[str, Any]) -> dict[str, Any]:
    labels = convert(bool, values.get("labels", False), "labels")
    models = convert(tuple[str, ...], values.get("label_models", _usual_models()), "label_models")
    values = {key: value for key, value in values.items() if key not in COMMAND.added_keys}
    config = parse_train_config(auto_values.with_a_table(values))
    output = Results("check_data", config.output_dir, ("check_data.json", "check_data.html", _TABLE))
    output.require_room()

    from trainer.data import reading
    from trainer.data.checking.inspection import inspect
    from trainer.data.images import reading_of
    from trainer.data.sources import Images
    from trainer.models.classifier import preprocessing_of
    from trainer.reporting.data_check import DataCheck
    from trainer.runs import run_data

    with logging_to_console():
        if not labels:
            log.info(
                "No model is built and no cache is used, so only the keys that shape batches have an effect."
            )
            if list(models) != _usual_models():
                log.info("label_models has no effect: labels is false.")
        data, data_config = run_data.for_inspection(config.data)
        config = dataclasses.replace(config, data=data_config)
        wanted = preprocessing_of(data_config, data)
        splits = {"train": data.train} | ({"val": data.val} if len(data.val) else {})
        try:
            test = (
                None if isinstance(data_config, CustomData) else data_config.build_split(data.classes, "test")
            )
        except UserError as error:  # such as a folder of images without labels
            log.warning(f"The test split is left out. {error}")
        else:
            splits |= {"test": test} if isinstance(test, Images) else {}
        reading.apply(reading_of(data_config), *splits.values())
        seen, doubts = inspect(splits), None
        if labels:
            from trainer.plans import label_check

            doubts = label_check.checked(config, models, data, splits, seen)
        check = DataCheck(config, data, splits, seen, doubts)
        with output.writing() as folder:
            found = {"status": "completed", "output_dir": str(folder), **check.found}
            write_json(folder / "check_data.json", found)
            check.write_page(folder / "check_data.html", wanted)
            if doubts:
                check.write_labels(folder / _TABLE)
        for finding in check.findings():
            log.warning(finding)
        log.info(f"Checked {check.found['images']:,} images. The report is {folder / 'check_data.html'}")
        return found
