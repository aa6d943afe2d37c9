"""`ampclas shrink`."""

from typing import Any

from trainer.commands import Command
from trainer.config.schema import parse
from trainer.config.shrink import ShrinkConfig
from trainer.config.trust import Trust
from trainer.engine.fit import started_ranks
from trainer.runtime import clock
from trainer.runtime.errors import UserError, require_extra

COMMAND = Command("distil a run into a small ONNX model that meets a latency")


@clock.running()
def main(values: dict[str, Any]) -> dict[str, Any]:
    request = parse(ShrinkConfig, values)
    require_extra("export", "shrink", "onnx", "onnxscript", "onnxruntime")
    if (started_ranks() or 1) > 1:
        raise UserError(
            "shrink times this machine, so start it as one process. Use distributed.nproc for ranks."
        )

    from trainer.plans.shrink import shrink

    return shrink(request, Trust.of(values))
