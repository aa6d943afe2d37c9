"""`ampclas compare`."""

import itertools
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from trainer.commands import Command
from trainer.config import stored_table
from trainer.config.schema import flattened, parse, to_plain
from trainer.config.train import parse_train_config
from trainer.reporting import ranking, sweep_table
from trainer.reporting.tables import text_table
from trainer.runs import folders
from trainer.runs.results import Results
from trainer.runtime import shell
from trainer.runtime.errors import UserError, first_line
from trainer.runtime.files import write_json

COMMAND = Command(
    "set runs side by side: their settings, scores, curves and paired differences", path_lists=("runs",)
)

# A run may have worked these out from its training images, and then each fold has values of its own.
_FITTED = ("loss.class_weights", "data.intensity_range", "data.background")
_ALL_PAIRS = 4  # runs
_REPORTED = ("folder", "status", "monitor", "val", "assessment", "train_images_per_s", "peak_memory_bytes")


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
    _hide_fitted_values(jobs)
    keys = dict.fromkeys(key for job in jobs for key in job["overrides"])
    differing = [key for key in keys if len({job["overrides"].get(key) for job in jobs}) > 1]
    for job in jobs:
        settings = job["overrides"]
        job["loss_settings"] = frozenset(each for each in settings.items() if each[0].startswith("loss."))
        if "data.columns.group" in settings and "groups" not in (job["assessment"] or {}):
            job["assessment"] = None  # An earlier release made its interval from images, not from groups.
        job["overrides"] = {key: settings.get(key) for key in differing}
    if not differing:
        print("These runs have the same settings.")
    differences = _paired(jobs)
    files = ("compare.csv", "compare.png", "compare.json", sweep_table.FOLDS_FILE)
    with Results("compare", request.output_dir, files).writing() as folder:
        verdicts = sweep_table.side_by_side(jobs, folder / "compare", "run")
        for line in _described(jobs, differences):
            print(line)
        rows = [
            {"run": job["number"], "settings": job["overrides"], **{key: job[key] for key in _REPORTED}}
            for job in jobs
        ]
        result = {"status": "completed", "output_dir": str(folder), "runs": rows, "verdicts": verdicts}
        result |= differences
        write_json(folder / "compare.json", result)
    return result


def _paired(jobs: list[dict[str, Any]]) -> dict[str, Any]:
    """The `differences` of each two results on the same images, and why the others are `unpaired`."""
    from trainer.evaluation import pairing  # It imports torch.

    records, found, unpaired = [pairing.read(Path(job["folder"])) for job in jobs], [], []
    for (first, ours), (second, theirs) in itertools.combinations(zip(jobs, records, strict=True), 2):
        names = {"first": first["number"], "second": second["number"]}
        if first["images"] and second["images"] and first["images"] != second["images"]:
            reason = "they were scored on different images or labels"
        elif not (ours and theirs and first["images"] and second["images"]):
            reason = (
                "one of them has no record of each image; for a run of an earlier release, eval writes one"
            )
        elif by_metric := pairing.differences(ours, theirs):
            found += [names | {"metric": metric} | each for metric, each in by_metric.items()]
            first.setdefault("paired", {})[second["number"]] = by_metric
            second.setdefault("paired", {})[first["number"]] = by_metric
            continue
        else:
            reason = "they differ in eval.unit, or in their groups"
        unpaired.append(names | {"reason": reason})
    return {"differences": found, "unpaired": unpaired}


def _described(jobs: list[dict[str, Any]], paired: dict[str, Any]) -> Iterator[str]:
    """With many runs, only the first one's pairs are printed."""
    found, unpaired = (
        [row for row in paired[key] if len(jobs) <= _ALL_PAIRS or row["first"] == jobs[0]["number"]]
        for key in ("differences", "unpaired")
    )
    rows = [
        [
            f"{row['first']} minus {row['second']}",
            row["metric"],
            f"{row['difference']:+.4f}",
            "{:+.4f} to {:+.4f}".format(*row["interval"]) if row["interval"] else "-",
            str(row["groups"]),
            "beyond chance" if row["is_clear"] else "within chance",
        ]
        for row in found
    ]
    if rows:
        yield text_table([["paired", "metric", "difference", "95% interval", "groups", ""], *rows])
        yield "The intervals cover the choice of images. Another seed would give other models."
    for row in unpaired:
        yield "{first} and {second} are not paired: {reason}.".format(**row)


def _hide_fitted_values(jobs: list[dict[str, Any]]) -> None:
    """Keeps the folds of one recipe together. A value that differs within a fold was chosen by the user."""
    splits = [[job["overrides"].get(key) for key in ranking.SPLITTING_KEYS] for job in jobs]
    for key in _FITTED:
        having = [
            (str(split), job) for split, job in zip(splits, jobs, strict=True) if key in job["overrides"]
        ]
        values = {(split, job["overrides"][key]) for split, job in having}
        if 1 < len({split for split, _ in values}) == len(values):
            for _, job in having:
                job["overrides"][key] = "of its fold"


def _read(run: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """A run's summary, and each of its settings as text. A key that its config lacks has the default."""
    if (summary := folders.summary_in(run)).get("checkpoint") and not (
        run / "config.yaml"
    ).exists():  # of eval
        return summary, {"checkpoint": summary["checkpoint"]} | {
            f"amp.{key}": summary["amp"][key] for key in ("level", "dtype")
        }
    for file in ("config.yaml", "summary.json"):
        if not (run / file).is_file():
            raise UserError(f"runs: {run} has no {file}. Give folders that train or eval wrote.")
    try:
        summary = json.loads((run / "summary.json").read_bytes())
        written: Any = OmegaConf.to_container(OmegaConf.load(run / "config.yaml"))
        config = parse_train_config(written).spelled_out(len(summary.get("classes", ())))
    except Exception as error:  # JSON, YAML and OmegaConf each have errors of their own.
        raise UserError(f"runs: cannot read {run} ({first_line(error)}).") from None
    settings = flattened(to_plain(config))
    if name := stored_table.name_in(settings.get("data.train_list")):
        settings["data.train_list"] = name  # Each run has its own copy of a table.
    return summary, {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        for key, value in settings.items()
        if key not in ("output_dir", "resume") and value is not None
    }
