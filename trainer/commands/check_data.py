"""`ampclas check_data`."""

import dataclasses
import logging
from typing import Any

from trainer.commands import Command, auto_values
from trainer.config.data import CustomData
from trainer.config.train import parse_train_config
from trainer.reporting.logs import logging_to_console
from trainer.runs.results import Results
from trainer.runtime.errors import UserError
from trainer.runtime.files import write_json

log = logging.getLogger(__name__)

COMMAND = Command("look for duplicates, leaks and unreadable files, and show the batches")


def main(values: dict[str, Any]) -> dict[str, Any]:
    config = parse_train_config(auto_values.with_a_table(values))
    output = Results("check_data", config.output_dir, ("check_data.json", "check_data.html"))
    output.require_room()

    from trainer.data import reading
    from trainer.data.checking.inspection import inspect
    from trainer.data.images import reading_of
    from trainer.data.sources import Images
    from trainer.models.classifier import preprocessing_of
    from trainer.reporting.data_check import DataCheck
    from trainer.runs import run_data

    with logging_to_console():
        log.info(
            "No model is built and no cache is used, so only the keys that shape batches have an effect."
        )
        data, data_config = run_data.for_inspection(config.data)
        config = dataclasses.replace(config, data=data_config)
        wanted = preprocessing_of(data_config, data)
        splits = {"train": data.train, "val": data.val}
        try:
            test = (
                None if isinstance(data_config, CustomData) else data_config.build_split(data.classes, "test")
            )
        except UserError as error:  # such as a folder of images without labels
            log.warning(f"The test split is left out. {error}")
        else:
            splits |= {"test": test} if isinstance(test, Images) else {}
        reading.apply(reading_of(data_config), *splits.values())
        check = DataCheck(config, data, splits, inspect(splits))
        with output.writing() as folder:
            found = {"status": "completed", "output_dir": str(folder), **check.found}
            write_json(folder / "check_data.json", found)
            check.write_page(folder / "check_data.html", wanted)
        for finding in check.findings():
            log.warning(finding)
        log.info(f"Checked {check.found['images']:,} images. The report is {folder / 'check_data.html'}")
        return found
