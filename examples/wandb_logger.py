"""Sends a run's config and curves to Weights & Biases. Offline, `wandb sync` uploads them later.

ampclas train 'callbacks=[{_target_:examples.wandb_logger.WandbLogger,args:{project:pets}}]'
"""

import uuid
from typing import Any, Literal

import wandb

import ampclas


class WandbLogger:
    def __init__(self, project: str = "ampclas", mode: Literal["offline", "online"] = "offline") -> None:
        self.project, self.mode, self.id = project, mode, uuid.uuid4().hex[:12]
        self.board: Any = None

    def on_start(self, run: ampclas.Run) -> None:
        self.board = wandb.init(
            project=self.project,
            id=self.id,
            resume="allow" if self.mode == "online" else None,
            mode=self.mode,
            dir=str(run.folder),
            config=run.settings,
        )
        # Plot against the trainer's step: a resumed run may repeat steps, and W&B's counter can only rise.
        self.board.define_metric("*", step_metric="step")

    def on_log(self, run: ampclas.Run, record: dict[str, Any]) -> None:
        self._log("train", record)

    def on_evaluation(self, run: ampclas.Run, record: dict[str, Any]) -> None:
        self._log("val" if record["weights"] == "raw" else "val_ema", record)

    def on_end(self, run: ampclas.Run, summary: dict[str, Any]) -> None:
        if self.board:
            self.board.summary.update({"status": summary["status"], "best": summary["val"]})
            self.board.finish(exit_code=int(summary["status"] == "failed"))

    def _log(self, prefix: str, record: dict[str, Any]) -> None:
        figures = {f"{prefix}/{key}": value for key, value in record.items() if isinstance(value, float)}
        self.board.log({"step": record["step"], **figures})

    # Checkpoints keep the id, so a resumed run continues the same W&B run.
    def state_dict(self) -> dict[str, Any]:
        return {"id": self.id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.id = state["id"]
