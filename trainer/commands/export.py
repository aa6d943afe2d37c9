"""`ampclas export`."""

from typing import Any

from trainer.commands import Command
from trainer.config.after_training import ExportConfig
from trainer.config.schema import parse
from trainer.config.trust import Trust
from trainer.reporting.logs import logging_to_console
from trainer.runtime.errors import require_extra

COMMAND = Command("write a checkpoint as ONNX (also int8), torch.export or a timm folder")


def main(values: dict[str, Any]) -> dict[str, Any]:
    request = parse(ExportConfig, values)
    if request.format == "onnx":
        require_extra("export", "format=onnx", "onnx", "onnxscript", "onnxruntime")

    from trainer.inference.shipping import export_run

    with logging_to_console():
        return export_run(request, Trust.of(values))
