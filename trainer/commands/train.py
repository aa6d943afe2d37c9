"""`ampclas train`."""

from pathlib import Path
from typing import Any

from trainer.commands import folders
from trainer.config.train import parse_train_config
from trainer.errors import UserError, require_extra
from trainer.reporting.logs import logging_to_console


def main(values: dict[str, Any]) -> dict[str, Any]:
    config = parse_train_config(values)
    if config.train.tensorboard:
        require_extra("tensorboard", "train.tensorboard", "tensorboard")
    output_dir, resume = _folders(config.output_dir, config.resume)

    from trainer import device as hardware
    from trainer.engine import checkpoint, run
    from trainer.engine.training import Training

    with logging_to_console() as logs:
        device = hardware.resolve(config.device)
        resumed = checkpoint.load(resume, "resume", "last", ("model", "optimizer", "ema")) if resume else None
        training = Training(config, device, resumed)
        folder = folders.make(output_dir, "train")
        if resumed:
            run.carry_over(resumed.path, folder)
            del resumed
        logs.write_to(folder / "train.log")
        return run.train(training, config, folder)


def _folders(output_dir: str | None, resume: str | None) -> tuple[str | None, str | None]:
    """The folder to write to, and the run to continue."""
    target = None if output_dir is None else Path(output_dir).expanduser()
    occupied = target is not None and folders.holds_a_run(target)
    if resume == "auto":
        return output_dir, output_dir if target and any(target.glob("checkpoints/last.*")) else None
    source = None if resume is None else Path(resume).expanduser()
    if source is not None and not (source / "checkpoints").is_dir():
        source = next(
            (parent.parent for parent in (source, source.parent) if parent.name == "checkpoints"), None
        )
    if occupied and target and not (source and source.resolve() == target.resolve()):
        raise UserError(f"output_dir: {target} holds another run. Choose a new folder, or add resume=auto.")
    return output_dir if output_dir is not None or source is None else str(source), resume
