"""`ampclas compare`."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from trainer.commands import Command
from trainer.config.schema import flattened, parse, to_plain
from trainer.config.train import parse_train_config
from trainer.reporting import sweep_table
from trainer.runs.results import Results
from trainer.runtime import shell
from trainer.runtime.errors import UserError, first_line

COMMAND = Command("set runs side by side: their settings, scores and curves", path_lists=("runs",))


@dataclass(frozen=True)
class CompareConfig:
    runs: tuple[str, ...]
    output_dir: str | None = None


def main(values: dict[str, Any]) -> dict[str, Any]:
    request = parse(CompareConfig, values)
    runs = [Path(os.path.abspath(Path(run).expanduser())) for run in request.runs]  # noqa: PTH100
    if len(runs) < 2:
        raise UserError(f"runs: give at least two run folders, as in {shell.quote('runs=[A,B]')}.")
    names = [run.name for run in runs] if len({run.name for run in runs}) == len(runs) else request.runs
    jobs = [sweep_table.job_of(*_read(run), run, name) for run, name in zip(runs, names, strict=True)]
    keys = dict.fromkeys(key for job in jobs for key in job["overrides"])
    differing = [key for key in keys if len({job["overrides"].get(key) for job in jobs}) > 1]
    for job in jobs:
        job["overrides"] = {key: job["overrides"].get(key) for key in differing}
    if not differing:
        print("These runs have the same settings.")
    with Results(
        "compare", request.output_dir, ("compare.csv", "compare.png", "folds.csv")
    ).writing() as folder:
        sweep_table.side_by_side(jobs, folder / "compare", "run")
    return {"status": "completed"}


def _read(run: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """A run's summary, and each of its settings as text. A key that its config lacks has the default."""
    for name in ("config.yaml", "summary.json"):
        if not (run / name).is_file():
            raise UserError(f"runs: {run} has no {name}. Give folders that train wrote.")
    try:
        summary = json.loads((run / "summary.json").read_bytes())
        written: Any = OmegaConf.to_container(OmegaConf.load(run / "config.yaml"), resolve=True)
        config = parse_train_config(written).spelled_out(len(summary.get("classes", ())))
    except Exception as error:  # JSON, YAML and OmegaConf each have errors of their own.
        raise UserError(f"runs: cannot read {run} ({first_line(error)}).") from None
    return summary, {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        for key, value in flattened(to_plain(config)).items()
        if key not in ("output_dir", "resume") and value is not None
    }
