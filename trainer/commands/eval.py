"""`ampclas eval`."""

from typing import Any

from trainer.commands import Command
from trainer.config.after_training import EvalConfig
from trainer.config.schema import parse
from trainer.config.trust import Trust
from trainer.reporting.logs import logging_to_console

COMMAND = Command("score a checkpoint, at any precision", batch_size_key="eval.batch_size")


def main(values: dict[str, Any]) -> dict[str, Any]:
    request = parse(EvalConfig, values)

    from trainer.inference.evaluating import evaluate_run

    with logging_to_console():
        return evaluate_run(request, Trust.of(values))
